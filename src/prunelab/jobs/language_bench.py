"""A language model set up for pruning: what `prune` and `probe` both work on."""

import json
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from prunelab.data.questions import Question
from prunelab.data.text import token_windows
from prunelab.errors import InputError
from prunelab.files import Json, digest, read_json, staged, write_json
from prunelab.jobs.context import Context
from prunelab.jobs.distilling import check_room, lessons_of, teach
from prunelab.jobs.own_answers import OwnAnswers, answer_calibration, calibration_questions
from prunelab.models import language
from prunelab.models.devices import HOST, dtype_name, halving, pick_dtype, release_memory
from prunelab.models.language import LanguageModel
from prunelab.models.memory import fingerprint_of
from prunelab.models.source import Source
from prunelab.specs.catalogue import BUILT_IN, OWN_ANSWERS
from prunelab.specs.jobs import ProbeSpec, PruneSpec, WeightSettings
from prunelab.specs.values import kept_of_each
from prunelab.weights import allocation
from prunelab.weights.driver import Recipe, prune_blocks
from prunelab.weights.masks import rounded
from prunelab.weights.matrices import Coverage, find_matrices
from prunelab.weights.memory import distillation_bytes, memory_estimate

BATCH_TOKENS = {"cpu": 1024, "gpu": 16384}
LARGE_BYTES = 1 << 30
MEMORY_REMEDY = "Use a smaller --window, or --dtype bfloat16."


def coverage_of(module: Any, settings: WeightSettings) -> Coverage:
    pattern = kept_of_each(settings.pattern)
    return find_matrices(module, settings.include, settings.skip, pattern[1] if pattern else None)


class LanguageBench:
    def __init__(self, context: Context, spec: PruneSpec | ProbeSpec, name: str, role: str = "model") -> None:
        self.context, self.spec = context, spec
        self.given: LanguageModel | None = context.shelf.given if role == "model" else None
        self.source: Source | None = None if self.given else context.locate(name, role)
        self.config = language.load_config(self.source) if self.source else context.shelf.given.module.config
        self.stored = language.stored_dtype(self.config) if self.source else context.shelf.given.module.dtype
        self.dtype = pick_dtype(spec.dtype, context.device, self.stored)
        self.fingerprint = self.source.fingerprint if self.source else fingerprint_of(context.shelf.given.module)
        self.identity = [self.fingerprint, dtype_name(self.dtype)]
        self.record = self.source.record if self.source else {}
        self.probed_passages: set[str] = set()
        if role == "model":
            context.record(dtype=dtype_name(self.dtype))

    @cached_property
    def tokenizer(self) -> Any:
        return language.load_tokenizer(self.source) if self.source else self.context.shelf.given.tokenizer

    @property
    def export_dtype(self) -> torch.dtype:
        return self.stored if self.spec.dtype == "auto" else self.dtype

    def _load(self) -> LanguageModel:
        self.context.progress("Loading the model")
        if self.source:
            return language.load_language_model(self.source, self.dtype, self.context.device)
        return self.context.shelf.given.copy(self.dtype)

    def shared(self) -> LanguageModel:
        """The dense model, which stays on the worker's shelf and must not be changed."""
        return self.context.shelf.get("model", (*self.identity, self.context.device), self._load)

    def own(self) -> LanguageModel:
        """The dense model on the host, to change."""
        model = self.context.shelf.take("model", (*self.identity, self.context.device), self._load)
        if getattr(model.module, "hf_device_map", None):  # spread over devices, which cannot be undone
            del model
            release_memory()
            model = self._load()
        model.module.to(HOST)
        return model

    def announce_coverage(self) -> Coverage:
        """Name what will stay dense, before any weight is loaded."""
        if getattr(self.config, "quantization_config", None):
            raise InputError(f"{self.spec.model} is quantised. Prune its full-precision original.")
        module = language.load_skeleton(self.source).module if self.source else self.context.shelf.given.module
        coverage = coverage_of(module, self.spec)
        if self.spec.block_sparsity and len(self.spec.block_sparsity) != len(coverage.blocks):
            raise InputError(
                f"--block-sparsity has {len(self.spec.block_sparsity)} values for {len(coverage.blocks)} blocks."
            )
        window = language.window_for(self.config, self.spec.window)
        memory = memory_estimate(module, coverage, self.spec.calibration_samples, window, self.dtype.itemsize)
        self.context.record(memory_estimate=memory)
        if max(memory.values()) > LARGE_BYTES:
            sizes = "; ".join(f"{name} {size / 2**30:.1f}" for name, size in memory.items())
            self.context.note(f"Memory needed, in GiB: {sizes}.")
        for line in coverage.left_dense():
            self.context.note(f"Left dense: {line}.")
        return coverage

    def windows(self, role: str, text: str, count: int | None, seed: int | None) -> Tensor:
        self.context.progress(f"Reading the {role}")
        window, held_out = language.window_for(self.config, self.spec.window), role != "calibration text"
        rows = token_windows(
            text, self.tokenizer, window, count, seed=seed, held_out=held_out, encoding=self.spec.encoding
        )
        self.context.pin(role, text, digest(rows.tolist()))
        if count and len(rows) < count:
            self.context.note(f"The {role} has only {len(rows)} windows of {window} tokens, not {count}.")
        return torch.from_numpy(rows)

    @cached_property
    def calibration(self) -> Tensor:
        spec = self.spec
        seed = spec.seed if spec.calibration_order == "random" else None
        return self.windows("calibration text", spec.calibration, spec.calibration_samples, seed)

    @cached_property
    def questions(self) -> list[list[Question]]:
        return calibration_questions(self.context, self.spec, self.probed_passages)

    @cached_property
    def _answers(self) -> OwnAnswers:
        return answer_calibration(self.context, self, self.questions)

    def answers_for(self, method: str) -> OwnAnswers | None:
        return self._answers if method == "auto" or self.spec.calibration == OWN_ANSWERS else None

    def pruning_identity(self, method: str, sparsity: float) -> list[Any]:
        """All that decides the pruned weights. Reads the calibration data, so that bad input is met early."""
        spec = self.spec
        settings = spec.model_dump(
            include={"pattern", "allocation", "block_sparsity", "include", "skip", "damping", "polish_steps"}
        )
        if answers := self.answers_for(method):
            data: Any = [answers.tokens.tolist(), spec.refit, spec.distil_epochs, spec.seed]
        else:
            data = self.calibration.tolist() if method != "magnitude" or spec.allocation != "uniform" else None
        return [self.identity, dtype_name(self.export_dtype), method, sparsity, settings, digest(data)]

    def batch_windows(self, window: int) -> int:
        given = self.spec.batch_size if isinstance(self.spec, PruneSpec) else None
        return given or max(1, BATCH_TOKENS["cpu" if self.context.device.type == "cpu" else "gpu"] // window)

    def pruned(self, method: str, sparsity: float, checkpoints: Path) -> tuple[LanguageModel, Json]:
        """The pruned model and its report. Each finished block is saved, so a stop or a smaller batch loses none."""
        if answers := self.answers_for(method):
            windows = answers.tokens
        elif method == "magnitude" and self.spec.allocation == "uniform":
            # It needs no data; one short window of ours gives each block's error.
            window = min(256, language.position_limit(self.config))
            windows = torch.from_numpy(token_windows(BUILT_IN, self.tokenizer, window, 1))
        else:
            windows = self.calibration
        attempt = partial(self._prune, method, sparsity, windows, answers, checkpoints)
        return halving(attempt, self.batch_windows(windows.shape[1]), self.context.note, MEMORY_REMEDY)

    def _prune(
        self, method: str, sparsity: float, windows: Tensor, answers: OwnAnswers | None, checkpoints: Path, batch: int
    ) -> tuple[LanguageModel, Json]:
        context, spec, model = self.context, self.spec, self.own()
        coverage = coverage_of(model.module, spec)
        lessons = []
        if answers and method == "auto" and spec.distil_epochs:
            check_room(distillation_bytes(model.module, coverage, self.dtype.itemsize), context.device)
            lessons = lessons_of(context, model, answers)
        solver = method if method != "auto" else "refit" if spec.refit else "sparsegpt"
        # Only the refit can give padding no weight, so the others take one conversation at a time.
        batches, token_weights = (
            answers.batches(batch if solver == "refit" else 1) if answers else (windows.split(batch), None)
        )
        sparsities = _remembered(
            checkpoints / "allocation.json", partial(self._allocate, model, coverage, batches, sparsity, answers)
        )
        recipe = Recipe(
            solver, sparsities, kept_of_each(spec.pattern), spec.damping, self.export_dtype, spec.polish_steps
        )
        blocks, stage = BlockFiles(checkpoints, coverage, self.export_dtype), f"Pruning: {method} {sparsity:g}"
        context.progress(stage, 0, len(sparsities))
        options: Json = {"token_weights": token_weights, "restore": blocks.restore, "before_batch": context.check_stop}
        for report in prune_blocks(model, coverage, batches, recipe, context.device, **options):
            blocks.save(report.index, {"error": report.error, "notes": report.notes})
            context.emit("block", block=report.index, error=report.error)
            context.progress(stage, report.index + 1, len(sparsities))
        if lessons:
            teach(context, model, coverage, lessons, spec.distil_epochs, checkpoints)
            for matrix in coverage.matrices:  # what is measured must be what is exported
                matrix.weight.copy_(rounded(matrix.weight, self.export_dtype))
        reports = [blocks.report(index) for index in range(len(sparsities))]
        zeros, size = coverage.zero_counts()
        return model, {
            "sparsity": zeros / size,
            "zeros": zeros,
            "block_weights": size,
            "blocks": [{"sparsity": each, "error": r["error"]} for each, r in zip(sparsities, reports, strict=True)],
            "left_dense": coverage.left_dense(),
            "notes": list(dict.fromkeys(note for report in reports for note in report["notes"])),
        }

    def _allocate(
        self,
        model: LanguageModel,
        coverage: Coverage,
        batches: Sequence[Tensor],
        sparsity: float,
        answers: OwnAnswers | None,
    ) -> list[float]:
        context, spec = self.context, self.spec
        if spec.allocation == "uniform":
            return spec.block_sparsity or [sparsity] * len(coverage.blocks)
        context.progress("Spreading the sparsity")
        norms = allocation.dense_input_norms(model, coverage, batches, context.device, context.check_stop)
        if spec.allocation == "owl" or answers is None:
            return allocation.owl(coverage, norms, sparsity)

        def on_step(step: int, steps: int, best: float) -> None:
            context.emit("search", label="sparsity over blocks", step=step - 1, best=best, plateau=None)
            context.progress("Spreading the sparsity", step, steps)

        return allocation.searched(
            model, coverage, norms, sparsity, *answers.proxy(), context.device, spec.seed, on_step
        )


def _remembered(path: Path, make: Callable[[], list[float]]) -> list[float]:
    if not path.exists():
        write_json(path, make())
    return read_json(path)


class BlockFiles:
    """Checkpoints of a prune: a file for each finished block."""

    def __init__(self, folder: Path, coverage: Coverage, dtype: torch.dtype) -> None:
        self.folder, self.coverage, self.dtype = folder, coverage, dtype

    def _path(self, index: int) -> Path:
        return self.folder / f"block-{index}.safetensors"

    def save(self, index: int, report: Json) -> None:
        tensors = {
            each.name: each.weight.to(HOST, self.dtype, copy=True).contiguous() for each in self.coverage.blocks[index]
        }
        with staged(self._path(index)) as draft:
            save_file(tensors, draft, metadata={"report": json.dumps(report)})

    def restore(self, index: int) -> bool:
        if not self._path(index).exists():
            return False
        tensors = load_file(self._path(index))
        for matrix in self.coverage.blocks[index]:
            matrix.weight.copy_(tensors[matrix.name])
        return True

    def report(self, index: int) -> Json:
        with safe_open(self._path(index), "pt") as file:
            return json.loads(file.metadata()["report"])
