"""`fetch`: get all that a spec reads, so that it runs and resumes with no internet. No weight is loaded."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from prunelab.data.hub import data_cache
from prunelab.data.questions.probe import settings_of
from prunelab.data.text.windows import study_text
from prunelab.errors import NotFetchedError, without_tokens
from prunelab.jobs.preflight import check_spec
from prunelab.models.source import Source, fetch_side_files, locate
from prunelab.report.text import binary_size
from prunelab.results.machine import Fetched, FetchResult
from prunelab.specs.choices import BUILT_IN, DIGITS_DATA, DIGITS_MODEL, GENERAL_PROMPTS, is_served, is_url
from prunelab.specs.inputs import finetunes, inputs_of, study_inputs
from prunelab.specs.jobs import FinetuneSpec, ProbeSpec, Spec, StudySpec
from prunelab.tasks.base import FetchedData
from prunelab.tasks.image import fetch_images
from prunelab.tasks.language import fetch_questions, fetch_text
from prunelab.tasks.table import TaskClass, task_class, task_inputs


def fetch(spec: Spec, pinned: Mapping[str, str], on_each: Callable[[Fetched], None] = lambda _: None) -> FetchResult:
    """Fetch the models and the data. `pinned` has the fingerprints of a run that has begun, by role."""
    fetched: list[Fetched] = []
    notes: list[str] = []
    try:
        if not pinned:
            check_spec(spec)
        for entry in _everything(spec, pinned, notes.append):
            if entry not in fetched:
                fetched.append(entry)
                on_each(entry)
    except OSError as error:
        raise NotFetchedError(
            without_tokens(f"Fetching stopped: {error}. Check the network, and the room in HF_HOME and PRUNELAB_CACHE.")
        ) from error
    return FetchResult(fetched=fetched, notes=notes)


def _everything(spec: Spec, pinned: Mapping[str, str], note: Callable[[str], None]) -> Iterator[Fetched]:
    models = {} if spec.model == DIGITS_MODEL or is_served(spec.model) else {"model": spec.model}
    for number, name in enumerate(spec.pruned_models if isinstance(spec, ProbeSpec) else []):
        if is_url(name):
            note(f"{name} is a server, which the run must be able to reach.")
        elif not is_served(name):
            models[ProbeSpec.pruned_role(number)] = name
    sources: dict[str, Source] = {}
    for role, name in models.items():
        revision = pinned.get(role, spec.revision if role == "model" else None)
        sources[role] = locate(
            name, revision=revision, allow_pickle=spec.allow_pickle, trust_remote_code=spec.trust_remote_code
        )
        yield from _folders(role, name, sources[role])
        if spec.trust_remote_code:
            task_class(spec, sources[role]).fetch_code(sources[role])
    source = sources.get("model")
    if source and (finetunes(spec) or getattr(spec, "out", None)) and not fetch_side_files(source):
        note("The hub cannot be reached, so the export may lack its licence file.")
    for role, name, summary in _data(spec, task_class(spec, source), source, pinned.get("data")):
        is_local = Path(name).exists() or name in (BUILT_IN, GENERAL_PROMPTS, DIGITS_DATA)
        yield Fetched(role=role, name=name, summary=summary, cache=None if is_local else str(data_cache()))


def _folders(role: str, name: str, source: Source) -> Iterator[Fetched]:
    """Yield the model's folder, and before it that of its adapter if it has one."""
    folders = [(role, name, source.path)]
    if source.adapter and source.adapter != source.path:
        base = source.repository or str(source.path)
        folders = [(role, name, source.adapter), (f"base of the {role}", base, source.path)]
    for role, name, folder in folders:
        size = sum(path.stat().st_size for path in folder.iterdir() if path.is_file())
        cache = None if Path(name).exists() else str(folder)
        yield Fetched(role=role, name=name, summary=binary_size(size), cache=cache)


def _data(spec: Spec, kind: TaskClass, source: Source | None, pinned: str | None) -> Iterator[FetchedData]:
    if finetunes(spec):
        yield fetch_images("training images", inputs_of(spec), pinned, whole=True)
    if isinstance(spec, ProbeSpec):
        yield from fetch_questions(spec.data, settings_of(spec))
    if isinstance(spec, StudySpec):
        if source and kind.rules.calibrates_on_text:
            yield fetch_text(study_text(spec), source, spec.tokens_read + 1)
        else:
            yield from kind.fetch_data(study_inputs(spec), source, pinned)
    elif not isinstance(spec, FinetuneSpec) and not is_served(spec.model):
        # The node that runs the job may have either kind of device, and a shrink reads more on a GPU.
        on_cpu, on_gpu = (task_inputs(spec, kind, on_gpu=on_gpu) for on_gpu in (False, True))
        yield from kind.fetch_data(on_cpu, source, pinned)
        if on_gpu != on_cpu:
            yield from kind.fetch_data(on_gpu, source, pinned)
