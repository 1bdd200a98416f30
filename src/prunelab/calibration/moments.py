"""The one engine that gathers moments, for channels and weights alike, from the block in hand."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

import torch
from torch import Tensor, nn

from prunelab.calibration.gram import add_upper_gram, mirrored
from prunelab.calibration.replay import EnoughSeen, Stream
from prunelab.calibration.rows import input_rows, output_rows, residual_gain, through_gain
from prunelab.calibration.taps import watching
from prunelab.errors import RunError
from prunelab.models.devices import converted, precise_device, upload
from prunelab.models.kernels import matmul
from prunelab.models.matrices import Matrix

RowWeights = Mapping[Matrix, Sequence[Tensor]]  # by layer and batch


class Need(Enum):
    NORMS = auto()  # of each input
    HESSIAN = auto()  # XᵀX in float32; towards the dense model, also Xᵀ times what the output lacks
    REGRESSION = auto()  # XᵀX, XᵀY and the means in float64, where Y is the whole output that is wanted


@dataclass
class Moments:
    """Weighted sums over the rows of one input, which several layers may read: q, k and v, or gate and up."""

    need: Need
    layers: list[Matrix] = field(default_factory=list)
    sums: dict[str, Tensor] = field(default_factory=dict)

    def add(self, x: Tensor, y: Tensor | None = None, weights: Tensor | None = None) -> None:
        root = None if weights is None else upload(weights, x.device).reshape(-1, 1).sqrt()
        if root is not None:
            x, y = x * root, None if y is None else y * root
        if self.need is Need.NORMS:
            return self._add("squares", x.square().sum(0))
        if "gram" not in self.sums:
            self.sums["gram"] = self._zeros((x.shape[1], x.shape[1]), x)
        add_upper_gram(self.sums["gram"], x)
        if y is not None:
            self._add("cross", matmul(x.T, y))
        if y is not None and self.need is Need.REGRESSION:
            root = torch.ones_like(x[:, :1]) if root is None else root
            self._add("weight", root.square().sum())
            self._add("x", root[:, 0] @ x)
            self._add("y", root[:, 0] @ y)

    def _zeros(self, shape: Sequence[int], like: Tensor) -> Tensor:
        if self.need is Need.REGRESSION:
            return torch.zeros(shape, dtype=torch.float64, device=precise_device(like.device))
        return like.new_zeros(shape)

    def _add(self, name: str, part: Tensor) -> None:
        if name not in self.sums:
            self.sums[name] = self._zeros(part.shape, part)
        self.sums[name] += converted(part, self.sums[name])

    def _finite(self, total: Tensor) -> Tensor:
        if not total.isfinite().all():
            raise RunError(f"The input of {self.layers[0].name} is not finite. Try --dtype bfloat16 or float32.")
        return total

    def norms(self) -> Tensor:
        return self._finite(self.sums["squares"]).sqrt()

    def gram(self) -> Tensor:
        """The sum itself, for the caller to keep and change."""
        self._finite(self.sums["gram"].diagonal())
        return mirrored(self.sums["gram"])

    def cross(self) -> Tensor:
        return self._finite(self.sums["cross"])


@torch.no_grad()
def moments_as_is(
    stream: Stream,
    layers: Sequence[Matrix],
    need: Need,
    *,
    weights: RowWeights | None = None,
    batches: int | None = None,
    advance: bool = False,
) -> tuple[list[Moments], Tensor]:
    """Of all the layers that are reached, in one pass and in the order that the block reads them.

    Also returns the block's output for the first batch. With `advance`, that same pass finishes the block.
    """
    found: dict[Matrix, Moments] = {}
    calls: list[Matrix] = []
    latest: tuple[Tensor, Moments] | None = None
    last_needed = None

    def on_call(layer: Matrix, x: Tensor, output: Tensor | None) -> None:
        nonlocal latest
        if latest is None or x is not latest[0] or output is not None:
            latest = (x, found.get(layer) or Moments(need))
            y = None if output is None else _without_bias(layer.owner, output_rows(layer.owner, output))
            latest[1].add(input_rows(layer.owner, x), y, weights[layer][stream.batch] if weights else None)
        if layer not in found:
            found[layer] = latest[1]
            latest[1].layers.append(layer)
        calls.append(layer)
        if layer is last_needed:
            raise EnoughSeen

    with watching(layers, on_call, outputs=need is Need.REGRESSION):
        if advance:
            stream.advance()
            first_output = stream.hidden[0]
        else:
            first_output = stream.output(0)
            # Which experts run depends on the batch, so only a block of plain layers can be cut short.
            if 0 < len(calls) == len(layers) and not any(each.is_routed for each in layers):
                last_needed = calls[-1]
            for batch in range(1, batches or len(stream)):
                stream.peek(batch)
    return list({id(each): each for each in found.values()}.values()), first_output


@torch.no_grad()
def moments_towards_dense(
    pruned: Stream, dense: Stream, readers: Sequence[list[Matrix]], need: Need, weights: RowWeights | None = None
) -> Iterator[Moments]:
    """For each set of `readers` of one input in turn, with a target that also mends the errors made before it.

    It advances `dense`. The caller changes the layers after each result, and the next is gathered with that change.
    The target is the dense layer's output; for the last layer, if it can add to the block's output, all that the
    block's output lacks.
    """
    last = readers[-1][0] if readers and len(readers[-1]) == 1 else None
    gain = residual_gain(pruned, last.owner) if last else None
    recorded = _advance_recording(dense, [each[0] for each in readers if gain is None or each[0] is not last], need)

    def gathered(layers: list[Matrix], gain: Tensor | None) -> Moments:
        layer, moments = layers[0], Moments(need, layers)
        for batch in range(len(pruned)):
            moments.add(*inputs_and_targets(layer, batch, gain), weights[layer][batch] if weights else None)
        if need is Need.HESSIAN and gain is None:  # what the input lacks goes through the weights once, here
            weight = torch.cat([each.weight for each in layers]).float()
            moments.sums["cross"] = matmul(weight, moments.sums["cross"].T.contiguous()).T
        return moments

    def inputs_and_targets(layer: Matrix, batch: int, gain: Tensor | None) -> tuple[Tensor, Tensor]:
        x, own, block_output = _observe(pruned, batch, layer, to_the_end=gain is not None)
        if gain is not None and own is not None and block_output is not None:
            y = through_gain(layer.owner, dense.hidden[batch].to(x.device).float() - block_output.float(), gain)
            y = own + y if need is Need.REGRESSION else y
        else:
            y = recorded[layer].pop(batch).to(x.device).float()
            y = y if need is Need.REGRESSION else y - x
        return x, _without_bias(layer.owner, y) if need is Need.REGRESSION else y

    for layers in readers:
        mends_block = gain is not None and layers[0] is last
        if mends_block and len(readers) > 1 and (anew := residual_gain(pruned, layers[0].owner)) is not None:
            gain = anew  # the layers before it have changed
        yield gathered(layers, gain if mends_block else None)


def _advance_recording(dense: Stream, layers: Sequence[Matrix], need: Need) -> dict[Matrix, dict[int, Tensor]]:
    """A regression records outputs, since its inputs are the wide side; a Hessian's layers share one input."""
    recorded: dict[Matrix, dict[int, Tensor]] = {layer: {} for layer in layers}

    def record(layer: Matrix, x: Tensor, output: Tensor | None) -> None:
        rows = x.flatten(0, -2) if output is None else output_rows(layer.owner, output)
        recorded[layer].setdefault(dense.batch, rows.to(dense.storage, copy=True))

    with watching(layers, record, outputs=need is Need.REGRESSION):
        dense.advance()
    return recorded


def _observe(
    stream: Stream, batch: int, layer: Matrix, *, to_the_end: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The layer's input as rows; with `to_the_end`, also its output as rows and the block's output."""
    seen: list[tuple[Tensor, Tensor | None]] = []

    def record(_: Matrix, x: Tensor, output: Tensor | None) -> None:
        seen.append((input_rows(layer.owner, x), None if output is None else output_rows(layer.owner, output).clone()))
        if not to_the_end:
            raise EnoughSeen

    with watching([layer], record, outputs=to_the_end):
        block_output = stream.peek(batch)
    return *seen[0], block_output


def _without_bias(module: nn.Module, rows: Tensor) -> Tensor:
    bias = getattr(module, "bias", None)
    return rows if bias is None else rows - bias.float()
