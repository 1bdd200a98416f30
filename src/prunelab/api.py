"""The blocking half of the Python API. It needs no event loop, so it also works inside a notebook's."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from prunelab.engine import writing_to
from prunelab.errors import InputError, RunError
from prunelab.files import Json, user_path
from prunelab.runs import folder, presence
from prunelab.runs.folder import Run
from prunelab.runs.inbox import queues_for
from prunelab.specs.choices import IN_MEMORY
from prunelab.specs.jobs import Spec
from prunelab.specs.load import load_spec
from prunelab.worker import execute

MIN_COLLECTED_BYTES = 32 << 20


def run(
    spec: Spec | str | Path | Mapping[str, Any],
    /,
    *,
    model: Any = None,
    tokenizer: Any = None,
    processor: Any = None,
    labels: Sequence[str] | None = None,
    runs_dir: str | Path | None = None,
    **overrides: Any,
) -> Json:
    """Run a spec, preset or TOML file in this process, and return what `--json` would print.

    `model` may be a torch module, with its `tokenizer` or image `processor`. It is copied, never changed.
    """
    import psutil

    from prunelab.tasks.cache import WorkerCache

    process = psutil.Process()
    memory_before = process.memory_info().rss
    cache = WorkerCache()
    if model is not None:
        is_name = isinstance(model, str | Path)
        cache.given = None if is_name else _wrapped(model, tokenizer, processor, labels)
        overrides["model"] = model if is_name else IN_MEMORY
    spec = load_spec(spec.model_dump() if isinstance(spec, Spec) else spec, **overrides)
    if spec.slurm or "," in spec.device or spec.device == "all":
        raise InputError("run() uses one device of this process. For several, or for Slurm, use start().")
    root = folder.runs_dir(runs_dir)
    (queue,) = queues_for(spec.device)
    with writing_to(root):
        started = folder.create_run(root, spec, [queue])
    with presence.present(started.attempt.worker_file(queue)):
        execute(started.attempt, queue, spec.device, cache)
    # Clearing collects garbage among all that the libraries have imported, which takes longer than a small job does.
    if not queue.startswith("cpu") or process.memory_info().rss - memory_before > MIN_COLLECTED_BYTES:
        cache.clear()
    if failure := started.attempt.failure:
        raise (InputError if failure["bad_input"] else RunError)(failure["message"])
    return started.document()


def _wrapped(module: Any, tokenizer: Any, processor: Any, labels: Sequence[str] | None) -> Any:
    from prunelab.models.kinds.image import wrap_image_model
    from prunelab.models.kinds.language import LanguageModel
    from prunelab.models.loading import require_finite

    require_finite(module, "your model")
    if tokenizer is not None:
        return LanguageModel(module, tokenizer)
    if processor is None and not hasattr(module, "pretrained_cfg"):
        raise InputError("Pass a transformers model with its `tokenizer` or image `processor`, or a timm model.")
    return wrap_image_model(module, processor, labels)


def open_run(name: str | Path = "last", *, runs_dir: str | Path | None = None) -> Run:
    """Open a run by its id, a unique prefix, its folder, or `last`."""
    return folder.find_run(name, folder.runs_dir(runs_dir))


def load_pruned(path: str | Path, *, trust_remote_code: bool = False) -> Any:
    """Load the timm or transformers module in an exported folder, whatever its widths: on the CPU, in eval mode."""
    from prunelab.hardware.kernels import use_fast_linears
    from prunelab.models.kinds.detection import task_of
    from prunelab.models.source import locate
    from prunelab.tasks.table import TASKS

    source = locate(str(user_path(path)), trust_remote_code=trust_remote_code)
    model = TASKS[task_of(source)].open(source)
    use_fast_linears(model.module, False)
    for parameter in model.module.parameters():
        parameter.requires_grad_(parameter.is_floating_point())  # Packed weights are integers.
    return model.module
