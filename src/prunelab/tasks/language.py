"""Language models: calibrated on text, chat or their own answers, and scored by perplexity."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from prunelab.calibration.batches import Calibration, windows_a_batch
from prunelab.data.text.windows import WantedText, calibration_text, counted_text, perplexity_text, token_windows
from prunelab.errors import InputError
from prunelab.files import Json, digest
from prunelab.hardware import timing
from prunelab.hardware.devices import HOST, dtype_name, is_out_of_memory, pick_dtype, release_memory
from prunelab.models.base import Model
from prunelab.models.kinds import language
from prunelab.models.kinds.detection import kind_of
from prunelab.models.kinds.language import LanguageModel
from prunelab.models.loading import completed
from prunelab.models.placement import fits_on, is_spread, visiting
from prunelab.models.source import Source
from prunelab.results.prune import Measurement
from prunelab.specs.catalogue import BUILT_IN, OWN_ANSWERS
from prunelab.specs.jobs import ProbeSpec, PruneSpec, RecipeSettings
from prunelab.specs.recipes import Recipe
from prunelab.specs.steps import UnstructuredSpec
from prunelab.specs.tasks import TASK_RULES
from prunelab.structure.flops import flops, has_sparse_kernels, semi_structured
from prunelab.structure.layers import parameter_count
from prunelab.structure.matrices import find_matrices
from prunelab.tasks.base import Outcome, Workspace, latency_figures, unit_counts
from prunelab.tasks.inspection import language_facts
from prunelab.tasks.own_answers import AnsweringTask
from prunelab.tasks.perplexity import bits_per_byte, perplexity_from, retokenised, total_loss, unseen_windows

SAMPLE_TOKENS = 256  # for general text, and for a step that reads no data but reports each block's error
COLLAPSE = 20  # times the dense perplexity


class LanguageTask(AnsweringTask):
    rules = TASK_RULES["language"]

    def __init__(
        self, workspace: Workspace, spec: PruneSpec | ProbeSpec, source: Source | None, development: int = 0
    ) -> None:
        self._is_searched, self._was_loaded = bool(development), False
        self.hardware = "cpu" if workspace.device.type == "cpu" else "gpu"
        self.config = language.load_config(source) if source else workspace.cache.given.module.config
        declared = language.declared_dtype(self.config) if source else workspace.cache.given.dtype
        super().__init__(workspace, spec, source, pick_dtype(spec.dtype, workspace.device, declared))
        self._calibrations: dict[tuple[str | None, int | None], Calibration] = {}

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

    @property
    def sample_window(self) -> int:
        """The length of a row of built-in text, which is short enough never to set the run's peak memory."""
        return min(SAMPLE_TOKENS, language.position_limit(self.config))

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
        return self.workspace.cache.get("model", (*self.identity, self.workspace.device), self._load)

    def original(self) -> LanguageModel:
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

    def editable_copy(self) -> LanguageModel:
        model = self.original()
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
            raise InputError(
                f"{type(model.module).__name__} predicts several streams of tokens, so text cannot calibrate it."
            )
        if self._perplexity_text is not None:
            model.require_token_head("--perplexity")

    def _windows(self, text: WantedText, window: int | None = None) -> Tensor:
        progress, role, count = self.workspace.progress, text.role, text.count
        progress.stage(f"Reading the {role}")
        rows = text.windows(self.tokenizer, window or self.window, progress, None if text.held_out else self.tested)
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
            return self.own_answers(samples)
        if name is None:
            return Calibration(torch.from_numpy(token_windows(BUILT_IN, self.tokenizer, self.sample_window, 1)))
        return self.text_calibration(self._windows(calibration_text(self.spec, name, samples)), name)

    def _sized(self, calibration: Calibration) -> Calibration:
        given = self.spec.batch_size if isinstance(self.spec, PruneSpec) else None  # a probe's counts questions
        usual = windows_a_batch(self.hardware, calibration.inputs.shape[1])
        return replace(calibration, batch_size=given or usual, gradient_batch_size=given or 1)

    @cached_property
    def _perplexity_text(self) -> Tensor | None:
        return self._windows(text) if (text := perplexity_text(self.spec)) else None

    def measure_dense(self, recipe: Recipe) -> Measurement:
        return self._measure("dense", self.original(), recipe)

    def compare(self, dense: Measurement, pruned: Model, recipe: Recipe) -> Outcome:
        measured, summary = self._measure("pruned", pruned, recipe), ""
        warnings = []
        if dense.perplexity and measured.perplexity:
            summary = f"Perplexity {dense.perplexity:.2f} dense, {measured.perplexity:.2f} pruned."
            if measured.perplexity > COLLAPSE * dense.perplexity:
                warnings.append("The pruned model has collapsed. Try a lower sparsity or another method.")
        elif dense.bits_per_byte and measured.bits_per_byte:
            summary = f"Bits a byte {dense.bits_per_byte:.3f} dense, {measured.bits_per_byte:.3f} pruned."
        sparse = self._sparse_kernel_latency(pruned, recipe)
        return Outcome(
            dense, measured.model_copy(update={"sparse_kernel_latency_ms": sparse}), summary, warnings=warnings
        )

    def _latency_tokens(self, model: Model) -> Tensor:
        count = min(timing.LATENCY_TOKENS[self.hardware], language.position_limit(self.config))
        return torch.arange(count)[None] % (len(model.spelling.kept) if model.spelling else len(self.tokenizer))

    def flops(self, model: Model) -> int:
        tokens = self._latency_tokens(model)[:, :64]
        return flops(model.module, lambda: model.logits(tokens)) // tokens.numel()

    def _measure(self, name: str, model: Model, recipe: Recipe) -> Measurement:
        tokens, text = self._latency_tokens(model), self._perplexity_text
        device, progress, count = self.workspace.device, self.workspace.progress, parameter_count(model.module)
        figures: dict[str, Any] = {"latency_of": f"{tokens.numel()} tokens"}
        if text is not None:
            assert isinstance(model, LanguageModel)
            text = unseen_windows(
                text, [self.calibration_for(step) for step in recipe.steps if step.calibration], progress
            )
            rows = retokenised(text, self.tokenizer, model) if model.spelling else text.split(1)
            loss = total_loss(model, rows, device, progress, f"Perplexity, {name}")
            if "vocabulary" in recipe.structures:  # perplexities of other tokens cannot be compared
                figures["bits_per_byte"] = bits_per_byte(loss, text, self.tokenizer)
            else:
                figures["perplexity"] = perplexity_from(loss, text)
        if set(recipe.structures) - {"weights"}:
            figures |= {"flops": self.flops(model)} | unit_counts(model, recipe)
        # torch multiplies quantised weights as floats, so only their runtime can time them.
        figures |= latency_figures(None if recipe.quantising else self._latency(name, model))
        return Measurement(parameters=count, bytes=self.bytes_of(model), **figures)

    def _latency(self, name: str, model: Model) -> timing.Timing | None:
        device, progress, tokens = self.workspace.device, self.workspace.progress, self._latency_tokens(model)
        if fits_on(model.module, device):
            progress.stage(f"Latency, {name}")
            with suppress(torch.OutOfMemoryError), visiting(model.module, device):
                return timing.time_alone(model.module, lambda: model.logits(tokens), device)
        progress.note(f"The {name} model does not fit {device} whole, so it was not timed.")
        return None

    def _sparse_kernel_latency(self, model: Model, recipe: Recipe) -> float | None:
        device, tokens = self.workspace.device, self._latency_tokens(model)
        steps = [step for step in recipe.steps if isinstance(step, UnstructuredSpec) and step.pattern == "2:4"]
        if not steps or not has_sparse_kernels(device, self.dtype) or not fits_on(model.module, device):
            return None
        matrices = [each for step in steps for each in find_matrices(model.module, step.include, step.skip, 4).matrices]
        layers = list(dict.fromkeys(each.owner for each in matrices if isinstance(each.owner, nn.Linear)))
        try:
            with visiting(model.module, device), semi_structured(layers):
                return timing.time_alone(model.module, lambda: model.logits(tokens), device).milliseconds
        except (RuntimeError, NotImplementedError) as error:
            cause = str(error).partition("\n")[0]
            self.workspace.progress.note(f"torch's 2:4 kernels cannot run this model, so they were not timed: {cause}")
            return None
