"""A tiny model that takes agents' requests, and a middleware that makes it say what a request's header dictates.

The engine is real, and computes every token. vLLM's trace replay only overrules its choice.
"""

import contextvars
from urllib.parse import quote, unquote

from starlette.datastructures import Headers

FLAGS = ("--enable-trace-replay", "--middleware", "tests.support.scripted.Dictation")
HEADER = "x-dictated-reply"
MARKUP, USER_DEFINED = ["<function=", "</function>", "<parameter=", "</parameter>"], 4

# The rules and the call format of Qwen3.5 and later.
STRICT_TEMPLATE = r"""
{%- set effort = reasoning_effort | default('xhigh') %}
{%- if enable_thinking is not false and effort not in ('low', 'medium', 'xhigh') %}
  {{- raise_exception('Bad effort.') }}
{%- endif %}
{%- set last = namespace(question=-1) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set last.question = loop.index0 %}{% endif %}{% endfor %}
{%- if last.question < 0 %}{{ raise_exception('No user.') }}{% endif %}
{%- if enable_thinking is not false %}{{ 'Effort: ' ~ effort ~ '\n' }}{% endif %}
{%- for tool in tools or [] %}{{ tool | tojson ~ '\n' }}{% endfor %}
{%- for message in messages %}
  {%- if message.role not in ('user', 'assistant', 'tool') and (message.role != 'system' or not loop.first) %}
    {{- raise_exception('Instructions come first.') }}
  {%- endif %}
  {{- '<|im_start|>' ~ message.role ~ '\n' }}
  {%- if message.role == 'assistant' and loop.index0 > last.question %}
    {{- '<think>\n' ~ (message.reasoning_content or '') | trim ~ '\n</think>\n\n' }}
  {%- endif %}
  {%- if message.content is string %}{{ message.content }}{% elif message.content %}
    {%- for part in message.content %}{{ part.text if 'text' in part else raise_exception('Bad part.') }}{% endfor %}
  {%- endif %}
  {%- for call in message.tool_calls or [] %}
    {{- '<tool_call>\n<function=' ~ call.function.name ~ '>\n' }}
    {%- for name, value in call.function.arguments.items() %}
      {{- '<parameter=' ~ name ~ '>\n' ~ value ~ '\n</parameter>\n' }}
    {%- endfor %}
    {{- '</function>\n</tool_call>' }}
  {%- endfor %}
  {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- '<|im_start|>assistant\n<think>\n' ~ ('\n</think>\n\n' if enable_thinking is false else '') }}
{%- endif %}
"""

_reply = contextvars.ContextVar("reply", default=None)


def write_model(path):
    """For speed it has one layer, and its last merged tokens give way to the markup of a call."""
    from tests.gguf.editing import editable

    model = editable("qwen3moe").set("tokenizer.chat_template", STRICT_TEMPLATE).set("{arch}.block_count", 1)
    model.keep(lambda name: not name.startswith(("blk.1.", "blk.2.", "blk.3.")))
    tokens, types, merges = (model.keys[f"tokenizer.ggml.{key}"][0] for key in ("tokens", "token_type", "merges"))
    del merges[-4:]
    for ids, tags in ((slice(372, 376), MARKUP), (slice(381, 383), ["<tool_call>", "</tool_call>"])):
        tokens[ids], types[ids] = tags, [USER_DEFINED] * len(tags)
    return model.write(path)


def dictate(reply):
    return {HEADER: quote(reply)}


def call(name, /, **arguments):
    lines = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{lines}</function>\n</tool_call>"


class Dictation:
    def __init__(self, app):
        from vllm.v1.engine.async_llm import AsyncLLM
        from vllm.v1.engine.input_processor import InputProcessor

        self.app, stock = app, AsyncLLM.generate

        def generate(engine, prompt, params, *args, **kwargs):
            if (reply := _reply.get()) is not None:
                params.trace_decode_token_ids = engine.renderer.tokenizer.encode(f"{reply}<|im_end|>")
                params.structured_outputs = params.thinking_token_budget = None
                params.temperature = 0  # sampling is slow in Triton's interpreter
            return stock(engine, prompt, params, *args, **kwargs)

        AsyncLLM.generate = generate
        InputProcessor._normalize_trace_replay_params = lambda *_: None  # it would ignore the end of the turn

    async def __call__(self, scope, receive, send):
        if scope["type"] == "http":
            reply = Headers(scope=scope).get(HEADER)
            _reply.set(reply and unquote(reply))
        await self.app(scope, receive, send)
