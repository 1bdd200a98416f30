from types import SimpleNamespace

import pytest
import torch

from prunelab.hardware import kernels, timing
from prunelab.quantisation.inputs import Int8Linear
from prunelab.structure.flops import flops


def test_a_busy_spell_does_not_change_the_ratio_of_two_latencies(monkeypatch):
    clock = SimpleNamespace(now=0.0, passes=0)
    time = SimpleNamespace(perf_counter=lambda: clock.now, monotonic=lambda: clock.now, process_time=lambda: 0)
    monkeypatch.setattr(timing, "time", time)
    monkeypatch.setattr(timing, "_seconds_of_other_processes", lambda: 0)

    def taking(seconds):
        def run():
            clock.now += seconds * (3 if clock.passes <= timing.ROUNDS else 1)
            clock.passes += 1

        return torch.nn.Identity(), run

    times = timing.time_in_turns([taking(0.2), taking(0.1)], torch.device("cpu"))
    assert [each.milliseconds for each in times] == pytest.approx([200, 100])


@pytest.mark.skipif(not kernels.HAS_ONEDNN, reason="needs oneDNN")
def test_an_int8_layer_has_the_flops_of_its_product_whichever_library_computes_it(monkeypatch):
    monkeypatch.setattr(kernels, "USE_ONEDNN", True)
    layer, x = Int8Linear(256, 512), torch.randn(4, 64, 256)
    assert flops(layer, lambda: layer(x)) == 2 * 4 * 64 * 256 * 512
