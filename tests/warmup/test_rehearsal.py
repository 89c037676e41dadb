import pytest

from tests.support.serving import check_answers, serving
from tests.support.tiny_models import tiny_drafted


@pytest.mark.slow
def test_a_rehearsal_reads_no_junk_and_leaves_the_answers_right(device, tmp_path):
    if device.type == "cuda":
        pytest.skip("every server there rehearses so")
    model = tiny_drafted("qwen4exp")
    flags = ["--worker-cls", "tests.support.rehearsing_card.RehearsingWorker", "--max-num-batched-tokens", "2048"]

    with serving(model.quantized, tmp_path, *flags, env={"FAULTS": str(tmp_path)}) as (_, endpoint):
        check_answers(endpoint, model.quantized_reference[:1], num_tokens=2)

    rehearsed = set((tmp_path / "rehearsed").read_text().split())
    assert {"_continue_repeats", "_expert_int8", "_dense_int8"} <= rehearsed  # only some requests ever launch them
