from types import SimpleNamespace

import pytest

from strata_vllm.monitoring import monitor


@pytest.fixture
def watched(tmp_path, monkeypatch):
    clock, probe = SimpleNamespace(now=0.0), SimpleNamespace(samples=list, layers=0, describe_stall=lambda: "")
    probe.progress = lambda: probe.layers
    exits = []
    monkeypatch.setenv("STRATA_METRICS_FOLDER", str(tmp_path))
    monkeypatch.setattr(monitor, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(monitor, "os", SimpleNamespace(_exit=exits.append))
    watcher = monitor.Monitor(probe, tuple, {}, bool)
    watcher.stop()

    def after(seconds):
        clock.now += seconds
        watcher._watch()
        return watcher._num_stalls, exits

    return watcher, probe, after


def test_idle_and_slow_are_not_stalls(watched):
    watcher, probe, after = watched
    assert after(0) == after(1000) == (0, [])
    watcher.step_began()
    for _ in range(5):
        probe.layers += 1
        assert after(200) == (0, [])


def test_a_stuck_step_is_reported_once_and_then_ends_the_engine(watched):
    watcher, _, after = watched
    watcher.step_began()
    assert after(0) == (0, [])
    assert after(31) == after(100) == (1, [])
    assert after(200) == (1, [1])
