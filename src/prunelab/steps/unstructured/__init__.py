"""Step `zeros`: set weights to zero by magnitude, Wanda or SparseGPT, one block at a time."""

from dataclasses import replace

from prunelab.calibration.batches import Calibration
from prunelab.calibration.block_loop import notes_of
from prunelab.calibration.streams import require_replay
from prunelab.calibration.variations import copies_for, varied
from prunelab.errors import InputError
from prunelab.models.base import Model, ReadsText
from prunelab.results.prune import BlockError, StepResult
from prunelab.specs.steps import UnstructuredSpec
from prunelab.specs.values import kept_of_each
from prunelab.steps.base import Scope, Step
from prunelab.steps.unstructured import allocation
from prunelab.steps.unstructured.blocks import prune_blocks
from prunelab.structure.matrices import Coverage, find_matrices

MEMORY_LIKE = {"magnitude": "Wanda", "wanda": "Wanda", "sparsegpt": "SparseGPT", "refit": "auto"}


def coverage_of(model: Model, spec: UnstructuredSpec) -> Coverage:
    pattern = kept_of_each(spec.pattern)
    return find_matrices(model.module, spec.include, spec.skip, pattern[1] if pattern else None)


class UnstructuredStep(Step[UnstructuredSpec]):
    def check(self, model: Model, earlier: set[str]) -> Scope:
        spec, coverage = self.spec, coverage_of(model, self.spec)
        if spec.block_sparsity and len(spec.block_sparsity) != len(coverage.blocks):
            raise InputError(
                f"--block-sparsity has {len(spec.block_sparsity)} values for {len(coverage.blocks)} blocks."
            )
        if spec.solver == "refit" and any(matrix.is_routed for matrix in coverage.matrices):
            raise InputError("The refit does not work on a mixture of experts. Add --no-refit.")
        if spec.allocation == "search":
            model.require_token_head("--allocation search")
        require_replay(model, list(model.blocks.values()), "Try --structure channels with a method such as taylor.")
        tensors = {matrix.tensor_name for matrix in coverage.matrices}
        return Scope(tensors, [f"Left dense: {line}." for line in coverage.left_dense()])

    def memory(self, model: Model, tensors: set[str]) -> dict[str, int]:
        weights = sum(each.weight.numel() for each in coverage_of(model, self.spec).matrices)
        disk = weights * self.inputs.precision.itemsize
        return self.language_memory(model, MEMORY_LIKE[self.spec.solver], disk, self._copies())

    def _copies(self) -> int:
        """Of each calibration row, with words swapped."""
        return copies_for(self.inputs.calibration()) if self.spec.solver == "refit" else 0

    def apply(self, model: Model, tensors: set[str]) -> StepResult:
        spec, inputs = self.spec, self.inputs
        coverage, calibration = coverage_of(model, spec), inputs.calibration()
        sparsities = inputs.checkpoints.remembered(
            "allocation", list[float], lambda: self._allocate(model, coverage, calibration)
        )
        notes = []
        if isinstance(model, ReadsText) and (copies := self._copies()):
            more, rows = varied(calibration, copies, model.tokenizer, inputs.seed), len(calibration.inputs)
            inputs = replace(inputs, calibration=lambda: more)
            notes.append(f"{rows} passages are few, so the refit also read {copies * rows} copies with words swapped.")
        reports = prune_blocks(model, coverage, spec, sparsities, inputs)
        zeros, size = coverage.zero_counts()
        return self.result(
            f"{zeros / size:.1%} of the blocks' linear weights are zero, by {spec.method}.",
            sparsity=zeros / size,
            pattern=spec.pattern,
            zeros=zeros,
            block_weights=size,
            blocks=[BlockError(sparsity=each, error=r.error) for each, r in zip(sparsities, reports, strict=True)],
            left_dense=coverage.left_dense(),
            notes=notes + notes_of(reports),
        )

    def _allocate(self, model: Model, coverage: Coverage, calibration: Calibration) -> list[float]:
        spec, inputs, sparsity = self.spec, self.inputs, self.spec.target or 0.0
        if spec.allocation == "uniform":
            return spec.block_sparsity or [sparsity] * len(coverage.blocks)
        inputs.progress.stage("Spreading the sparsity")
        norms = allocation.dense_input_norms(model, coverage, calibration.plain(calibration.batch_size), inputs)
        if spec.allocation == "owl":
            return allocation.owl(coverage, norms, sparsity)
        return allocation.searched(model, coverage, norms, sparsity, *calibration.proxy(), inputs)
