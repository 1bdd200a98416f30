"""The outline of any finished run."""

from dataclasses import replace

from prunelab.report.jobs.probe import probe_outline
from prunelab.report.jobs.prune import prune_outline
from prunelab.report.jobs.shrink import shrink_outline
from prunelab.report.jobs.study import study_outline
from prunelab.report.outline import Outline, Table
from prunelab.results.finetune import FinetuneResult
from prunelab.results.jobs import JobResult
from prunelab.results.probe import ProbeResult
from prunelab.results.prune import PruneResult
from prunelab.results.shrink import ShrinkResult
from prunelab.results.study import StudyResult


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
