"""`fetch`: get all that a spec reads, so that it runs and resumes with no internet. No weight is loaded."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from prunelab.calibration.answers import question_sources
from prunelab.data.audio.loading import load_audio
from prunelab.data.hub import data_cache
from prunelab.data.images.loading import load_images
from prunelab.data.questions.probe import read_source, settings_of
from prunelab.data.questions.sources import ReadSettings
from prunelab.data.text.examples import load_examples
from prunelab.data.text.windows import WantedText, calibration_text, counted_text, perplexity_text, study_text
from prunelab.errors import InputError, NotFetchedError, without_tokens
from prunelab.jobs.preflight import check_spec
from prunelab.models.kinds import language
from prunelab.models.kinds.detection import task_of
from prunelab.models.kinds.image import load_image_model
from prunelab.models.source import Source, fetch_side_files, locate
from prunelab.report.text import bytes_
from prunelab.results.fetch import Fetched, FetchResult
from prunelab.specs.catalogue import BUILT_IN, DIGITS_DATA, DIGITS_MODEL, OWN_ANSWERS, is_served, is_url
from prunelab.specs.jobs import FinetuneSpec, ProbeSpec, PruneSpec, ShrinkSpec, Spec, StudySpec
from prunelab.specs.shrinking import as_prune, sizes_for
from prunelab.specs.sugar import recipes_of
from prunelab.specs.tasks import TASK_RULES


def fetch(spec: Spec, pinned: Mapping[str, str], on_each: Callable[[Fetched], None] = lambda _: None) -> FetchResult:
    """`pinned` has the fingerprints of a run that has begun, by role."""
    fetching = Fetching(spec, pinned, on_each)
    try:
        if not pinned:
            check_spec(spec)
        fetching.everything()
    except OSError as error:
        raise NotFetchedError(
            without_tokens(f"Fetching stopped: {error}. Check the network, and the room in HF_HOME and PRUNELAB_CACHE.")
        ) from error
    return FetchResult(fetched=fetching.fetched, notes=fetching.notes)


def _calibration_settings(spec: PruneSpec | ProbeSpec | ShrinkSpec) -> ReadSettings:
    return ReadSettings(None, spec.encoding, spec.columns, spec.answer_key)


@dataclass
class Fetching:
    spec: Spec
    pinned: Mapping[str, str]
    on_each: Callable[[Fetched], None]
    fetched: list[Fetched] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def everything(self) -> None:
        spec = self.spec
        finetunes = isinstance(spec, FinetuneSpec) or getattr(spec, "finetune", None) is not None
        source = None if spec.model == DIGITS_MODEL else self._model("model", spec.model, spec.revision)
        has_data = isinstance(spec, PruneSpec | ShrinkSpec) and bool(spec.data)
        task = task_of(source, any_head=finetunes, has_data=has_data) if source else "image"
        if source and (finetunes or getattr(spec, "out", None)) and not fetch_side_files(source):
            self.notes.append("The hub cannot be reached, so the export may lack its licence file.")
        if source and spec.trust_remote_code and task == "image":  # its code may lie in another repository
            load_image_model(source, weights=False, any_head=finetunes)
        if isinstance(spec, ShrinkSpec):
            return self._for_shrink(spec, task, source, finetunes)
        if isinstance(spec, ProbeSpec) or (isinstance(spec, PruneSpec) and task == "language"):
            if source is None:
                raise InputError(f"{spec.model} is an image model. Use `study`, or `prune` with --data.")
            return self._for_language(spec, source)
        if isinstance(spec, PruneSpec):
            return self._for_other(spec, task, finetunes)
        if isinstance(spec, StudySpec):
            spec.check_model(reads_text=task == "language")
            if source and task == "language":
                return self._texts(source, {study_text(spec): spec.tokens_read + 1})
        if finetunes:
            self._images("training images", spec.data, whole=True)
        if not isinstance(spec, FinetuneSpec):
            self._images("images", spec.data, whole=False)

    def _for_shrink(self, spec: ShrinkSpec, task: str, source: Source | None, finetunes: bool) -> None:
        rules, sizes = TASK_RULES[task], sizes_for(spec, "examples")
        if not source or not rules.calibrates_on_text:
            return self._for_other(as_prune(spec, rules, sizes), task, finetunes)
        positions = language.position_limit(language.load_config(source))
        for on_gpu in (False, True):  # the node may have either
            base = as_prune(spec, rules, sizes := sizes_for(spec, "questions", on_gpu=on_gpu), positions)
            counts = dict.fromkeys((sizes.draft, sizes.calibration, sizes.distil))
            steps = [{"step": "vocabulary", "sparsity": 0.5}]
            steps += [{"step": "channels", "sparsity": 0.5, "samples": count} for count in counts]
            self._for_language(base.model_copy(update={"steps": steps}), source)
        if base.calibration != OWN_ANSWERS:
            self._questions_and_prompts("", base.calibration_questions, _calibration_settings(spec))

    def _for_other(self, spec: PruneSpec, task: str, finetunes: bool) -> None:
        (recipe,), kind = recipes_of(spec, TASK_RULES[task]), TASK_RULES[task].data  # it refuses one without data
        assert spec.data is not None
        if finetunes:
            self._images("training images", spec.data, whole=True)
        if kind == "images":
            self._images("images", spec.data, whole=False, unlabelled=not recipe.searches)
        elif kind == "recordings":
            audio = load_audio(spec.data, spec.encoding, spec.columns)
            self._add_data(kind, spec.data, f"{len(audio.train) + len(audio.test):,} recordings")
        named = [spec.data] * (kind == "texts") + [step.calibration for step in recipe.steps if step.calibration]
        for name in dict.fromkeys(named):
            columns = spec.columns if name == spec.data or kind != "texts" else {}
            texts = load_examples(name, TASK_RULES[task].gold, spec.encoding, columns)
            self._add_data("texts", name, f"{len(texts.train) + len(texts.test):,} texts")

    def _for_language(self, spec: PruneSpec | ProbeSpec, source: Source) -> None:
        sources = [source]
        if isinstance(spec, ProbeSpec):
            for number, name in enumerate(spec.pruned_models):
                if is_url(name):
                    self.notes.append(f"{name} is a server, which the run must be able to reach.")
                elif not is_served(name):
                    sources.append(self._model(spec.pruned_role(number), name, None))
            self._questions_and_prompts("", spec.data, settings_of(spec))
        for each in sources if spec.trust_remote_code else []:  # its code may lie in another repository
            language.load_skeleton(each)
            language.load_tokenizer(each)
        recipes = recipes_of(spec, TASK_RULES["language"])
        steps = [step for recipe in recipes for step in recipe.steps if step.calibration]
        if any(step.calibration == OWN_ANSWERS for step in steps):
            self._questions_and_prompts("calibration ", question_sources(spec), _calibration_settings(spec))
        window, texts = language.window_for(language.load_config(source), spec.window), {}
        for step in steps:
            if step.calibration and step.calibration != OWN_ANSWERS and step.counts_all_text:
                texts[counted_text(spec, step.calibration)] = 1
            elif step.calibration and step.calibration != OWN_ANSWERS:
                texts[calibration_text(spec, step.calibration, step.samples)] = window
        self._texts(source, texts | dict.fromkeys(filter(None, [perplexity_text(spec)]), window))

    def _texts(self, source: Source, windows: Mapping[WantedText, int]) -> None:
        for text, size in windows.items():
            rows, role = text.windows(language.load_tokenizer(source), size), text.role.replace(f" {text.source}", "")
            self._add_data(
                role, text.source, f"{len(rows):,} " + (f"windows of {size:,} tokens" if size > 1 else "tokens")
            )

    def _model(self, role: str, name: str, revision: str | None) -> Source:
        source = locate(
            name,
            revision=self.pinned.get(role, revision),
            allow_pickle=self.spec.allow_pickle,
            trust_remote_code=self.spec.trust_remote_code,
        )
        if source.adapter and source.adapter != source.path:
            self._add_folder(role, name, source.adapter)
            role, name = f"base of the {role}", source.repository or str(source.path)
        self._add_folder(role, name, source.path)
        return source

    def _questions_and_prompts(self, purpose: str, names: Sequence[str], settings: ReadSettings) -> None:
        for name in names:
            data = read_source(name, name, settings)
            counts = {"questions": sum(bool(each.answers) for each in data.questions), "prompts": len(data.prompts)}
            for kind, count in counts.items():
                if count:
                    self._add_data(purpose + kind, name, f"{count:,} {kind}")

    def _images(self, role: str, name: str, *, whole: bool, unlabelled: bool = False) -> None:
        spec, pinned = self.spec, self.pinned.get("data")
        data = load_images(name, spec.encoding, spec.columns, whole=whole, pinned=pinned, unlabelled=unlabelled)
        self._add_data(role, name, f"{len(data.train) + len(data.test):,} images of {len(data.classes):,} classes")

    def _add_folder(self, role: str, name: str, folder: Path) -> None:
        size = sum(path.stat().st_size for path in folder.iterdir() if path.is_file())
        self._add(
            Fetched(role=role, name=name, summary=bytes_(size), cache=None if Path(name).exists() else str(folder))
        )

    def _add_data(self, role: str, name: str, summary: str) -> None:
        is_local = Path(name).exists() or name in (BUILT_IN, DIGITS_DATA)
        self._add(Fetched(role=role, name=name, summary=summary, cache=None if is_local else str(data_cache())))

    def _add(self, thing: Fetched) -> None:
        if thing not in self.fetched:
            self.fetched.append(thing)
            self.on_each(thing)
