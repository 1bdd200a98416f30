"""Timing models and exports. Whatever is compared takes turns, so that a busy spell slows all sides alike."""

import os
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import psutil
import torch
from torch import nn

from prunelab.hardware.devices import HOST, synchronize
from prunelab.hardware.kernels import use_fast_linears
from prunelab.progress import SILENT, Progress
from prunelab.results.prune import Speed
from prunelab.stats import paired_ratio

ROUNDS, MAX_ROUNDS = 5, 25
MAX_SECONDS = 10  # A latency is not measured again for longer than this.
MAX_ERROR = 0.02  # A median with a larger relative error could show a speed-up that is not there.
MAX_SPREAD = 1.1  # Rates are measured again while the ends of their ratio's interval differ by more than this factor.
BUSY_SHARE = 0.2  # The machine is busy if other processes take this share of the cores' time.
MIN_WATCHED_SECONDS = 0.1  # The system counts CPU time in steps of 10 ms.
MIN_SECONDS = 0.05  # Shorter work is repeated to measure its rate.
LATENCY_TOKENS = {"cpu": 64, "gpu": 2048}
STAGE = "Timing the export"

Rates = Mapping[str, float]  # per second, by the name of what is counted


@dataclass(frozen=True)
class Timing:
    milliseconds: float  # This is the median of the passes.
    is_noisy: bool


@contextmanager
def stock_kernels(module: nn.Module) -> Iterator[None]:
    """Run the model as it runs after export, without prunelab's faster layers."""
    use_fast_linears(module, False)
    try:
        yield
    finally:
        use_fast_linears(module)


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    synchronize(device)
    start = time.perf_counter()
    work()
    synchronize(device)
    return time.perf_counter() - start


@torch.no_grad()
def time_in_turns(passes: Sequence[tuple[nn.Module, Callable[[], object]]], device: torch.device) -> list[Timing]:
    """Time each forward pass a few times after one to warm up, and more often if the times disagree."""

    def seconds_of(module: nn.Module, run: Callable[[], object]) -> float:
        with stock_kernels(module):
            return _seconds(run, device)

    for module, run in passes:
        seconds_of(module, run)
    start, others = time.monotonic(), _seconds_of_other_processes()
    rounds = [[seconds_of(module, run) for module, run in passes] for _ in range(ROUNDS)]
    while _disagree(rounds) and len(rounds) < MAX_ROUNDS and time.monotonic() - start < MAX_SECONDS:
        rounds.append([seconds_of(module, run) for module, run in passes])
    # A steady load from other processes gives times that agree, and are all too long.
    elapsed = max(time.monotonic() - start, MIN_WATCHED_SECONDS)
    is_busy = device.type == "cpu" and _seconds_of_other_processes() - others > BUSY_SHARE * elapsed * len(_cores())
    return [Timing(1000 * float(median), is_busy or _disagree(rounds)) for median in np.median(rounds, axis=0)]


def _disagree(rounds: Sequence[Sequence[float]]) -> bool:
    """Return whether the standard error of any median, estimated from its quartiles, is too large."""
    low, median, high = np.percentile(rounds, [25, 50, 75], axis=0)
    return bool(((high - low) / len(rounds) ** 0.5 > MAX_ERROR * median).any())


def _cores() -> Collection[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)


def _seconds_of_other_processes() -> float:
    """Return the CPU time that other processes have used on the cores that this one may use."""
    used = [times.user + times.system for times in psutil.cpu_times(percpu=True)]
    return sum(used[core] for core in _cores() if core < len(used)) - time.process_time()


def rate_of(count: int, work: Callable[[], object], device: torch.device = HOST) -> float:
    """Return how many things `work` gets through in a second, if it does `count` at each call."""
    times = [_seconds(work, device)]
    while sum(times) < MIN_SECONDS:
        times.append(_seconds(work, device))
    return count / float(np.median(times))


def compare_rates(
    original: Callable[[], Rates],
    pruned: Callable[[], Rates],
    count: int = ROUNDS,
    progress: Progress = SILENT,
    *,
    repeats_noisy: bool = True,
    is_warm: bool = False,
) -> list[Speed]:
    """Return the speed-up of each rate over `count` rounds. With `repeats_noisy`, up to three times as many are run."""
    if not is_warm:
        progress.stage(STAGE, 0, count)
        original()
        pruned()
    rounds: list[list[Rates]] = []
    for total in (count, 2 * count, 3 * count):
        for done in range(len(rounds), total):
            progress.stage(STAGE, done, total)
            rounds.append([original(), pruned()])
        speeds = _speeds(rounds)
        is_noisy = speeds[-1].high > MAX_SPREAD * speeds[-1].low
        if not (repeats_noisy and is_noisy):
            break
    return speeds


def _speeds(rounds: list[list[Rates]]) -> list[Speed]:
    speeds = []
    for counted in rounds[0][0]:
        before, after = rates = np.array([[side[counted] for side in sides] for sides in rounds]).T
        speedup, low, high = paired_ratio(after, before)
        original, pruned = np.exp(np.log(rates).mean(1)).tolist()
        speeds.append(Speed(of=counted, dense=original, pruned=pruned, speedup=speedup, low=low, high=high))
    return speeds
