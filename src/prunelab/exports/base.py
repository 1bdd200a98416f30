"""What every format is given, and how two files are timed."""

import importlib.util
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from prunelab.errors import InputError, RunError
from prunelab.hardware.devices import HOST
from prunelab.models.base import Model
from prunelab.models.inputs import Input
from prunelab.progress import SILENT, Progress
from prunelab.results.prune import Speed
from prunelab.stats import paired_ratio

ROUNDS = 5
STEADY = 1.1  # A timing is repeated while the ends of its interval are further apart than this ratio.
LEAST_SECONDS = 0.05  # of a round: a shorter piece of work is repeated
Rates = Mapping[str, float]  # a second, by what is counted


@dataclass(frozen=True)
class PlannedChanges:
    """What the steps will do to a model, known before any work."""

    tensors: set[str] = field(default_factory=set)  # that may change
    structures: Sequence[str] = ()
    is_stock: bool = True  # whether the library's config can express what they leave


@dataclass(frozen=True)
class RuntimeSetup:
    """In which an export is opened and timed."""

    device: torch.device = HOST
    progress: Progress = SILENT
    batches: Callable[[Model], Sequence[Input]] = lambda model: [model.examples]  # to time a model on
    rounds: int = ROUNDS
    repeats_noisy: bool = True  # If the rounds disagree, as many again are timed, and then once more.


def require_extra(extra: str, *modules: str) -> None:
    if not all(map(importlib.util.find_spec, modules)):
        packages = " ".join(modules).replace("_", "-")
        raise InputError(
            f"This export needs prunelab's optional {extra} packages. Install them with `pip install {packages}`."
        )


def require_outputs(name: str, model: Model, opened: Callable[[Input], Tensor], inputs: Input) -> None:
    """For a runtime that computes as the model does."""
    expected, got = (seeded(forward, inputs) for forward in (model.logits, opened))
    tolerance = (1e-3 if model.dtype == torch.float32 else 2e-2) * max(1.0, float(expected.abs().max()))
    if not (got - expected).abs().max() <= tolerance:
        raise mismatch(name)


def mismatch(name: str) -> RunError:
    return RunError(f"The {name} export does not give the pruned model's outputs, so nothing was kept.")


def seeded(forward: Callable[[Input], Tensor], inputs: Input) -> Tensor:
    with torch.random.fork_rng([]):  # some kinds of attention draw their buckets
        torch.manual_seed(0)
        return forward(inputs).float().clamp(min=-1e4)  # some heads bar tokens with the lowest float


def rate_of(count: int, work: Callable[[], object]) -> float:
    ends = [time.perf_counter()]
    while len(ends) < 2 or ends[-1] - ends[0] < LEAST_SECONDS:
        work()
        ends.append(time.perf_counter())
    return count / float(np.median(np.diff(ends)))


def in_turns(
    dense: Callable[[], Rates], pruned: Callable[[], Rates], setting: RuntimeSetup, warm: bool = False
) -> list[Speed]:
    """So that a busy spell slows both alike. Unless they are `warm`, a first round does not count."""
    if not warm:
        setting.progress.stage("Timing the export", 0, setting.rounds)
        dense(), pruned()
    rounds: list[tuple[Rates, Rates]] = []
    while True:
        total = len(rounds) + setting.rounds
        while len(rounds) < total:
            setting.progress.stage("Timing the export", len(rounds), total)
            rounds.append((dense(), pruned()))
        speeds = [_speed(counted, rounds) for counted in rounds[0][0]]
        is_steady = speeds[-1].high <= STEADY * speeds[-1].low
        if is_steady or not setting.repeats_noisy or total >= 3 * setting.rounds:
            return speeds


def _speed(counted: str, rounds: Sequence[tuple[Rates, Rates]]) -> Speed:
    before, after = np.array([[side[counted] for side in each] for each in rounds]).T
    speedup, low, high = paired_ratio(after, before)
    means = {name: float(np.exp(np.log(each).mean())) for name, each in (("dense", before), ("pruned", after))}
    return Speed(of=counted, speedup=speedup, low=low, high=high, **means)
