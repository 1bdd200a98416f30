"""What `finetune` returns, the table of results by kind of job, and the cells that a screen can draw."""

from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from prunelab.results.finetune import FinetuneResult
from prunelab.results.probe import Answered, ProbeResult, PrunedAnswered
from prunelab.results.prune import PruneResult
from prunelab.results.shrink import Point, ShrinkResult
from prunelab.results.study import FeatureSummary, ScorerSummary, StudyResult

JobResult = FinetuneResult | StudyResult | PruneResult | ProbeResult | ShrinkResult
RESULTS: dict[str, type[JobResult]] = {
    "finetune": FinetuneResult,
    "study": StudyResult,
    "prune": PruneResult,
    "probe": ProbeResult,
    "shrink": ShrinkResult,
}
CellSummary = (
    FeatureSummary | ScorerSummary | PrunedAnswered | Answered | PruneResult | FinetuneResult | Point | ShrinkResult
)
CELL_SUMMARIES: TypeAdapter[CellSummary] = TypeAdapter(CellSummary, config=ConfigDict(defer_build=True))


def cell_summary(fields: dict[str, Any]) -> CellSummary | None:
    """Read the summary in a `cell` event. It is None for a cell that has no figure to show."""
    try:
        return CELL_SUMMARIES.validate_python(fields)
    except ValidationError:
        return None
