"""A run of any kind: as an outline once it is finished, and as one line of a list."""

from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from prunelab.errors import InputError, shortened
from prunelab.files import Json
from prunelab.report.jobs.probe import probe_outline
from prunelab.report.jobs.prune import prune_outline
from prunelab.report.jobs.shrink import shrink_outline
from prunelab.report.jobs.study import study_outline
from prunelab.report.outline import Outline, Table
from prunelab.report.text import plural
from prunelab.results.jobs import FinetuneResult, JobResult
from prunelab.results.probe import ProbeResult
from prunelab.results.prune import PruneResult
from prunelab.results.shrink import ShrinkResult
from prunelab.results.study import StudyResult
from prunelab.runs.folder import Run, list_runs
from prunelab.specs.jobs import FinetuneSpec, ProbeSpec, ShrinkSpec, Spec, StudySpec

ERROR_CHARACTERS = 90


def outline_of(result: JobResult) -> Outline:
    match result:
        case FinetuneResult():
            outline = _finetune_outline(result)
        case StudyResult():
            outline = study_outline(result)
        case PruneResult():
            outline = prune_outline(result)
        case ProbeResult():
            outline = probe_outline(result)
        case ShrinkResult():
            outline = shrink_outline(result)
    warnings = list(dict.fromkeys([*result.warnings, *outline.warnings]))
    return replace(outline, warnings=warnings, notes=[note for note in result.notes if note not in warnings])


def _finetune_outline(result: FinetuneResult) -> Outline:
    low, high = (100 * end for end in result.interval)
    rows = [
        ["accuracy, %", f"{100 * result.accuracy:.1f} [{low:.1f}, {high:.1f}]"],
        ["classes", f"{len(result.classes):,}"],
        ["images it was trained on", f"{result.train_size:,}"],
    ]
    return Outline(
        f"The fitted model gets {result.accuracy:.1%} of {result.test_size:,} held-out images right.",
        Table("Fine-tuning", ["", ""], rows),
        brief=f"{result.accuracy:.1%} right",
        sentences=[f"Saved in {result.out}."],
    )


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
    """Return a line for each run, newest first."""
    return list(map(_line, list_runs(root)))


def _line(summary: Json) -> RunLine:
    run = Run(Path(summary["path"]))
    status = summary["status"]
    error = summary.get("error", "")
    try:
        method, budget = _method_and_budget(run.spec)
        used, result = _outcome(run, run.result_path.stat().st_mtime_ns) if status == "done" else ("", "")
        method = method or used or "default"
    except (InputError, OSError) as problem:
        method, budget, result, error = "", "", "", error or str(problem)
    if status == "interrupted" and not error:
        result = "its worker died; resume it"
    result = result or shortened(error, ERROR_CHARACTERS)
    job = summary["kind"] or "?"
    model = Path(summary["model"] or "?").name
    return RunLine(run, summary.get("name") or "", status, job, model, method, budget, result, error)


@lru_cache(maxsize=10_000)
def _outcome(run: Run, modified: int) -> tuple[str, str]:
    """Return the method that a prune took by default, and the result in brief. `modified` only keys the cache."""
    result = run.typed_result()
    outline = outline_of(result)
    method = result.method if isinstance(result, PruneResult) else ""
    return method, f"! {outline.brief}" if outline.warnings else outline.brief


def _method_and_budget(spec: Spec) -> tuple[str, str]:
    match spec:
        case ShrinkSpec():
            steps = [str(step["step"]) for step in spec.steps] or spec.use
            return ",".join(steps) or "any step", spec.budget_words.replace("at most ", "≤ ")
        case StudySpec():
            return ",".join(spec.features), "auto" if spec.sparsity == "auto" else _shares(spec.sparsity)
        case FinetuneSpec():
            return "fine-tune", plural(spec.epochs, "epoch")
        case ProbeSpec() if spec.pruned:
            return ",".join(Path(model).name for model in spec.pruned_models), ""
        case _ if spec.steps:
            sparsities = spec.sparsity if isinstance(spec, ProbeSpec) else spec.sparsities
            return "+".join(str(step["step"]) for step in spec.steps), _shares(sparsities)
        case ProbeSpec():
            return ",".join(spec.method), _shares(spec.sparsities_to_run(spec.sparsity))
    method = " ".join(
        filter(None, [spec.structure, spec.method, spec.quantise, "distil" if spec.distil_epochs else ""])
    )
    if spec.max_drop is not None:
        return method, f"≤ {100 * spec.max_drop:g} points lost"
    return method, _shares(spec.sparsities_to_run(spec.sparsities))


def _shares(sparsities: list[float]) -> str:
    return ",".join(f"{100 * sparsity:.3g}" for sparsity in sparsities) + "% removed" if sparsities else ""
