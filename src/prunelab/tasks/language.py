"""Language models: calibrated on text, chat or their own answers, and scored by perplexity."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from prunelab.calibration.batches import Calibration, windows_per_batch
from prunelab.calibration.memory import DecoderSizes
from prunelab.data.overlap import phrase_marks
from prunelab.data.questions.probe import load_sources
from prunelab.data.questions.sources import ReadSettings
from prunelab.data.text.windows import TextRequest, calibration_text, counted_text, general_texts
from prunelab.errors import InputError
from prunelab.evaluate.perplexity import bits_per_byte, perplexity, unseen_windows
from prunelab.evaluate.reference import ReferenceOutputs
from prunelab.evaluate.sets import Assessment, EvaluationSet
from prunelab.evaluate.splits import all_questions
from prunelab.files import Json, digest
from prunelab.hardware import timing
from prunelab.hardware.devices import dtype_name, is_out_of_memory
from prunelab.models.base import Model
from prunelab.models.kinds import language
from prunelab.models.kinds.detection import kind_of
from prunelab.models.kinds.language import LanguageModel
from prunelab.models.loading import finish_loading
from prunelab.models.placement import fits_on, moved_to, why_not_whole
from prunelab.models.source import Source
from prunelab.results.prune import GeneralText, Measurement
from prunelab.specs.choices import BUILT_IN, OWN_ANSWERS, TEXT_SETS
from prunelab.specs.inputs import TaskInputs
from prunelab.specs.jobs import ShrinkSpec
from prunelab.specs.recipes import Recipe
from prunelab.specs.settings import RecipeSettings
from prunelab.specs.steps import UnstructuredSpec
from prunelab.specs.tasks import TASK_RULES
from prunelab.specs.values import n_and_m
from prunelab.structure.flops import flops, has_sparse_kernels, semi_structured
from prunelab.structure.layers import any_index, parameter_count
from prunelab.structure.matrices import find_matrices
from prunelab.tasks.base import FetchedData, latency_figures, matrix_lines, unit_counts
from prunelab.tasks.language_sets import language_evaluation_sets
from prunelab.tasks.own_answers import AnsweringTask, calibration_window, read_settings

SAMPLE_TOKENS = 256  # for general text, and for a step that reads no data but reports each block's error
COLLAPSE = 20  # A model has collapsed at this many times the original's perplexity.


def fetch_text(text: TextRequest, source: Source, window: int) -> FetchedData:
    count = len(text.windows(language.load_tokenizer(source), window))
    summary = f"{count:,} windows of {window:,} tokens" if window > 1 else f"{count:,} tokens"
    return FetchedData(text.role.replace(f" {text.source}", ""), text.source, summary)


def fetch_questions(names: Sequence[str], settings: ReadSettings, role_prefix: str = "") -> Iterator[FetchedData]:
    for name in names:
        data = load_sources([name], settings)
        counts = {"questions": len(all_questions(data)), "prompts": len(data.prompts or data.tool_prompts)}
        for noun, count in counts.items():
            if count:
                yield FetchedData(role_prefix + noun, name, f"{count:,} {noun}")


def _perplexity_text(inputs: TaskInputs) -> TextRequest | None:
    if not inputs.perplexity:
        return None
    return TextRequest("perplexity text", inputs.perplexity, inputs.perplexity_windows, inputs.encoding, held_out=True)


class LanguageTask(AnsweringTask):
    rules = TASK_RULES["language"]

    @staticmethod
    def open(source: Source, *, weights: bool = True) -> LanguageModel:
        if not weights:
            return finish_loading(language.load_skeleton(source), source)
        return language.load_language_model(source, language.declared_dtype(language.load_config(source)))

    @classmethod
    def describe(cls, model: LanguageModel, settings: RecipeSettings) -> Json:
        pattern = n_and_m(settings.pattern)
        coverage = find_matrices(model.module, settings.include, settings.skip, pattern[1] if pattern else None)
        window = language.window_for(model.module.config, settings.window)
        windows = (settings.calibration_samples, window, windows_per_batch("gpu", window))
        try:
            widths = [group.width for group in model.groups]
        except (InputError, RuntimeError, NotImplementedError, TypeError, ValueError, AttributeError):
            widths = []  # Expert routing, and some masks, cannot run without values.
        shapes = Counter((any_index(matrix.name), *matrix.weight.shape) for matrix in coverage.matrices)
        return {
            "structure": "weights",
            "blocks": len(coverage.blocks),
            "prunable_parameters": sum(matrix.weight.numel() for matrix in coverage.matrices),
            "pruned": matrix_lines(shapes),
            "left_dense": ["embeddings, head, norms and biases", *coverage.left_dense()],
            "mlp_widths": widths,
            "window": window,
            "memory": DecoderSizes.of(model.module, coverage, model.dtype.itemsize, *windows).on_device(),
        }

    @classmethod
    def fetch_data(cls, inputs: TaskInputs, source: Source | None, pinned: str | None) -> Iterator[FetchedData]:
        assert source is not None
        window = calibration_window(language.load_config(source), inputs)
        answers = OWN_ANSWERS in inputs.calibration_sources
        if answers or inputs.search_sizes:  # A search tests on the questions, whatever it calibrates on.
            role_prefix = "calibration " if answers else ""
            yield from fetch_questions(inputs.calibration_questions, read_settings(inputs), role_prefix)
        for name, samples, reads_all in dict.fromkeys(inputs.calibration_requests):
            if name and name != OWN_ANSWERS:
                text = counted_text(inputs, name) if reads_all else calibration_text(inputs, name, samples)
                yield fetch_text(text, source, 1 if reads_all else window)
        if perplexity_text := _perplexity_text(inputs):
            yield fetch_text(perplexity_text, source, window)

    @classmethod
    def fetch_code(cls, source: Source) -> None:
        language.load_skeleton(source)
        language.load_tokenizer(source)

    @classmethod
    def example_kind(cls, spec: ShrinkSpec) -> str:
        return "questions" if load_sources([spec.data or BUILT_IN], read_settings(spec)).questions else "prompts"

    @property
    def sample_window(self) -> int:
        """The length of a row of built-in text, which is short enough never to set the run's peak memory."""
        return min(SAMPLE_TOKENS, language.position_limit(self.config))

    def require_token_head(self, what: str) -> None:
        """Do what `Model.require_token_head` does, before any weight is loaded."""
        if not self.source:
            self.workspace.cache.given.require_token_head(what)
        elif kind_of(self.source).has_other_head:
            language.load_skeleton(self.source).require_token_head(what)

    def check(self, model: Model) -> None:
        self.workspace.record(dtype=dtype_name(self.dtype))
        name = type(model.module).__name__
        try:
            with torch.no_grad():
                is_text = model.logits(model.example).shape[:-1] == model.example.shape
        except Exception as error:  # The model's own complaint may be of any type.
            if is_out_of_memory(error):
                raise
            cause = str(error).partition("\n")[0]
            raise InputError(f"{name} needs more than text to run, so text cannot calibrate it: {cause}") from error
        if not is_text:
            raise InputError(f"{name} predicts several streams of tokens, so text cannot calibrate it.")
        if self._perplexity_windows is not None:
            model.require_token_head("--perplexity")

    def _windows(self, text: TextRequest, window: int | None = None) -> Tensor:
        self.progress.stage(f"Reading the {text.role}")
        tested = None if text.held_out else self.tested
        rows = text.windows(self.tokenizer, window or self.window, self.progress, tested)
        self.workspace.pin(text.role, text.source, digest(rows.tolist()))
        if text.count and len(rows) < text.count and not window:
            self.note(f"The {text.role} has only {len(rows)} windows of {self.window} tokens, not {text.count}.")
        return torch.from_numpy(rows)

    def calibration(self, name: str | None, samples: int | None = None) -> Calibration:
        if (name, samples) not in self._calibrations:
            data = self._read_calibration(name, samples)
            given = self.inputs.batch_size
            size = given or windows_per_batch(self.hardware, data.inputs.shape[1])
            self._calibrations[name, samples] = replace(data, batch_size=size, gradient_batch_size=given or 1)
        return self._calibrations[name, samples]

    def _read_calibration(self, name: str | None, samples: int | None) -> Calibration:
        if name == OWN_ANSWERS:
            return self.own_answers(samples)
        if name is None:
            sample = TextRequest("sample", BUILT_IN, 1).windows(self.tokenizer, self.sample_window)
            return Calibration(torch.from_numpy(sample))
        windows = self._windows(calibration_text(self.inputs, name, samples))
        if name in (BUILT_IN, *TEXT_SETS):
            return Calibration(windows)
        # By these marks, a later test of the export recognises the user's own text.
        marks = phrase_marks(self.tokenizer.decode(windows.flatten(), skip_special_tokens=True))
        return Calibration(windows, passages=tuple(sorted(marks)))

    def all_text(self, name: str | None) -> Calibration:
        if name is None or name == OWN_ANSWERS:
            return self.calibration(name)
        return Calibration(self._windows(counted_text(self.inputs, name), 1).T)

    @cached_property
    def _perplexity_windows(self) -> Tensor | None:
        text = _perplexity_text(self.inputs)
        return self._windows(text) if text else None

    def evaluation_sets(self, max_drop: float | None) -> tuple[EvaluationSet, EvaluationSet]:
        self.require_token_head("shrink")
        return language_evaluation_sets(self, max_drop)

    @cached_property
    def _general_reference(self) -> ReferenceOutputs:
        texts = [text for passages in general_texts().values() for text in passages]
        encoded = self.tokenizer(texts, verbose=False)["input_ids"]
        rows = [row for tokens in encoded for row in torch.tensor(tokens).split(self.sample_window) if len(row) > 1]
        rows.sort(key=len)
        # Every token but the first is predicted, and so counts.
        examples = Calibration.of_conversations([(row, torch.arange(len(row)) > 0) for row in rows], ())
        reference = ReferenceOutputs(self.original, examples, self.device, self.progress, "Reading general text")
        _ = reference.predictions  # They are read at once, since the steps may edit the original in place.
        return reference

    def general_text_drift(self) -> Callable[[Model], GeneralText | None]:
        if self.original().output != "tokens":
            return super().general_text_drift()
        reference = self._general_reference

        def drift(model: Model) -> GeneralText:
            replies = reference.teacher_force(model)
            if replies.kl > math.log(COLLAPSE):  # The perplexity has then grown about that many times.
                self.progress.warn(f"The model has collapsed on general text: its KL divergence is {replies.kl:.1f}.")
            return GeneralText(kl=replies.kl, same_top=replies.same_top)

        return drift

    def measure_original(self, recipe: Recipe) -> Measurement:
        return self._measure("original", self.original(), recipe)

    def compare(self, original: Measurement, pruned: Model, recipe: Recipe) -> Assessment:
        measured = self._measure("pruned", pruned, recipe)
        summary = ""
        warnings = []
        if original.perplexity and measured.perplexity:
            summary = f"Its perplexity is {measured.perplexity:.2f}, and the original's is {original.perplexity:.2f}."
            if measured.perplexity > COLLAPSE * original.perplexity:
                warnings.append("The pruned model has collapsed. Try a lower sparsity or another method.")
        elif original.bits_per_byte and measured.bits_per_byte:
            summary = (
                f"It takes {measured.bits_per_byte:.3f} bits a byte, and the original {original.bits_per_byte:.3f}."
            )
        measured = measured.model_copy(update={"sparse_kernel_latency_ms": self._sparse_kernel_latency(pruned, recipe)})
        return Assessment(original, measured, summary=summary, warnings=warnings)

    def _latency_tokens(self, model: Model) -> Tensor:
        count = min(timing.LATENCY_TOKENS[self.hardware], language.position_limit(self.config))
        vocabulary = model.spelling.kept if model.spelling else self.tokenizer
        return torch.arange(count)[None] % len(vocabulary)

    def flops(self, model: Model) -> int:
        tokens = self._latency_tokens(model)[:, :64]
        return flops(model.module, lambda: model.logits(tokens)) // tokens.numel()

    def _measure(self, name: str, model: Model, recipe: Recipe) -> Measurement:
        text = self._perplexity_windows
        figures: dict[str, Any] = {"latency_of": f"{self._latency_tokens(model).numel()} tokens"}
        if text is not None:
            assert isinstance(model, LanguageModel)
            calibrations = [self.calibration_for(step) for step in recipe.steps if step.calibration]
            text = unseen_windows(text, calibrations, self.progress)
            stage = f"Perplexity, {name}"
            if "vocabulary" in recipe.structures:  # Perplexities over different tokens cannot be compared.
                figures["bits_per_byte"] = bits_per_byte(model, text, self.tokenizer, self.device, self.progress, stage)
            else:
                figures["perplexity"] = perplexity(model, text, self.device, self.progress, stage)
        if set(recipe.structures) - {"weights"}:
            figures |= {"flops": self.flops(model)} | unit_counts(model, recipe)
        # torch multiplies quantised weights as floats, so only their runtime can time them.
        figures |= latency_figures(None if recipe.quantising else self._latency(name, model))
        return Measurement(parameters=parameter_count(model.module), bytes=self.bytes_of(model), **figures)

    def _time(self, model: Model) -> timing.Timing:
        tokens = self._latency_tokens(model)
        return timing.time_in_turns([(model.module, lambda: model.logits(tokens))], self.device)[0]

    def _latency(self, name: str, model: Model) -> timing.Timing | None:
        if fits_on(model.module, self.device):
            self.progress.stage(f"Latency, {name}")
            with suppress(torch.OutOfMemoryError), moved_to(model.module, self.device):
                return self._time(model)
        self.note(f"The {name} model {why_not_whole(model, self.device)}, so it was not timed.")
        return None

    def _sparse_kernel_latency(self, model: Model, recipe: Recipe) -> float | None:
        steps = [step for step in recipe.steps if isinstance(step, UnstructuredSpec) and step.pattern == "2:4"]
        if not steps or not has_sparse_kernels(self.device, self.dtype) or not fits_on(model.module, self.device):
            return None
        coverages = [find_matrices(model.module, step.include, step.skip, 4) for step in steps]
        owners = dict.fromkeys(matrix.owner for coverage in coverages for matrix in coverage.matrices)
        layers = [owner for owner in owners if isinstance(owner, nn.Linear)]
        try:
            with moved_to(model.module, self.device), semi_structured(layers):
                return self._time(model).milliseconds
        except (RuntimeError, NotImplementedError) as error:
            cause = str(error).partition("\n")[0]
            self.note(f"torch's 2:4 kernels cannot run this model, so they were not timed: {cause}")
            return None
