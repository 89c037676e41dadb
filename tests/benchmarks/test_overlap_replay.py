"""The simulation of overlapped windows, against times whose outcome can be worked out by hand."""

import pytest

from benchmarks.overlap.replay import make_scheduler, replay, stand_in_model
from benchmarks.overlap.stages import Drafter, TwoStages
from benchmarks.overlap.times import StageTimes, WindowTimes

pytestmark = pytest.mark.slow

WINDOW = WindowTimes(first=[1.0], last=[1.0], shared=0)
TIMES = StageTimes(source="a test", windows=[WINDOW] * 8, preparing=0, draft_pass=0, state_copy=0)


@pytest.mark.parametrize(
    ("chance", "overlaps", "rate"), [(1.0, False, 4 / 2), (1.0, True, 8 / 3), (0.0, False, 1 / 2), (0.0, True, 1 / 2)]
)
def test_two_windows_take_three_stages_times_and_a_wrong_guess_costs_nothing(tmp_path, chance, overlaps, rate):
    scheduler = make_scheduler(stand_in_model(tmp_path), 7, overlaps)
    scheduler.drafts.lengths.fixed, scheduler.drafts.lengths.fixed_overlaps = 3, True

    assert replay(scheduler, TwoStages(TIMES, Drafter(chance, 1.0, 7)), False, 1) == pytest.approx(rate, rel=0.02)


def test_times_are_read_as_they_were_saved_and_another_version_is_refused(tmp_path):
    (path := tmp_path / "times.json").write_text(TIMES.model_dump_json())
    assert StageTimes.read(path) == TIMES

    path.write_text(TIMES.model_dump_json().replace('"version":1', '"version":2'))
    with pytest.raises(ValueError, match="version"):
        StageTimes.read(path)
