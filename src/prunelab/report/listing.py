"""Each run as one line of a list: what it did, within which budget, and what came of it."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from prunelab.errors import InputError, shortened
from prunelab.files import Json
from prunelab.report.jobs.dispatch import outline_of
from prunelab.results.prune import PruneResult
from prunelab.runs.folder import Run, list_runs
from prunelab.specs.jobs import FinetuneSpec, ProbeSpec, PruneSpec, ShrinkSpec, Spec, StudySpec

INTERRUPTED = "its worker died; resume it"
ERROR_CHARACTERS = 90


@dataclass(frozen=True)
class RunLine:
    run: Run
    name: str
    status: str
    job: str
    model: str
    method: str
    budget: str
    result: str
    error: str


def run_lines(root: Path) -> list[RunLine]:
    """Newest first."""
    return list(map(_line, list_runs(root)))


def _line(summary: Json) -> RunLine:
    run, status, error = Run(Path(summary["path"])), summary["status"], summary.get("error", "")
    try:
        method, budget = method_and_budget(run.spec)
        used, result = _outcome(run, run.result_path.stat().st_mtime_ns) if status == "done" else ("", "")
        method = method or used or "default"
    except (InputError, OSError) as problem:
        method, budget, result, error = "", "", "", error or str(problem)
    result = result or shortened(error, ERROR_CHARACTERS) or INTERRUPTED * (status == "interrupted")
    job, model = summary["kind"] or "?", Path(summary["model"] or "?").name
    return RunLine(run, summary.get("name") or "", status, job, model, method, budget, result, error)


@lru_cache(maxsize=10_000)
def _outcome(run: Run, modified: int) -> tuple[str, str]:
    """The method that a prune took by default, and the result in brief."""
    outline = outline_of(result := run.typed_result())
    return result.method if isinstance(result, PruneResult) else "", "! " * bool(outline.warnings) + outline.brief


def method_and_budget(spec: Spec) -> tuple[str, str]:
    match spec:
        case ShrinkSpec():
            steps = [str(step["step"]) for step in spec.steps] or spec.use
            return ",".join(steps) or "any step", spec.budget_words.replace("at most ", "≤ ")
        case StudySpec():
            return ",".join(spec.features), "auto" if spec.sparsity == "auto" else _shares(spec.sparsity)
        case FinetuneSpec():
            return "fine-tune", f"{spec.epochs} epoch{'s' * (spec.epochs > 1)}"
        case ProbeSpec() if spec.pruned:
            return ",".join(Path(each).name for each in spec.pruned_models), ""
        case _ if spec.steps:
            sparsities = spec.sparsity if isinstance(spec, ProbeSpec) else spec.sparsities
            return "+".join(str(step["step"]) for step in spec.steps), _shares(sparsities)
        case ProbeSpec():
            return ",".join(spec.method), _shares(spec.settled(spec.sparsity))
    return _of_prune(spec)


def _of_prune(spec: PruneSpec) -> tuple[str, str]:
    parts = [spec.structure, spec.method, spec.quantise, "distil" * bool(spec.distil_epochs)]
    budget = _shares(spec.settled(spec.sparsities))
    if spec.max_drop is not None:
        budget = f"≤ {100 * spec.max_drop:g} points lost"
    return " ".join(filter(None, parts)), budget


def _shares(sparsities: list[float]) -> str:
    return ",".join(f"{100 * each:.3g}" for each in sparsities) + "% removed" * bool(sparsities)
