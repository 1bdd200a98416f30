"""Language models: calibrated on text, chat or their own answers, and scored by perplexity."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from prunelab.calibration import answers, replies
from prunelab.calibration.batches import Calibration, windows_a_batch
from prunelab.data.probe import ProbeData
from prunelab.data.prompts import Prompt
from prunelab.data.text import WantedText, calibration_text, counted_text, perplexity_text, token_windows
from prunelab.errors import InputError
from prunelab.files import Json, digest
from prunelab.models import language, latency
from prunelab.models.base import Model
from prunelab.models.devices import HOST, dtype_name, halving, is_out_of_memory, pick_dtype, release_memory
from prunelab.models.kinds import kind_of
from prunelab.models.language import LanguageModel
from prunelab.models.layers import parameter_count
from prunelab.models.loading import completed
from prunelab.models.matrices import find_matrices
from prunelab.models.placement import fits_on, is_spread, place, visiting
from prunelab.models.source import Source
from prunelab.probe.backends.base import Completion
from prunelab.probe.backends.in_process import InProcess
from prunelab.probe.prompts import Prompter
from prunelab.probe.suites.prompt_sets import USUAL_BUDGET, prompt_set
from prunelab.results.prune import Measurement, OwnAnswers
from prunelab.specs.catalogue import BUILT_IN, OWN_ANSWERS
from prunelab.specs.jobs import ProbeSpec, PruneSpec, RecipeSettings
from prunelab.specs.probing import Prompts
from prunelab.specs.recipes import Recipe
from prunelab.specs.steps import ZerosSpec
from prunelab.specs.tasks import TASK_RULES
from prunelab.tasks.base import Outcome, Task, Workspace, unit_counts
from prunelab.tasks.inspection import language_facts
from prunelab.tasks.perplexity import bits_per_byte, perplexity_from, retokenised, total_loss

SAMPLE_TOKENS = 256  # for a step that reads no data, but reports each block's error
ANSWERS_BATCH = 64
REPLIES_A_PART = 32
COLLAPSE = 20  # times the dense perplexity
ZEROS_SAVE_NOTHING = (
    "Zeros alone save neither bytes nor time: the matrices keep their size, and dense kernels multiply them."
)


class LanguageTask(Task):
    rules = TASK_RULES["language"]
    usual_details: ClassVar[Json] = {"pattern": "unstructured"}

    def __init__(
        self, workspace: Workspace, spec: PruneSpec | ProbeSpec, source: Source | None, development: int = 0
    ) -> None:
        self._is_searched, self._was_loaded = bool(development), False
        self.spec, self.hardware = spec, "cpu" if workspace.device.type == "cpu" else "gpu"
        self.config = language.load_config(source) if source else workspace.cache.given.module.config
        declared = language.declared_dtype(self.config) if source else workspace.cache.given.dtype
        dtype = pick_dtype(spec.dtype, workspace.device, declared)
        super().__init__(workspace, source, dtype, casts=spec.dtype != "auto")
        self.identity = [self.fingerprint, dtype_name(dtype)]
        self.probed_passages: set[str] = set()
        self._calibrations: dict[tuple[str | None, int | None], Calibration] = {}
        self._replies: dict[str, Completion] = {}  # by the prompt's mark

    @staticmethod
    def open(source: Source) -> LanguageModel:
        return language.load_language_model(source, language.declared_dtype(language.load_config(source)))

    @staticmethod
    def inspect(source: Source | None, settings: RecipeSettings) -> tuple[Model, Json]:
        assert source is not None
        model = completed(language.load_skeleton(source), source)
        return model, language_facts(model, settings)

    @cached_property
    def tokenizer(self) -> Any:
        return language.load_tokenizer(self.source) if self.source else self.workspace.cache.given.tokenizer

    @property
    def window(self) -> int:
        return language.window_for(self.config, self.spec.window)

    def _load(self) -> LanguageModel:
        if not self._was_loaded:  # a search loads it again for each trial, within its own stage
            self.workspace.progress.stage("Loading the model")
        self._was_loaded = self._is_searched
        if self.source:
            return language.load_language_model(self.source, self.dtype, self.workspace.device)
        return self.workspace.cache.given.copy(self.dtype)

    def require_token_head(self, what: str) -> None:
        """As `Model.require_token_head`, before any weight is loaded."""
        if not self.source:
            self.workspace.cache.given.require_token_head(what)
        elif kind_of(self.source).has_other_head:
            language.load_skeleton(self.source).require_token_head(what)

    @property
    def parameters(self) -> int:
        """As its config builds it, so that no weight is loaded."""
        model = (
            completed(language.load_skeleton(self.source), self.source) if self.source else self.workspace.cache.given
        )
        return parameter_count(model.module)

    def cached(self) -> LanguageModel:
        """The dense model, wherever it was last placed."""
        return self.workspace.cache.get("model", (*self.identity, self.workspace.device), self._load)

    def dense(self) -> LanguageModel:
        """On the host, where steps take it."""
        if getattr(self.config, "quantization_config", None):
            raise InputError(f"{self.spec.model} is quantised. Prune its full-precision original.")
        if is_spread(self.cached()):  # which cannot be undone
            self.workspace.cache.forget("model")
            release_memory()
        model = self.cached()
        model.module.to(HOST)
        model.source = self.source  # the cached model may have come from a copy of these files
        return model

    def own(self) -> LanguageModel:
        model = self.dense()
        self.workspace.cache.forget("model")
        return model

    def check(self, model: Model) -> None:
        self.workspace.record(dtype=dtype_name(self.dtype))
        try:
            with torch.no_grad():
                is_text = model.logits(model.example).shape[:-1] == model.example.shape
        except Exception as error:  # the model's own complaint, of any type
            if is_out_of_memory(error):
                raise
            name, cause = type(model.module).__name__, str(error).partition("\n")[0]
            raise InputError(f"{name} needs more than text to run, so text cannot calibrate it: {cause}") from error
        if not is_text:
            raise InputError(f"{type(model.module).__name__} predicts several streams of tokens, not one text.")
        if self._perplexity_text is not None:
            model.require_token_head("--perplexity")

    def _windows(self, text: WantedText, window: int | None = None) -> Tensor:
        progress, role, count = self.workspace.progress, text.role, text.count
        progress.stage(f"Reading the {role}")
        rows = text.windows(self.tokenizer, window or self.window, progress)
        self.workspace.pin(role, text.source, digest(rows.tolist()))
        if count and len(rows) < count and not window:
            progress.note(f"The {role} has only {len(rows)} windows of {self.window} tokens, not {count}.")
        return torch.from_numpy(rows)

    def calibration(self, name: str | None, samples: int | None = None) -> Calibration:
        if (name, samples) not in self._calibrations:
            self._calibrations[name, samples] = self._sized(self._read(name, samples))
        return self._calibrations[name, samples]

    def all_text(self, name: str | None) -> Calibration:
        if name is None or name == OWN_ANSWERS:
            return self.calibration(name)
        if (name, 0) not in self._calibrations:
            self._calibrations[name, 0] = Calibration(self._windows(counted_text(self.spec, name), 1).T)
        return self._calibrations[name, 0]

    def _read(self, name: str | None, samples: int | None) -> Calibration:
        if name == OWN_ANSWERS:
            return self._own_answers(samples)
        if name is None:
            window = min(SAMPLE_TOKENS, language.position_limit(self.config))
            return Calibration(torch.from_numpy(token_windows(BUILT_IN, self.tokenizer, window, 1)))
        return Calibration(self._windows(calibration_text(self.spec, name, samples)))

    def _sized(self, calibration: Calibration) -> Calibration:
        given = self.spec.batch_size if isinstance(self.spec, PruneSpec) else None  # a probe's counts questions
        usual = windows_a_batch(self.hardware, calibration.inputs.shape[1])
        return replace(calibration, batch_size=given or usual, gradient_batch_size=given or 1)

    def _own_answers(self, samples: int | None) -> Calibration:
        spec, workspace = (
            self.spec.model_copy(update={"calibration_samples": samples} if samples else {}),
            self.workspace,
        )
        sources = answers.question_sources(spec)
        if self.asked.prompts and not self.asked.questions and isinstance(spec, PruneSpec):
            return self._own_replies(spec.calibration_samples)
        passages = answers.calibration_passages(
            self.asked, spec, spec.seed, self.probed_passages, workspace.progress.note
        )
        workspace.pin(
            "calibration questions" + f" ({samples})" * bool(samples), ", ".join(sources), digest(repr(passages))
        )

        def prompter_for(code: str) -> Prompter:
            return Prompter(self.tokenizer, spec.prompts_for(code) if isinstance(spec, ProbeSpec) else Prompts())

        questions = answers.CalibrationQuestions(passages, prompter_for, self.window)

        def answer(size: int) -> list[str]:
            return questions.answers_of(self.answering(self.cached()), size, workspace.progress)

        def compute() -> OwnAnswers:
            return OwnAnswers(detail=halving(answer, ANSWERS_BATCH, workspace.progress.note, "Use a smaller --window."))

        identity = [self.identity, "answers", questions.budget, questions.prompts]
        return questions.calibration(
            workspace.remembered("the dense model's answers", identity, OwnAnswers, compute).detail
        )

    @cached_property
    def asked(self) -> ProbeData:
        """The questions and prompts that it may be calibrated on."""
        return answers.asked_in(answers.question_sources(self.spec), self.spec)

    @cached_property
    def prompter(self) -> Prompter:
        return Prompter(self.tokenizer, Prompts())

    @property
    def reply_budget(self) -> int:
        return min(USUAL_BUDGET, self.window // 4)

    @cached_property
    def prompts(self) -> list[Prompt]:
        """Those that fit a window, shuffled."""
        for text in self.asked.notes:
            self.workspace.progress.note(text)
        readers, note = [(self.prompter, self.window)], self.workspace.progress.note
        if not (fitting := prompt_set(self.asked.prompts, readers, self.reply_budget, None, self.spec.seed, note)):
            raise InputError(f"No prompt fits a window of {self.window} tokens with its reply. Give shorter ones.")
        self.workspace.pin("prompts", ", ".join(answers.question_sources(self.spec)), fitting.fingerprint)
        return replies.shuffled(fitting.prompts, self.spec.seed)

    def answering(self, model: LanguageModel) -> InProcess:
        model.require_token_head("calibration on its own answers")
        place(model, self.workspace.device)
        return InProcess(model)

    def replies_by(self, model: LanguageModel, prompts: Sequence[Prompt]) -> list[Completion]:
        progress, prompter = self.workspace.progress, Prompter(model.tokenizer, Prompts())

        def attempt(size: int) -> list[Completion]:
            return replies.replies_of(self.answering(model), prompts, prompter, self.reply_budget, size, progress)

        return halving(attempt, ANSWERS_BATCH, progress.note, "Use shorter prompts.")

    def dense_replies(self, prompts: Sequence[Prompt]) -> list[Completion]:
        """Saved in parts, so that a stop loses only one."""

        def compute(part: Sequence[Prompt]) -> OwnAnswers:
            said = self.replies_by(self.cached(), part)
            return OwnAnswers(detail=[each.text for each in said], ended=[each.ended for each in said])

        missing = [each for each in prompts if replies.mark_of(each) not in self._replies]
        for start in range(0, len(missing), REPLIES_A_PART):
            self.workspace.progress.stage("Asking the dense model", start, len(missing))
            part = missing[start : start + REPLIES_A_PART]
            identity = [self.identity, "replies", self.reply_budget, [each.messages for each in part]]
            found = self.workspace.remembered("the dense model's replies", identity, OwnAnswers, partial(compute, part))
            self._replies |= zip(
                map(replies.mark_of, part), map(Completion, found.detail, found.ended or []), strict=True
            )
        return [self._replies[replies.mark_of(each)] for each in prompts]

    def _own_replies(self, count: int) -> Calibration:
        """From the far end of the prompts, as with passages."""
        if not (free := [each for each in self.prompts[::-1] if replies.mark_of(each) not in self.probed_passages]):
            raise InputError("No prompt is left to calibrate on. Give more, or --calibration text.")
        return replies.conversations(self.prompter, free[:count], self.dense_replies(free[:count]), self.window)

    @cached_property
    def _perplexity_text(self) -> Tensor | None:
        return self._windows(text) if (text := perplexity_text(self.spec)) else None

    def measure_dense(self, recipe: Recipe) -> Measurement:
        return self._measure("dense", self.dense(), recipe)

    def compare(self, dense: Measurement, pruned: Model, recipe: Recipe) -> Outcome:
        measured, summary = self._measure("pruned", pruned, recipe), ""
        notes = [ZEROS_SAVE_NOTHING] * ("weights" in recipe.structures)
        if dense.perplexity and measured.perplexity:
            summary = f"Perplexity {dense.perplexity:.2f} dense, {measured.perplexity:.2f} pruned."
            if measured.perplexity > COLLAPSE * dense.perplexity:
                notes.append("The pruned model has collapsed. Try a lower sparsity or another method.")
        elif dense.bits_per_byte and measured.bits_per_byte:
            summary = f"Bits a byte {dense.bits_per_byte:.3f} dense, {measured.bits_per_byte:.3f} pruned."
        sparse = self._sparse_kernel_latency(pruned, recipe)
        return Outcome(dense, measured.model_copy(update={"sparse_kernel_latency_ms": sparse}), summary, notes)

    def _latency_tokens(self, model: Model) -> Tensor:
        count = min(latency.LATENCY_TOKENS[self.hardware], language.position_limit(self.config))
        return torch.arange(count)[None] % (len(model.spelling.kept) if model.spelling else len(self.tokenizer))

    def flops(self, model: Model) -> int:
        tokens = self._latency_tokens(model)[:, :64]
        return latency.flops(model.module, lambda: model.logits(tokens)) // tokens.numel()

    def _measure(self, name: str, model: Model, recipe: Recipe) -> Measurement:
        tokens, text = self._latency_tokens(model), self._perplexity_text
        device, progress, count = self.workspace.device, self.workspace.progress, parameter_count(model.module)
        figures: dict[str, Any] = {"latency_of": f"{tokens.numel()} tokens"}
        if text is not None:
            assert isinstance(model, LanguageModel)
            rows = retokenised(text, self.tokenizer, model) if model.spelling else text.split(1)
            loss = total_loss(model, rows, device, progress, f"Perplexity, {name}")
            if "vocabulary" in recipe.structures:  # perplexities of other tokens cannot be compared
                figures["bits_per_byte"] = bits_per_byte(loss, text, self.tokenizer)
            else:
                figures["perplexity"] = perplexity_from(loss, text)
        if set(recipe.structures) - {"weights"}:
            figures |= {"flops": self.flops(model)} | unit_counts(model, recipe)
        # torch multiplies quantised weights as floats, so only their runtime can time them.
        figures["latency_ms"] = None if recipe.quantising else self._latency(name, model)
        return Measurement(parameters=count, bytes=self.bytes_of(model), **figures)

    def _latency(self, name: str, model: Model) -> float | None:
        device, progress, tokens = self.workspace.device, self.workspace.progress, self._latency_tokens(model)
        if fits_on(model.module, device):
            progress.stage(f"Latency, {name}")
            with suppress(torch.OutOfMemoryError), visiting(model.module, device):
                return latency.milliseconds(model.module, lambda: model.logits(tokens), device)
        progress.note(f"The {name} model does not fit {device} whole, so it was not timed.")
        return None

    def _sparse_kernel_latency(self, model: Model, recipe: Recipe) -> float | None:
        device, tokens = self.workspace.device, self._latency_tokens(model)
        steps = [step for step in recipe.steps if isinstance(step, ZerosSpec) and step.pattern == "2:4"]
        if not steps or not latency.has_sparse_kernels(device, self.dtype) or not fits_on(model.module, device):
            return None
        matrices = [each for step in steps for each in find_matrices(model.module, step.include, step.skip, 4).matrices]
        layers = list(dict.fromkeys(each.owner for each in matrices if isinstance(each.owner, nn.Linear)))
        try:
            with visiting(model.module, device), latency.semi_structured(layers):
                return latency.milliseconds(model.module, lambda: model.logits(tokens), device)
        except (RuntimeError, NotImplementedError) as error:
            self.workspace.progress.note(f"torch's 2:4 kernels did not take this model: {str(error).splitlines()[0]}")
            return None
