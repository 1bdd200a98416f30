"""Timing a forward pass."""

import os
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import psutil
import torch
from torch import nn

from prunelab.hardware.devices import synchronize
from prunelab.hardware.kernels import use_fast_linears

REPEATS, MOST_REPEATS = 5, 25
MOST_SECONDS = 10  # A timing is not repeated for longer than this.
MOST_ERROR = 0.02  # A median with a larger relative error could show a speed-up that is not there.
BUSY_SHARE = 0.2  # The machine is busy if other processes take this share of the cores' time.
LEAST_WATCHED_SECONDS = 0.1  # The system counts CPU time in steps of 10 ms.
LATENCY_TOKENS = {"cpu": 64, "gpu": 2048}


@contextmanager
def stock_kernels(module: nn.Module) -> Iterator[None]:
    """The model as it runs after export, without prunelab."""
    use_fast_linears(module, False)
    try:
        yield
    finally:
        use_fast_linears(module)


@dataclass(frozen=True)
class Timing:
    milliseconds: float  # This is the median of the passes.
    is_noisy: bool


def time_alone(module: nn.Module, run: Callable[[], object], device: torch.device) -> Timing:
    return time_in_turns([(module, run)], device)[0]


def time_in_turns(passes: Sequence[tuple[nn.Module, Callable[[], object]]], device: torch.device) -> list[Timing]:
    """Time each forward pass a few times after one to warm up, and more often if the times disagree.

    The passes take turns, so that a busy spell slows them alike.
    """

    def one_round() -> list[float]:
        return [_seconds(module, run, device) for module, run in passes]

    one_round()
    start, others = time.monotonic(), _seconds_of_other_processes()
    rounds = [one_round() for _ in range(REPEATS)]
    while _disagree(rounds) and len(rounds) < MOST_REPEATS and time.monotonic() - start < MOST_SECONDS:
        rounds.append(one_round())
    # A steady load from other processes gives times that agree, and are all too long.
    elapsed = max(time.monotonic() - start, LEAST_WATCHED_SECONDS)
    is_busy = device.type == "cpu" and _seconds_of_other_processes() - others > BUSY_SHARE * elapsed * len(_cores())
    return [Timing(1000 * float(each), is_busy or _disagree(rounds)) for each in np.median(rounds, axis=0)]


def _disagree(rounds: Sequence[Sequence[float]]) -> bool:
    """Return whether the standard error of any median, estimated from its quartiles, is too large."""
    low, median, high = np.percentile(rounds, [25, 50, 75], axis=0)
    return bool(((high - low) / len(rounds) ** 0.5 > MOST_ERROR * median).any())


def _cores() -> Collection[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)


def _seconds_of_other_processes() -> float:
    """Return the CPU time that other processes have used on the cores that this one may use."""
    used = [each.user + each.system for each in psutil.cpu_times(percpu=True)]
    return sum(used[core] for core in _cores() if core < len(used)) - time.process_time()


@torch.no_grad()
def _seconds(module: nn.Module, run: Callable[[], object], device: torch.device) -> float:
    with stock_kernels(module):
        synchronize(device)
        start = time.perf_counter()
        run()
        synchronize(device)
        return time.perf_counter() - start
