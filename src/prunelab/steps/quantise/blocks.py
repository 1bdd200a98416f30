"""Rounding a model's blocks in order, each layer towards what the model gave before any was rounded."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

import torch
from torch import Tensor

from prunelab.calibration.attention import head_hessians, stressing_sink
from prunelab.calibration.memory import QUANTISE_RECORDINGS
from prunelab.calibration.moments import Moments, Need, hessians_towards_dense, moments_as_is
from prunelab.calibration.replay import Stream
from prunelab.calibration.shortcuts import Shortcut, closing_layers
from prunelab.calibration.streams import each_block, streams
from prunelab.errors import RunError
from prunelab.hardware.devices import HOST
from prunelab.models.base import Model
from prunelab.quantisation.gptq import Sweep, plainly_rounded
from prunelab.quantisation.weights import QuantisedWeight, QuantScheme, stacked_rows
from prunelab.solvers.least_squares import fit_change
from prunelab.solvers.ridge import HeldBack
from prunelab.steps.base import StepInputs
from prunelab.steps.quantise.smoothing import SmoothingPair, find_folds
from prunelab.structure.cuts import install
from prunelab.structure.layers import any_index
from prunelab.structure.matrices import Matrix

INPUT_SCALES = "input scales"
STAGE = "Quantising"


@dataclass(frozen=True)
class QuantisationPlan:
    blocks: list[list[Matrix]]
    grids: Mapping[str, QuantScheme]  # by tensor
    refits: bool
    keeps_zeros: bool
    is_decoder: bool


@torch.no_grad()
def round_blocks(model: Model, plan: QuantisationPlan, inputs: StepInputs) -> list[str]:
    """In place, and into `model.quantised`. Each finished block is saved. Returns notes."""
    calibration, progress, blocks = inputs.calibration(), inputs.progress, list(model.blocks.values())
    size, notes = calibration.batch_size, list[str]()
    batches, weights = calibration.weighted(size) if plan.refits else (calibration.plain(size), [])
    progress.stage(STAGE, 0, len(blocks))
    recordings = QUANTISE_RECORDINGS * plan.refits
    with streams(model, blocks, batches, inputs.device, 1 + plan.refits, progress.check_stop, recordings) as (
        dense,
        *own,
    ):
        # Without a refit, one batch is enough to report the error.
        stream, trial = own[0] if own else dense.beside(batches[:1]), dense.beside([model.examples])
        for index in each_block(stream):
            block = BlockRounder(plan, plan.blocks[index], inputs.precision, trial, _head_size(model))
            if saved := inputs.checkpoints.load_tensors(f"block-{index}"):
                dense.advance()
                block.restore(*saved)
                stream.advance()
            else:
                block.refit(stream, dense, weights) if plan.refits else block.round_as_is(stream, dense)
                if not (error := stream.error_beside(dense)) < torch.inf:
                    raise RunError(f"The output of block {index} is not finite. Try --dtype bfloat16 or float32.")
                inputs.checkpoints.save_tensors(f"block-{index}", block.tensors(), {"notes": block.notes})
                progress.block(index, error)
            model.quantised |= block.folded()
            notes += block.notes
            progress.stage(STAGE, index + 1, len(blocks))
    return list(dict.fromkeys(notes))


def _head_size(model: Model) -> int | None:
    """Where several heads may share their values."""
    if model.library != "transformers":
        return None
    config = model.module.config.get_text_config()
    if not getattr(config, "num_key_value_heads", None):
        return None
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


@dataclass
class BlockRounder:
    """Until `folded`, the layers hold their rounded weights divided by their inputs' scales."""

    plan: QuantisationPlan
    matrices: list[Matrix]
    precision: torch.dtype
    trial: Stream
    head_size: int | None
    notes: list[str] = field(default_factory=list)
    rounded: dict[Matrix, QuantisedWeight] = field(default_factory=dict)
    scales: dict[Matrix, Tensor] = field(default_factory=dict)  # of its inputs
    heads: dict[Matrix, Tensor] = field(default_factory=dict)  # a Hessian of the rows of each

    def __post_init__(self) -> None:
        plain = [each for each in self.matrices if not each.is_routed]
        self.readers = [each.layers for each in moments_as_is(self.trial, plain, Need.NORMS)[0]]
        self.folds: dict[Matrix, SmoothingPair] = find_folds(self.trial, self.readers, self.head_size)
        self.closing = closing_layers(self.trial)
        self.trial.advance()

    @property
    def _opens_with_attention(self) -> bool:
        """A decoder's, whose first layers make whole heads and whose next one closes it."""
        if not self.plan.is_decoder or len(self.readers) < 2 or self.readers[1][0].owner not in self.closing:
            return False
        sublayer, _ = self.closing[self.readers[1][0].owner]
        size = getattr(sublayer, "head_dim", 0)
        return bool(size) and all(
            each.owner in sublayer.modules() and len(each.weight) % size == 0 for each in self.readers[0]
        )

    def round_as_is(self, stream: Stream, dense: Stream) -> None:
        self._round_all(moments_as_is(dense, self.matrices, Need.HESSIAN, advance=True)[0])
        stream.advance()

    def refit(self, stream: Stream, dense: Stream, weights: Sequence[Tensor]) -> None:
        by_layer = {matrix.owner: weights for matrix in self.matrices}
        if self._opens_with_attention:
            producers, closing = [each.owner for each in self.readers[0]], self.readers[1][0].owner
            by_layer |= dict.fromkeys(producers, tuple(map(stressing_sink, weights)))
            heads = head_hessians(stream, self.closing[closing][0], producers, closing)
            counts = [len(each.weight) // heads.shape[1] for each in self.readers[0]]
            self.heads = dict(zip(self.readers[0], heads.split(counts), strict=True))
        hessians = hessians_towards_dense(stream, dense, self.readers, by_layer)
        with ExitStack() as taken:
            for place, (first, *_) in enumerate(self.readers):
                # The dense stream passes through the same modules just before the first layer's turn.
                shortcut = (
                    Shortcut(stream, first.owner, *self.closing[first.owner])
                    if place and first.owner in self.closing
                    else None
                )
                if shortcut:
                    taken.enter_context(shortcut.taken())
                self._round(next(hessians))
                if shortcut:
                    shortcut.is_final = True
            if not self.readers:
                dense.advance()
            # Which tokens an expert gets differs between the streams, so it has no dense output to aim at.
            rest = [each for each in self.matrices if each not in self.rounded]
            self._round_all(moments_as_is(stream, rest, Need.HESSIAN)[0] if rest else [])
            stream.advance()

    def _round_all(self, found: list[Moments]) -> None:
        while found:  # each Hessian is freed as it is used
            self._round(found.pop(0))
        for matrix in (each for each in self.matrices if each not in self.rounded):
            grid = self.plan.grids[matrix.tensor_name]
            self._store(matrix, plainly_rounded(matrix.weight, grid))
            self.notes.append(
                f"No calibration token reached some of {any_index(matrix.name)}, so those were rounded without data."
            )

    def _round(self, moments: Moments) -> None:
        layers, hessian = moments.layers, moments.gram()
        weight, heights = torch.cat([each.weight for each in layers]).float(), [len(each.weight) for each in layers]
        kept = weight != 0 if self.plan.keeps_zeros else None
        if "cross" in moments.sums:
            held = moments.held_back()
            weight += fit_change(hessian.clone(), moments.cross(), held and HeldBack(*held[:2]))
            del held
        grids = [self.plan.grids[each.tensor_name] for each in layers]
        sweep, scales = Sweep(hessian, layers[0].name), None
        if fold := self.folds.get(layers[0]):
            scales = fold.feasible(sweep.wanted_scales(weight, grids[0]), self.precision)
        rows = torch.arange(len(weight), device=weight.device).split(heights)
        for grid in dict.fromkeys(grids):
            places = [place for place, each in enumerate(grids) if each == grid]
            chosen = torch.cat([rows[place] for place in places])
            heads = torch.cat([self.heads[layers[place]] for place in places]) if layers[0] in self.heads else None
            whole, start = sweep.rounded(weight[chosen], grid, scales, None if kept is None else kept[chosen], heads), 0
            for place in places:
                self._store(layers[place], whole.rows(slice(start, start := start + heights[place])), scales)

    def _store(self, matrix: Matrix, rounded: QuantisedWeight, scales: Tensor | None = None) -> None:
        self.rounded[matrix] = rounded
        self.scales |= {} if scales is None else {matrix: scales}
        matrix.weight.copy_(rounded.values() if scales is None else rounded.values() / scales)

    def tensors(self) -> dict[str, Tensor]:
        parts = {
            f"{each.name}/{part}": tensor for each, own in self.rounded.items() for part, tensor in own.tensors.items()
        }
        return parts | {f"{each.name}/{INPUT_SCALES}": scales for each, scales in self.scales.items()}

    def restore(self, tensors: dict[str, Tensor], report: dict[str, list[str]]) -> None:
        self.notes = report["notes"]
        for matrix in self.matrices:
            prefix = f"{matrix.name}/"
            own = {
                name.removeprefix(prefix): each.to(matrix.weight.device)
                for name, each in tensors.items()
                if name.startswith(prefix)
            }
            scales = own.pop(INPUT_SCALES, None)
            self._store(matrix, QuantisedWeight(self.plan.grids[matrix.tensor_name], **own), scales)

    def folded(self) -> dict[str, QuantisedWeight]:
        """The block takes its final form. Returns its tensors, with a mixture's experts one under the other."""
        by_owner = {each.owner: each for each in self.matrices}
        for first, fold in self.folds.items():
            install(fold.changes(self.scales[first]))
            if producer := by_owner.get(fold.producer):
                self.rounded[producer] = self.rounded[producer].times(1 / fold.by_row(self.scales[first]))
        by_tensor: dict[str, list[QuantisedWeight]] = {}
        for matrix in self.matrices:
            matrix.weight.copy_(self.rounded[matrix].values())
            by_tensor.setdefault(matrix.tensor_name, []).append(self.rounded[matrix].to(HOST))
        return {name: stacked_rows(parts) for name, parts in by_tensor.items()}
