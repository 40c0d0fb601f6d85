"""The clock is a stand-in, so that no test depends on the machine's speed."""

from itertools import groupby
from types import SimpleNamespace

import pytest
import torch

from kernel_core._measure import timing as _timing


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, queued=0.0)
    monkeypatch.setattr(_timing, "perf_counter", lambda: clock.now)
    return clock


def test_turns_rotate_and_a_slow_first_call_is_not_timed(clock):
    order = []

    def contestant(name, seconds):
        def run():
            clock.now += seconds if name in order else 1000
            order.append(name)

        return run

    runs = {"a": contestant("a", 1), "b": contestant("b", 3), "c": contestant("c", 20)}
    times = _timing.time_in_turns(
        runs, torch.device("cpu"), rounds=3, turn_seconds=10, after_round=lambda: order.append("|")
    )
    assert times == {"a": [1] * 3, "b": [3] * 3, "c": [20] * 3}
    assert "".join(name for name, _ in groupby(order)) == "abc" + "abc|bca|cab|"


def test_work_queued_on_a_device_counts_for_the_turn_that_queued_it(clock, monkeypatch):
    def launch():
        clock.now, clock.queued = clock.now + 1, clock.queued + 4

    def synchronize(device):
        assert device == torch.device("cuda:1")
        clock.now, clock.queued = clock.now + clock.queued, 0

    monkeypatch.setattr(torch.accelerator, "synchronize", synchronize)
    assert _timing.time_in_turns({"a": launch}, torch.device("cuda:1"), rounds=2, turn_seconds=9) == {"a": [5, 5]}
