from types import SimpleNamespace

import pytest
import torch

from prunelab.models import latency


def test_a_busy_spell_does_not_change_the_ratio_of_two_latencies(monkeypatch):
    clock = SimpleNamespace(now=0.0, passes=0)
    monkeypatch.setattr(latency, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def taking(seconds):
        def run():
            clock.now += seconds * (3 if clock.passes <= latency.REPEATS else 1)
            clock.passes += 1

        return torch.nn.Identity(), run

    times = latency.milliseconds_in_turns([taking(0.2), taking(0.1)], torch.device("cpu"))
    assert times == pytest.approx([200, 100])
