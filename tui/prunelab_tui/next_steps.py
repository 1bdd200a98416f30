"""What can follow a finished job."""

from dataclasses import dataclass

from prunelab.files import Json
from prunelab.results.finetune import FinetuneResult
from prunelab.results.jobs import JobResult
from prunelab.results.prune import PruneResult
from prunelab.results.shrink import ShrinkResult
from prunelab.specs.catalogue import BUILT_IN
from prunelab.specs.jobs import ProbeSpec, PruneSpec, Spec, StudySpec, TableSettings, TextSettings
from prunelab.specs.sugar import recipes_of
from prunelab.specs.tasks import TASK_RULES
from prunelab_tui.exports import model_exports

EXPORT, REPORT = "export", "report"


@dataclass(frozen=True)
class NextStep:
    about: str
    values: Json | None = None  # of the job that it sets the bench to


def next_steps(spec: Spec, result: JobResult) -> dict[str, NextStep]:
    shared = spec.model_dump(
        include={"model", "data", "finetune", "device", *TableSettings.model_fields}, exclude_none=True
    )
    steps: dict[str, NextStep] = {}
    if isinstance(result, FinetuneResult) or (isinstance(spec, StudySpec) and spec.structure == "channels"):
        shared |= {"model": result.out} if isinstance(result, FinetuneResult) else {}
        steps["shrink this"] = NextStep("meet a budget", shared | {"kind": "shrink", "max_drop": 0.02})
        by_hand = {"kind": "prune", "method": "reconstruct", "sparsity": 0.5}
        steps["prune this"] = NextStep("choose the method and share yourself", shared | by_hand)
    if isinstance(spec, ProbeSpec):
        first = {"kind": "shrink", "data": spec.data[0], "size": 0.7}
        steps["shrink this"] = NextStep("meet a budget, judged on this data", shared | first)
    if probing := _probe_of(spec, result):
        steps["probe this"] = NextStep("see what it lost on your questions or prompts", shared | probing)
    if model_exports(spec):
        steps[EXPORT] = NextStep("save the model")
    return steps | {REPORT: NextStep("write one page with the figures")}


def _probe_of(spec: Spec, result: JobResult) -> Json | None:
    is_language = (isinstance(result, PruneResult) and result.test_size is None) or (
        isinstance(result, ShrinkResult) and result.examples in ("questions", "prompts")
    )
    if not is_language:
        return None
    probe = {"kind": "probe", "data": [spec.data or BUILT_IN]}
    if out := getattr(result, "out", None):
        return probe | {"pruned": out}
    if not isinstance(spec, PruneSpec):
        return None  # a shrink's model must be exported first
    (recipe,) = recipes_of(spec, TASK_RULES["language"])
    return probe | spec.model_dump(include=set(TextSettings.model_fields)) | {"steps": recipe.tables()}
