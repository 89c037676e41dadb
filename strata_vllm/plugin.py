"""The entry points that vLLM calls in each of its processes. Until Strata is asked for, they only add its flags."""

from strata_patches import hidden_packages
from strata_vllm.launch import forking, platform, wsl
from strata_vllm.system import lifeline


def register() -> None:
    from strata_vllm.launch import version

    lifeline.end_with_server()
    if version.is_supported():
        from strata_patches import engine_args
        from strata_vllm.launch import command_line, hooks
        from strata_vllm.system import refusals

        refusals.watch_log()
        command_line.adopt_if_asked()
        engine_args.apply(hooks.add_flags, hooks.from_command_line, hooks.create_config)
        hooks.register_loading_if_inherited()
    else:
        version.refuse_when_asked()


def select_platform() -> str | None:
    lifeline.end_with_server()  # a spawned engine comes here first, long before it has imported vLLM
    hidden_packages.apply_inherited()
    forking.prefer_fork()
    wsl.pin_vllms_buffers()
    return platform.select_platform()
