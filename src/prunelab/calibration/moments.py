"""The one engine that gathers moments, for channels and weights alike, from the block in hand."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

import torch
from torch import Tensor, nn

from prunelab.calibration.block_loop import CurrentBlock
from prunelab.calibration.gram import add_upper_gram, mirrored
from prunelab.calibration.replay import EnoughSeen, Stream
from prunelab.calibration.rows import input_rows, output_rows
from prunelab.calibration.taps import watching
from prunelab.calibration.targets import RefitTargets, block_of, residual_connection
from prunelab.errors import RunError
from prunelab.hardware.devices import converted, precise_device, upload
from prunelab.hardware.kernels import matmul
from prunelab.models.inputs import example_count
from prunelab.structure.matrices import Matrix

RowWeights = Mapping[nn.Module, Sequence[Tensor]]  # by layer and batch
HELD_BACK_EVERY = 5  # one example in so many, or fewer where that would pass HELD_BACK_ROWS
HELD_BACK_ROWS = 2  # for each of a layer's inputs
ROWS_AT_ONCE = 1024  # at least, on the CPU: for fewer, adding to a float64 sum costs about as much as the product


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
    examples: int = 0  # in all, where some are to be held back
    _held: list[tuple[Tensor, Tensor, Tensor]] = field(default_factory=list)
    _waiting: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    _seen: int = 0
    _every: int = 0

    def add(self, x: Tensor, y: Tensor | None = None, weights: Tensor | None = None, examples: int = 1) -> None:
        root = None if weights is None else upload(weights, x.device).reshape(-1, 1).sqrt()
        if root is not None:
            x, y = x * root, None if y is None else y * root
        if self.examples and y is not None:
            self._hold_back((x, y, torch.ones_like(x[:, :1]) if root is None else root), examples)
        if self.need is Need.NORMS:
            return self._add("squares", x.square().sum(0))
        if y is None or self.need is not Need.REGRESSION:
            return self._add_products(x, y)
        root = torch.ones_like(x[:, :1]) if root is None else root
        self._add("weight", root.square().sum())
        self._add("x", root[:, 0] @ x)
        self._add("y", root[:, 0] @ y)
        if not x.is_cpu or len(x) >= ROWS_AT_ONCE:
            return self._add_products(x, y)
        self._waiting.append((x.clone(), y.clone()))
        if sum(len(each) for each, _ in self._waiting) >= ROWS_AT_ONCE:
            self._add_waiting()

    def _add_products(self, x: Tensor, y: Tensor | None) -> None:
        if "gram" not in self.sums:
            self.sums["gram"] = self._zeros((x.shape[1], x.shape[1]), x)
        add_upper_gram(self.sums["gram"], x)
        if y is not None:
            self._add("cross", matmul(x.T, y))

    def _add_waiting(self) -> None:
        if self._waiting:
            x, y = map(torch.cat, zip(*self._waiting, strict=True))
            self._waiting = []
            self._add_products(x, y)

    def _hold_back(self, rows: tuple[Tensor, Tensor, Tensor], examples: int) -> None:
        """Whole examples, evenly spread: the tokens of one are too alike to test a fit on each other."""
        count, width = rows[0].shape
        if self.examples == 1:  # then its last part
            self._held.append(tuple(each[count - count // HELD_BACK_EVERY :].clone() for each in rows))  # type: ignore[arg-type]
            return
        length = count // examples
        sparse = min(self.examples * length // (HELD_BACK_ROWS * width), self.examples // 2)
        self._every = self._every or min(self.examples, max(HELD_BACK_EVERY, sparse))
        chosen = slice((self._every // 2 - self._seen) % self._every, None, self._every)
        x, y, root = (each.unflatten(0, (examples, length))[chosen].flatten(0, 1).clone() for each in rows)
        self._held.append((x, y, root))
        self._seen += examples

    def project_y(self, weight: Tensor) -> None:
        """As if each y had gone through a layer with this weight."""
        self.sums["cross"] = matmul(weight, self.sums["cross"].T.contiguous()).T
        self._held = [(x, y @ weight.T, root) for x, y, root in self._held]

    def held_back(self) -> tuple[Tensor, Tensor, Tensor] | None:
        """x, y and the roots of their weights, by which both are scaled. The sums include these rows."""
        held, self._held = self._held, []
        if not sum(len(x) for x, _, _ in held):
            return None
        x, y, root = map(torch.cat, zip(*held, strict=True))
        return x, y, root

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
        self._add_waiting()
        self._finite(self.sums["gram"].diagonal())
        return mirrored(self.sums["gram"])

    def cross(self) -> Tensor:
        self._add_waiting()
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
    last_needed, examples = None, stream.example_count if need is Need.REGRESSION else 0

    def on_call(layer: Matrix, x: Tensor, output: Tensor | None) -> None:
        nonlocal latest
        if latest is None or x is not latest[0] or output is not None:
            latest = (x, found.get(layer) or Moments(need, examples=examples))
            y = None if output is None else _without_bias(layer.owner, output_rows(layer.owner, output))
            _add_batch(latest[1], stream, layer, input_rows(layer.owner, x), y, weights)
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


def _add_batch(
    moments: Moments, stream: Stream, layer: Matrix, x: Tensor, y: Tensor | None, weights: RowWeights | None
) -> None:
    examples = example_count(stream.batches[stream.batch])
    moments.add(x, y, weights[layer.owner][stream.batch] if weights else None, 1 if len(x) % examples else examples)


@torch.no_grad()
def moments_towards(targets: RefitTargets, layer: Matrix, need: Need, weights: RowWeights | None = None) -> Moments:
    """Of a layer's inputs in the pruned stream, with the output that is wanted; for a Hessian, with what it lacks."""
    stream = targets.pruned
    moments = Moments(need, [layer], examples=stream.example_count)
    for batch in range(len(stream)):
        seen, y = targets.residual(layer.owner, batch)
        y = _without_bias(layer.owner, seen.output + y) if need is Need.REGRESSION else y
        x = input_rows(layer.owner, seen.arguments[0])
        del seen
        _add_batch(moments, stream, layer, x, y, weights)
    return moments


def hessians_towards_dense(
    pruned: Stream, dense: Stream, readers: Sequence[list[Matrix]], weights: RowWeights | None = None
) -> Iterator[Moments]:
    return hessians_towards_original(block_of(pruned, dense), readers, weights)


@torch.no_grad()
def hessians_towards_original(
    block: CurrentBlock, readers: Sequence[list[Matrix]], weights: RowWeights | None = None
) -> Iterator[Moments]:
    """For each set of `readers` of one input in turn, with what their outputs lack of the dense model's.

    It advances `dense`. The caller changes the layers after each result, and the next is gathered with that change.
    The last layer, if it adds to the stream, is also to mend the errors made before it.
    """
    pruned, dense = block.stream, block.original
    assert dense is not None
    last = readers[-1][0] if readers and len(readers[-1]) == 1 else None
    connection = residual_connection(pruned, last.owner, is_last=True) if last else None
    recorded: dict[Matrix, dict[int, Tensor]] = {
        each[0]: {} for each in readers if not connection or each[0] is not last
    }

    def record(layer: Matrix, x: Tensor, output: Tensor | None) -> None:
        recorded[layer].setdefault(dense.batch, x.flatten(0, -2).to(dense.storage, copy=True))

    # Inputs, since layers share them. What an input lacks then goes through the weights once.
    with watching(list(recorded), record):
        targets = RefitTargets(block, {last.owner: connection} if last and connection else {})
    for layers in readers:
        if layers[0] in recorded:
            yield _towards_inputs(pruned, layers, recorded.pop(layers[0]), weights)
        else:
            yield moments_towards(targets, layers[0], Need.HESSIAN, weights)


def _towards_inputs(
    stream: Stream, layers: list[Matrix], wanted: dict[int, Tensor], weights: RowWeights | None
) -> Moments:
    moments = Moments(Need.HESSIAN, layers, examples=stream.example_count)

    def add(layer: Matrix, given: Tensor, output: Tensor | None) -> None:
        x = input_rows(layer.owner, given)
        _add_batch(moments, stream, layer, x, wanted.pop(stream.batch).to(x.device).float() - x, weights)
        raise EnoughSeen

    with watching(layers[:1], add):
        for batch in range(len(stream)):
            stream.peek(batch)
    moments.project_y(torch.cat([each.weight for each in layers]).float())
    return moments


def _without_bias(module: nn.Module, rows: Tensor) -> Tensor:
    bias = getattr(module, "bias", None)
    return rows if bias is None else rows - bias.float()
