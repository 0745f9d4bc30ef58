"""The interval between polls grows with their CPU time."""

import pytest

from fedgame_edge.service import polling


@pytest.mark.parametrize(("cpu_s", "expected_s"), [(0.01, 5), (1, 20), (30, 40)])
def test_polling_takes_a_twentieth_of_a_core_within_its_bounds(monkeypatch, cpu_s, expected_s):
    timer = polling.PollTimer()
    monkeypatch.setattr(polling.time, "thread_time", iter([100, 100 + cpu_s]).__next__)
    with timer.measure_poll():
        assert timer.compute_interval_s(5) == 5
    assert timer.compute_interval_s(5) == pytest.approx(expected_s)
