"""The runs that the screen follows."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from prunelab import engine
from prunelab.files import Json
from prunelab.report.jobs.prune import sweep_outline
from prunelab.report.outline import Outline
from prunelab.report.runs import outline_of
from prunelab.results.jobs import JobResult
from prunelab.results.shrink import Candidate, ShrinkResult, largest_first
from prunelab.results.summary import PruneSummary
from prunelab.runs.events import RunState
from prunelab.runs.folder import ACTIVE, Run
from prunelab.specs.jobs import ShrinkSpec, Spec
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
    walked_to: list[Json] | None = None  # the steps of a shrink's candidate

    @property
    def next_words(self) -> str:
        return f"Next (n): {', '.join(self.next_steps)}." if self.next_steps else ""

    @property
    def _shrink_result(self) -> ShrinkResult | None:
        return next((cell for cell in self.state.cells.values() if isinstance(cell, ShrinkResult)), None)

    @property
    def candidates(self) -> list[Candidate]:
        if result := self._shrink_result:
            return result.frontier
        # A finished candidate replaces its quick estimate.
        latest = {repr(cell.steps): cell for cell in self.state.cells.values() if isinstance(cell, Candidate)}
        return largest_first(latest.values(), by_bytes=isinstance(self.spec, ShrinkSpec) and self.spec.counts_bytes)

    @property
    def candidate(self) -> Candidate | None:
        """The candidate that the user walked to, or else the chosen one, or the smallest so far."""
        if not (candidates := self.candidates):
            return None
        default = self._shrink_result.chosen_candidate if self._shrink_result else candidates[-1]
        return next((candidate for candidate in candidates if candidate.steps == self.walked_to), default)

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
        experiment = watched.spec.model_dump(include=SAME_EXPERIMENT)
        return [other for other in self.runs.values() if other.spec.model_dump(include=SAME_EXPERIMENT) == experiment]

    def is_active(self, spec: Spec) -> bool:
        return any(other.spec == spec and other.state.status in ACTIVE for other in self.runs.values())
