"""The runs that the screen follows."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from prunelab import engine
from prunelab.report.jobs.dispatch import outline_of
from prunelab.report.jobs.sweep import sweep_outline
from prunelab.report.outline import Outline
from prunelab.results.jobs import JobResult
from prunelab.results.summary import PruneSummary
from prunelab.runs.folder import ACTIVE, Run
from prunelab.runs.state import RunState
from prunelab.specs.jobs import Spec
from prunelab_tui.next_steps import NextStep, next_steps

# Runs that agree on these are points of one plot.
SAME_EXPERIMENT = {
    "kind",
    "model",
    "data",
    "finetune",
    "repair",
    "signal",
    "test_size",
    "limit",
    "perplexity",
    "window",
}


@dataclass(eq=False)
class Watched:
    run: Run
    spec: Spec
    sweep: list["Watched"] = field(default_factory=list)  # the runs that one key started, this one among them
    state: RunState = field(default_factory=RunState)
    result: JobResult | None = None
    outline: Outline | None = None
    next_steps: dict[str, NextStep] = field(default_factory=dict)

    @property
    def is_of_a_sweep(self) -> bool:
        return len(self.sweep) > 1

    @property
    def next_words(self) -> str:
        return f"Next (n): {', '.join(self.next_steps)}." if self.next_steps else ""

    def is_comparable(self, other: "Watched") -> bool:
        return all(getattr(self.spec, key, None) == getattr(other.spec, key, None) for key in SAME_EXPERIMENT)

    async def follow(self, on_change: Callable[[], None]) -> None:
        async for event in engine.follow(self.run):
            try:
                if event["event"] == "status" and event["status"] == "done":
                    await asyncio.to_thread(self._read_result)
            finally:  # a run with a damaged result has ended all the same
                self.state.apply(event)
                on_change()

    def _read_result(self) -> None:
        result = self.run.typed_result()
        self.outline, self.result = outline_of(result), result
        self.next_steps = next_steps(self.spec, result)
        if len(done := [each for each in self.sweep if each.result]) > 1:
            name = Path(self.spec.model).name
            outline = sweep_outline([PruneSummary(**dict(each.result or {}), model=name) for each in done])
            for each in done:
                each.outline = outline


class Watching:
    """In the order that they came into view."""

    def __init__(self) -> None:
        self.runs: dict[Run, Watched] = {}

    def add(self, runs: Sequence[Run]) -> list[Watched]:
        """Several are one sweep."""
        sweep: list[Watched] = []
        sweep += [Watched(run, run.spec, sweep) for run in runs]
        for each in sweep:
            self.runs.pop(each.run, None)
            self.runs[each.run] = each
        return sweep

    @property
    def in_view(self) -> Watched | None:
        """The latest run, or the one that it is waiting behind."""
        latest = next(reversed(self.runs.values()), None)
        running = [each for each in self.runs.values() if each.state.status == "running"]
        return running[-1] if latest and latest.state.status == "queued" and running else latest

    def history(self, watched: Watched) -> list[Watched]:
        return [each for each in self.runs.values() if each.is_comparable(watched)]

    def waiting_behind(self, watched: Watched) -> int:
        return sum(each.state.status == "queued" and each is not watched for each in self.runs.values())

    def is_active(self, spec: Spec) -> bool:
        return any(each.spec == spec and each.state.status in ACTIVE for each in self.runs.values())
