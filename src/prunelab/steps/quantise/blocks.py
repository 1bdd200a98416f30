"""Quantising a model's blocks in order, each layer towards what the model gave before any was rounded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from prunelab.calibration.block_loop import BlockEditor, edit_blocks, notes_of
from prunelab.calibration.memory import QUANTISE_RECORDINGS
from prunelab.calibration.moments import MomentKind, Moments, gather_moments, hessians_towards_original
from prunelab.calibration.replay import Stream, SublayerCache, closing_layers
from prunelab.calibration.sensitivity import head_hessians, upweight_attention_sink
from prunelab.formats import QuantScheme
from prunelab.hardware.devices import HOST
from prunelab.hardware.host_memory import trim_heap
from prunelab.models.base import Model
from prunelab.models.kinds.language import LanguageModel
from prunelab.quantisation.gptq import GPTQSolver, plainly_rounded
from prunelab.quantisation.weights import QuantisedWeight
from prunelab.ranks import ALONE, Ranks
from prunelab.solvers.least_squares import fit_change
from prunelab.steps.base import StepInputs
from prunelab.steps.quantise.smoothing import find_smoothing_pairs
from prunelab.steps.quantise.storing import keep_quantised
from prunelab.structure.cuts import install
from prunelab.structure.layers import any_index
from prunelab.structure.matrices import Matrix

INPUT_SCALES = "input scales"
MIN_WEIGHTS_TO_TRIM = 1 << 23  # For smaller layers, touching the pages again would cost a tenth of the time.


def quantise_blocks(
    model: Model, schemes: Sequence[Mapping[Matrix, QuantScheme]], inputs: StepInputs, *, refits: bool
) -> list[str]:
    """Quantise each block's matrices to their `schemes`, in place and into `model.quantised`. Return notes."""
    calibration = inputs.calibration()
    size = calibration.batch_size
    batches, weights = calibration.weighted_batches(size) if refits else (calibration.input_batches(size), None)
    data = inputs.pass_over(model, batches)
    trial = data.stream([model.examples])
    reports = edit_blocks(
        data,
        lambda block: BlockQuantiser(block, model, schemes[block.index], inputs, trial, weights),
        inputs.checkpoints,
        checkpoint_name="block-{}",
        stage="Quantising",
        reads="both" if refits else "original",
        recordings=QUANTISE_RECORDINGS if refits else 0,
    )
    return notes_of(reports)


def _shared_head_size(model: Model) -> int | None:
    """Return the size of a head, if the model may use grouped-query attention."""
    config = model.module.config.get_text_config() if model.library == "transformers" else None
    if config is None or not getattr(config, "num_key_value_heads", None):
        return None
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


@dataclass
class BlockQuantiser(BlockEditor):
    """Until `finish`, the layers hold their rounded weights divided by their inputs' smoothing scales."""

    model: Model
    schemes: Mapping[Matrix, QuantScheme]
    inputs: StepInputs
    trial: Stream  # of a small batch, for finding the block's structure
    token_weights: Sequence[Tensor] | None  # for the refit, if there is one
    quantised: dict[Matrix, QuantisedWeight] = field(default_factory=dict)
    scales: dict[Matrix, Tensor] = field(default_factory=dict)  # These smooth each layer's inputs.
    heads: dict[Matrix, Tensor] = field(default_factory=dict)  # Each head has a Hessian of its rows.

    def __post_init__(self) -> None:
        unrouted = [matrix for matrix in self.schemes if not matrix.is_routed]
        # Each entry lists the layers that read one input.
        self.readers = [moments.layers for moments in gather_moments(self.trial, unrouted, MomentKind.NORMS)[0]]
        self.pairs = find_smoothing_pairs(self.trial, self.readers, _shared_head_size(self.model))
        self.closing = closing_layers(self.trial)
        self.trial.advance()

    def edit(self) -> None:
        if self.token_weights is None:
            assert self.block.original is not None
            moments, _ = gather_moments(self.block.original, list(self.schemes), MomentKind.HESSIAN, advance=True)
        else:
            self._refit(self.token_weights)
            # Which tokens an expert gets differs between the streams, so it has no original output to aim at.
            moments = gather_moments(self.block.stream, self._left, MomentKind.HESSIAN)[0] if self._left else []
        experts = [part for part in moments if part.layers[0].is_routed]
        for part in moments:
            if not part.layers[0].is_routed:
                self._quantise(part, self.inputs.ranks)
        self._quantise_experts(experts)
        for matrix in self._left:
            self._store(matrix, plainly_rounded(matrix.weight, self.schemes[matrix]))
            self.notes.append(
                f"No calibration token reached some of {any_index(matrix.name)}, so those were rounded without data."
            )

    def _quantise_experts(self, experts: list[Moments]) -> None:
        """Deal whole experts among the ranks, which so share the factoring too."""

        def alone(moments: Moments) -> dict[str, Tensor]:
            self._quantise(moments, ALONE)
            return self._tensors_of(moments.layers) if ranks.count > 1 else {}

        ranks = self.inputs.ranks
        results = ranks.divided(experts, alone, lambda moments: moments.cost)
        for moments, tensors in zip(experts, results, strict=True):
            self._restore([layer for layer in moments.layers if layer not in self.quantised], tensors)
            moments.sums.clear()

    @property
    def _left(self) -> list[Matrix]:
        return [matrix for matrix in self.schemes if matrix not in self.quantised]

    @property
    def _opens_with_attention(self) -> bool:
        """Whether this is a decoder block that starts with the q, k and v projections, and then the output one."""
        is_decoder = isinstance(self.model, LanguageModel)
        if not is_decoder or len(self.readers) < 2 or self.readers[1][0].owner not in self.closing:
            return False
        sublayer, _ = self.closing[self.readers[1][0].owner]
        size = getattr(sublayer, "head_dim", 0)
        return bool(size) and all(
            matrix.owner in sublayer.modules() and len(matrix.weight) % size == 0 for matrix in self.readers[0]
        )

    def _refit(self, token_weights: Sequence[Tensor]) -> None:
        """Fit each layer to the original's output and quantise it, one after the other."""
        block = self.block
        by_layer = {matrix.owner: token_weights for matrix in self.schemes}
        if self._opens_with_attention:
            producers = [matrix.owner for matrix in self.readers[0]]
            closing = self.readers[1][0].owner
            by_layer |= dict.fromkeys(producers, tuple(map(upweight_attention_sink, token_weights)))
            heads = head_hessians(block.stream, self.closing[closing][0], producers, closing)
            counts = [len(matrix.weight) // heads.shape[1] for matrix in self.readers[0]]
            self.heads = dict(zip(self.readers[0], heads.split(counts), strict=True))
        hessians = hessians_towards_original(block, self.readers, by_layer)
        for index, (first, *_) in enumerate(self.readers):
            shortcut = None
            # The original's stream passes through the same modules just before the first layer's turn.
            if index and first.owner in self.closing:
                shortcut = SublayerCache(block.stream, first.owner, *self.closing[first.owner])
                block.until_advanced.enter_context(shortcut.taken())
            self._quantise(next(hessians), self.inputs.ranks)
            if shortcut:
                shortcut.is_final = True
        if not self.readers:
            block.advance_original()

    def _quantise(self, moments: Moments, ranks: Ranks) -> None:
        """Refit, smooth and round the layers that read one input. `moments` is left empty, to free its memory."""
        if self.model.is_streamed and sum(layer.weight.numel() for layer in moments.layers) >= MIN_WEIGHTS_TO_TRIM:
            trim_heap()  # The pass before has left the heap full of gaps, and the solver sets the peak.
        layers, hessian = moments.layers, moments.gram()
        weight = torch.cat([layer.weight for layer in layers]).float()
        kept = weight != 0 if self.inputs.keeps_zeros else None
        if "cross" in moments.sums:
            weight += fit_change(hessian, moments.cross(), moments.validation_rows(), ranks)
        moments.sums.clear()
        solver, scales = GPTQSolver(hessian, layers[0].name, ranks), None
        if pair := self.pairs.get(layers[0]):
            scales = pair.feasible(solver.smoothing_logs(weight, self.schemes[layers[0]]), self.inputs.precision)
            scales = ranks.tensors_from(0, {INPUT_SCALES: scales})[INPUT_SCALES].to(weight.device)
        solver.factor_for([self.schemes[layer] for layer in layers])
        del hessian
        heights = [len(layer.weight) for layer in layers]
        rows_of = dict(zip(layers, torch.arange(len(weight), device=weight.device).split(heights), strict=True))
        for scheme in dict.fromkeys(self.schemes[layer] for layer in layers):
            alike = [layer for layer in layers if self.schemes[layer] == scheme]
            rows = torch.cat([rows_of[layer] for layer in alike])
            heads = torch.cat([self.heads[layer] for layer in alike]) if layers[0] in self.heads else None
            stacked = solver.rounded(
                weight if alike == layers else weight[rows], scheme, scales, None if kept is None else kept[rows], heads
            )
            start = 0
            for layer in alike:
                end = start + len(layer.weight)
                self._store(layer, stacked.rows(slice(start, end)), scales)
                start = end

    def _store(self, matrix: Matrix, quantised: QuantisedWeight, scales: Tensor | None = None) -> None:
        if scales is not None:
            self.scales[matrix] = scales
        matrix.weight.copy_(quantised.values() if scales is None else quantised.values().div_(scales))
        # All of a block's experts may be too many for the device, and none of them is changed again.
        self.quantised[matrix] = quantised.to(HOST) if matrix.is_routed else quantised

    def tensors(self) -> dict[str, Tensor]:
        return self._tensors_of(list(self.quantised))

    def _tensors_of(self, matrices: Sequence[Matrix]) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for matrix in matrices:
            scales = {INPUT_SCALES: self.scales[matrix]} if matrix in self.scales else {}
            tensors |= {
                f"{matrix.name}/{name}": part for name, part in (self.quantised[matrix].packed() | scales).items()
            }
        return tensors

    def restore(self, tensors: dict[str, Tensor]) -> None:
        self._restore(list(self.schemes), tensors)

    def _restore(self, matrices: Sequence[Matrix], tensors: Mapping[str, Tensor]) -> None:
        for matrix in matrices:
            (quantised, scales), device = self._saved(matrix, tensors), matrix.weight.device
            self._store(matrix, quantised.to(device), None if scales is None else scales.to(device))

    def _saved(self, matrix: Matrix, tensors: Mapping[str, Tensor]) -> tuple[QuantisedWeight, Tensor | None]:
        prefix = f"{matrix.name}/"
        parts = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
        scales = parts.pop(INPUT_SCALES, None)
        return QuantisedWeight.unpacked(self.schemes[matrix], parts), scales

    def finish(self, saved: Mapping[str, Tensor]) -> None:
        """Fold the smoothing scales into their producers."""
        by_owner = {matrix.owner: matrix for matrix in self.schemes}
        for first, pair in self.pairs.items():
            install(pair.changes(self.scales[first]))
            if producer := by_owner.get(pair.producer):
                self.quantised[producer] = self.quantised[producer].times(1 / pair.by_row(self.scales[first]))
        for matrix in self.schemes:
            if not matrix.is_routed and not self.model.is_streamed:
                matrix.weight.copy_(self.quantised[matrix].values())
        levels = {matrix: self._saved(matrix, saved)[0].levels for matrix in self.schemes} if saved else {}
        keep_quantised(self.model, {matrix: self.quantised[matrix] for matrix in self.schemes}, levels)
