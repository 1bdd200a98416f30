"""Quantising a model's blocks in order, each layer towards what the model gave before any was rounded."""

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from prunelab.calibration.block_loop import BlockEditor, edit_blocks, notes_of
from prunelab.calibration.expert_priors import expert_priors
from prunelab.calibration.memory import QUANTISE_RECORDINGS
from prunelab.calibration.moments import MomentKind, Moments, RowWeights, gather_moments, hessians_towards_original
from prunelab.calibration.replay import Stream, SublayerCache, closing_layers
from prunelab.calibration.sensitivity import head_hessians, upweight_attention_sink
from prunelab.formats import QuantScheme
from prunelab.hardware.devices import HOST
from prunelab.hardware.host_memory import trim_heap
from prunelab.hardware.kernels import fast_products
from prunelab.models.base import Model
from prunelab.models.kinds.language import LanguageModel
from prunelab.quantisation.gptq import GPTQSolver, plainly_rounded, smoothing_logs
from prunelab.quantisation.weights import QuantisedWeight
from prunelab.ranks import ALONE, Ranks
from prunelab.solvers.least_squares import fit_change
from prunelab.steps.base import StepInputs
from prunelab.steps.quantise.smoothing import find_smoothing_pairs
from prunelab.steps.quantise.storing import keep_quantised
from prunelab.structure.cuts import install
from prunelab.structure.layers import any_index, is_norm
from prunelab.structure.matrices import Matrix

CHECKPOINT = "block-{}"
INPUT_SCALES = "input scales"
EARLY_SCALES_SHARE = 1 / 8  # of the calibration
MIN_WEIGHTS_TO_TRIM = 1 << 23  # For smaller layers, touching the pages again would cost a tenth of the time.


@dataclass(frozen=True)
class BlockSettings:
    refits: bool
    weighs_attention: bool  # whether queries, keys and values are rounded by what attention makes of them
    all_schemes: Mapping[str, Sequence[QuantScheme]]  # by tensor: those of all the files that share the calibration
    fixed: Container[str] = ()  # the tensors that must not change, and so can take no smoothing scales


def quantise_blocks(
    model: Model, schemes: Sequence[Mapping[Matrix, QuantScheme]], inputs: StepInputs, settings: BlockSettings
) -> list[str]:
    """Quantise each block's matrices to their `schemes`, in place and into `model.quantised`. Return notes."""
    calibration, refits = inputs.calibration(), settings.refits
    size = calibration.batch_size
    batches, weights = calibration.input_batches(size), None
    if settings.weighs_attention:
        batches, weights = calibration.weighted_batches(size)
    names = map(CHECKPOINT.format, range(len(schemes)))
    if inputs.all_types and all(map(inputs.checkpoints.load_tensors, names)):
        batches = [model.examples]  # An earlier file's pass has rounded all of this one's layers too.
    data = inputs.pass_over(model, batches)
    trial = data.stream([model.examples])
    reports = edit_blocks(
        data,
        lambda block: BlockQuantiser(block, model, schemes[block.index], inputs, settings, trial, weights),
        inputs.checkpoints,
        checkpoint_name=CHECKPOINT,
        stage="Quantising",
        reads="both" if refits else "original",
        recordings=QUANTISE_RECORDINGS if refits else 0,
    )
    return notes_of(reports)


def _shared_head_size(model: Model, block: nn.Module) -> int | None:
    """Return the size of a head, if the model may use grouped-query attention."""
    config = model.module.config.get_text_config() if model.library == "transformers" else None
    if config is None or "num_key_value_heads" not in config.to_dict():
        return None
    # The config may have another size for each block.
    return next((size for module in block.modules() if (size := getattr(module, "head_dim", None))), None)


@dataclass
class BlockQuantiser(BlockEditor):
    """Until `finish`, the layers hold their rounded weights divided by their inputs' smoothing scales."""

    model: Model
    schemes: Mapping[Matrix, QuantScheme]
    inputs: StepInputs
    settings: BlockSettings
    trial: Stream  # of a small batch, for finding the block's structure
    token_weights: Sequence[Tensor] | None  # for each batch, if attention is weighed
    quantised: dict[Matrix, QuantisedWeight] = field(default_factory=dict)
    for_other_files: dict[tuple[Matrix, QuantScheme], QuantisedWeight] = field(default_factory=dict)
    scales: dict[Matrix, Tensor] = field(default_factory=dict)  # These smooth each layer's inputs.
    heads: dict[Matrix, Tensor] = field(default_factory=dict)  # Each head has a Hessian of its rows.

    def __post_init__(self) -> None:
        unrouted = [matrix for matrix in self.schemes if not matrix.is_routed]
        # Each entry lists the layers that read one input.
        self.readers = [moments.layers for moments in gather_moments(self.trial, unrouted, MomentKind.NORMS)[0]]
        # A float's error is a share of its size, whatever its scale.
        smoothed = [] if any(scheme.has_fp8_levels for scheme in self.schemes.values()) else self.readers
        pairs = find_smoothing_pairs(self.trial, smoothed, _shared_head_size(self.model, self.block.module))
        self.pairs = {first: pair for first, pair in pairs.items() if self._can_take_scales(pair.producer)}
        self.closing = closing_layers(self.trial)
        self.trial.advance()
        if self.settings.weighs_attention:  # The errors of 16-bit products are then far below those of the rounding.
            self.block.until_advanced.enter_context(fast_products(self.inputs.device))

    def _can_take_scales(self, producer: nn.Module) -> bool:
        owned = [matrix for matrix in self.schemes if matrix.owner is producer]
        if any(scheme.has_power_of_two_steps for matrix in owned for scheme in self._all_schemes(matrix)):
            return False
        return not any(name in self.settings.fixed for name in self.model.tensor_names([producer]))

    def _all_schemes(self, matrix: Matrix) -> Sequence[QuantScheme]:
        return self.settings.all_schemes[matrix.tensor_name]

    def edit(self) -> None:
        original = self.block.original
        assert original is not None
        self._choose_early_scales(original)
        gather = partial(gather_moments, kind=MomentKind.HESSIAN, for_rounding=True)
        if self.settings.refits:
            self._refit(self._weigh_tokens(self.block.stream))
            # Which tokens an expert gets differs between the streams, so it has no original output to aim at.
            moments = gather(self.block.stream, self._left)[0] if self._left else []
        else:
            moments, _ = gather(original, list(self.schemes), weights=self._weigh_tokens(original), advance=True)
        experts = [part for part in moments if part.layers[0].is_routed]
        for part in moments:
            if not part.layers[0].is_routed:
                self._quantise(part, self.inputs.ranks)
        self._quantise_experts(experts)
        for matrix in self._left:
            for quantised in [plainly_rounded(matrix.weight, scheme) for scheme in self._all_schemes(matrix)]:
                self._store(matrix, quantised)
            self.notes.append(
                f"No calibration token reached some of {any_index(matrix.name)}, so those were rounded without data."
            )

    def _choose_early_scales(self, stream: Stream) -> None:
        """Choose the smoothing scales that a producer must take before it is rounded, from its reader's input norms."""
        rigid = {matrix.owner for matrix, scheme in self.schemes.items() if not scheme.can_rescale_rows}
        readers = [
            layers for layers in self.readers if layers[0] in self.pairs and self.pairs[layers[0]].producer in rigid
        ]
        if not readers:
            return
        batches = math.ceil(len(stream.all_batches) * EARLY_SCALES_SHARE)
        firsts = [layers[0] for layers in readers]
        found, _ = gather_moments(stream, firsts, MomentKind.NORMS, batches=batches, for_rounding=True)
        for layers, moments in zip(readers, found, strict=True):
            norms, weight = moments.norms(), torch.cat([layer.weight for layer in layers]).float()
            logs = smoothing_logs(weight, 2 * (norms + 0.1 * norms.mean() + 1e-15).log())
            self.scales[layers[0]] = self.pairs[layers[0]].feasible(logs, self.inputs.precision)

    def _quantise_experts(self, experts: list[Moments]) -> None:
        """Deal whole experts among the ranks, which so share the factoring too."""

        def alone(moments: Moments) -> dict[str, Tensor]:
            self._quantise(moments, ALONE, priors[any_index(moments.layers[0].name)])
            return self._tensors_of(moments.layers) if ranks.count > 1 else {}

        ranks = self.inputs.ranks
        priors = expert_priors(experts)
        results = ranks.divided(experts, alone, lambda moments: moments.cost)
        for moments, tensors in zip(experts, results, strict=True):
            for layer in [layer for layer in moments.layers if layer not in self.quantised]:
                for scheme in self._all_schemes(layer):
                    self._restore(layer, scheme, tensors)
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

    def _weigh_tokens(self, stream: Stream) -> RowWeights:
        """Return the tokens' weights for each layer that all of them reach, and find the Hessians of the heads."""
        if (token_weights := self.token_weights) is None:
            return {}
        by_layer = {matrix.owner: token_weights for matrix in self.schemes if not matrix.is_routed}
        if self._opens_with_attention:
            producers = [matrix.owner for matrix in self.readers[0]]
            closing = self.readers[1][0].owner
            by_layer |= dict.fromkeys(producers, tuple(map(upweight_attention_sink, token_weights)))
            attention, _ = self.closing[closing]
            # A norm on the queries and keys hides from the gradients what large changes to some rows would cost.
            if any(map(is_norm, attention.modules())):
                return by_layer
            heads = head_hessians(stream, attention, producers, closing)
            counts = [len(matrix.weight) // heads.shape[1] for matrix in self.readers[0]]
            self.heads = dict(zip(self.readers[0], heads.split(counts), strict=True))
        return by_layer

    def _refit(self, by_layer: RowWeights) -> None:
        """Fit each layer to the original's output and quantise it, one after the other."""
        block = self.block
        hessians = hessians_towards_original(block, self.readers, by_layer, caps_tokens=True)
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

    @torch.autocast("cpu", enabled=False)
    def _quantise(self, moments: Moments, ranks: Ranks, prior: Tensor | None = None) -> None:
        """Refit, smooth and round the layers that read one input. `moments` is left empty, to free its memory."""
        if self.model.is_streamed and sum(layer.weight.numel() for layer in moments.layers) >= MIN_WEIGHTS_TO_TRIM:
            trim_heap()  # The pass before has left the heap full of gaps, and the solver sets the peak.
        layers, hessian = moments.layers, moments.gram()
        if prior is not None:
            hessian.diagonal().add_(prior)
        weight = torch.cat([layer.weight for layer in layers]).float()
        kept = weight != 0 if self.inputs.keeps_zeros else None
        if "cross" in moments.sums:
            weight += fit_change(hessian, moments.cross(), moments.validation_rows(), ranks)
        tokens = moments.sums["rows"] if prior is None else None
        moments.sums.clear()
        self._scale_rows_early(layers, weight)
        solver, scales = GPTQSolver(hessian, layers[0].name, ranks, tokens), self.scales.get(layers[0])
        if scales is None and (pair := self.pairs.get(layers[0])):
            scales = pair.feasible(solver.smoothing_logs(weight, self.schemes[layers[0]]), self.inputs.precision)
            scales = ranks.tensors_from(0, {INPUT_SCALES: scales})[INPUT_SCALES].to(weight.device)
        schemes = list(dict.fromkeys(scheme for layer in layers for scheme in self._all_schemes(layer)))
        solver.factor_for(schemes)
        del hessian
        heights = [len(layer.weight) for layer in layers]
        rows_of = dict(zip(layers, torch.arange(len(weight), device=weight.device).split(heights), strict=True))
        for scheme in schemes:
            alike = [layer for layer in layers if scheme in self._all_schemes(layer)]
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

    def _early_row_scales(self, matrix: Matrix) -> Tensor | None:
        """Return the smoothing scales of the layer that reads this one, if its scheme cannot take them once rounded."""
        first = next((first for first, pair in self.pairs.items() if pair.producer is matrix.owner), None)
        if first is None or self.schemes[matrix].can_rescale_rows:
            return None
        return self.pairs[first].by_row(self.scales[first])

    def _scale_rows_early(self, layers: Sequence[Matrix], weight: Tensor) -> None:
        """Divide the rows of the stacked `weight` by such scales, and change their heads' Hessians to match."""
        for layer, rows in zip(layers, weight.split([len(layer.weight) for layer in layers]), strict=True):
            if (by_row := self._early_row_scales(layer)) is not None:
                rows /= by_row[:, None]
                if layer in self.heads:
                    by_head = by_row.view(len(self.heads[layer]), -1)
                    self.heads[layer] = self.heads[layer] * by_head[:, None] * by_head[:, :, None]

    def _store(self, matrix: Matrix, quantised: QuantisedWeight, scales: Tensor | None = None) -> None:
        if quantised.scheme != self.schemes[matrix]:
            self.for_other_files[matrix, quantised.scheme] = quantised.to(HOST)
            return
        if scales is not None:
            self.scales[matrix] = scales
        values = quantised.values() if scales is None else quantised.values().div_(scales)
        row_scales = self._early_row_scales(matrix)
        matrix.weight.copy_(values if row_scales is None else values.mul_(row_scales[:, None]))
        # All of a block's experts may be too many for the device, and none of them is changed again.
        self.quantised[matrix] = quantised.to(HOST) if matrix.is_routed else quantised

    def tensors(self) -> dict[str, Tensor]:
        return self._tensors_of(list(self.quantised))

    def _prefix(self, matrix: Matrix, scheme: QuantScheme) -> str:
        return f"{matrix.name}/" if len(self._all_schemes(matrix)) == 1 else f"{matrix.name}/{scheme.name}/"

    def _tensors_of(self, matrices: Sequence[Matrix]) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for matrix in matrices:
            scales = {INPUT_SCALES: self.scales[matrix]} if matrix in self.scales else {}
            for scheme in self._all_schemes(matrix):
                weight = self.for_other_files.get((matrix, scheme), self.quantised[matrix])
                tensors |= {
                    self._prefix(matrix, scheme) + name: part for name, part in (weight.packed() | scales).items()
                }
        return tensors

    def restore(self, tensors: dict[str, Tensor]) -> None:
        for first in self.pairs:  # A producer may need these.
            self.scales[first] = tensors[self._prefix(first, self.schemes[first]) + INPUT_SCALES].to(
                first.weight.device
            )
        for matrix, scheme in self.schemes.items():
            self._restore(matrix, scheme, tensors)

    def _restore(self, matrix: Matrix, scheme: QuantScheme, tensors: Mapping[str, Tensor]) -> None:
        (quantised, scales), device = self._saved(matrix, scheme, tensors), matrix.weight.device
        self._store(matrix, quantised.to(device), None if scales is None else scales.to(device))

    def _saved(
        self, matrix: Matrix, scheme: QuantScheme, tensors: Mapping[str, Tensor]
    ) -> tuple[QuantisedWeight, Tensor | None]:
        prefix = self._prefix(matrix, scheme)
        parts = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
        scales = parts.pop(INPUT_SCALES, None)
        return QuantisedWeight.unpacked(scheme, parts), scales

    def finish(self, saved: Mapping[str, Tensor]) -> None:
        """Fold the smoothing scales into their producers."""
        by_owner = {matrix.owner: matrix for matrix in self.schemes}
        for first, pair in self.pairs.items():
            install(pair.changes(self.scales[first]))
            if (producer := by_owner.get(pair.producer)) and self.schemes[producer].can_rescale_rows:
                self.quantised[producer] = self.quantised[producer].times(1 / pair.by_row(self.scales[first]))
        for matrix in self.schemes:
            if not matrix.is_routed and not self.model.is_streamed:
                matrix.weight.copy_(self.quantised[matrix].values())
        levels = {each: self._saved(each, self.schemes[each], saved)[0].levels for each in self.schemes if saved}
        keep_quantised(self.model, {matrix: self.quantised[matrix] for matrix in self.schemes}, levels)
