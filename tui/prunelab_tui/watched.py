"""The runs that the screen follows."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from prunelab import engine
from prunelab.report.jobs.prune import sweep_outline
from prunelab.report.outline import Outline
from prunelab.report.runs import outline_of
from prunelab.results.jobs import JobResult
from prunelab.results.summary import PruneSummary
from prunelab.runs.events import RunState
from prunelab.runs.folder import ACTIVE, Run
from prunelab.specs.jobs import Spec
from prunelab_tui.next_steps import NextStep, next_steps

# Runs that agree on these keys share one plot.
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
    def next_words(self) -> str:
        return f"Next (n): {', '.join(self.next_steps)}." if self.next_steps else ""

    def is_comparable(self, other: "Watched") -> bool:
        return all(getattr(self.spec, key, None) == getattr(other.spec, key, None) for key in SAME_EXPERIMENT)

    async def follow(self, on_change: Callable[[], None]) -> None:
        async for event in engine.follow(self.run):
            try:
                if event["event"] == "status" and event["status"] == "done":
                    await asyncio.to_thread(self._read_result)
            finally:  # A run with a damaged result has ended all the same.
                self.state.apply(event)
                on_change()

    def _read_result(self) -> None:
        result = self.run.typed_result()
        self.outline, self.result = outline_of(result), result
        self.next_steps = next_steps(self.spec, result)
        done = [watched for watched in self.sweep if watched.result]
        if len(done) > 1:
            name = Path(self.spec.model).name
            outline = sweep_outline([PruneSummary(**dict(watched.result or {}), model=name) for watched in done])
            for watched in done:
                watched.outline = outline


class Watching:
    """The watched runs, in the order that they came into view."""

    def __init__(self) -> None:
        self.runs: dict[Run, Watched] = {}

    def add(self, runs: Sequence[Run]) -> list[Watched]:
        """Watch runs that one key started, which are one sweep if they are several."""
        sweep: list[Watched] = []
        sweep += [Watched(run, run.spec, sweep) for run in runs]
        for watched in sweep:
            self.runs.pop(watched.run, None)
            self.runs[watched.run] = watched
        return sweep

    @property
    def in_view(self) -> Watched | None:
        """The latest run, or the one that it is waiting behind."""
        latest = next(reversed(self.runs.values()), None)
        running = [other for other in self.runs.values() if other.state.status == "running"]
        return running[-1] if latest and latest.state.status == "queued" and running else latest

    def history(self, watched: Watched) -> list[Watched]:
        return [other for other in self.runs.values() if other.is_comparable(watched)]

    def waiting_behind(self, watched: Watched) -> int:
        return sum(other.state.status == "queued" and other is not watched for other in self.runs.values())

    def is_active(self, spec: Spec) -> bool:
        return any(other.spec == spec and other.state.status in ACTIVE for other in self.runs.values())
