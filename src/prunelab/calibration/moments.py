"""Gathering the moments of the current block's layers: input norms, Hessians, and the sums of a regression."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from prunelab.calibration.activations import input_rows, output_rows, watching
from prunelab.calibration.block_loop import CurrentBlock
from prunelab.calibration.replay import StopForward, Stream
from prunelab.calibration.storage import Storage, storage_of
from prunelab.calibration.targets import RefitTargets, residual_connection
from prunelab.errors import RunError
from prunelab.hardware.devices import converted, precise_device, upload
from prunelab.hardware.disk_tensors import is_on_disk, joined, loaded
from prunelab.hardware.kernels import matmul
from prunelab.models.inputs import example_count
from prunelab.ranks import Ranks
from prunelab.solvers.least_squares import ValidationRows, tried_outputs
from prunelab.structure.matrices import Matrix

RowWeights = Mapping[nn.Module, Sequence[Tensor]]  # by layer and batch
VALIDATION_EVERY = 5  # One example in so many validates the ridge, or fewer where that would pass MAX_ROWS_PER_INPUT.
MAX_ROWS_PER_INPUT = 2  # validation rows for each of a layer's inputs
MIN_ROWS_ON_CPU = 1024  # With fewer at once, adding to a float64 sum costs about as much as the product.
GRAM_STRIPS = 4
MAX_TOKEN_ENERGY = 300  # a token's squared norm, as a multiple of the median in its example
MAX_STRIP_ROWS = 1024


class MomentKind(Enum):
    NORMS = auto()  # of each input
    HESSIAN = auto()  # XᵀX in float32; towards the original model, also Xᵀ times the output's residual
    REGRESSION = auto()  # XᵀX, XᵀY and the means in float64, where Y is the whole output that is wanted


@dataclass
class Moments:
    """Weighted sums over the rows of one input, which several layers may read: q, k and v, or gate and up."""

    kind: MomentKind
    layers: list[Matrix] = field(default_factory=list)
    sums: dict[str, Tensor] = field(default_factory=dict)
    examples: int = 0  # in all, if some are to be kept for validation
    storage: Storage | None = None  # of XᵀX, if that waits elsewhere than on the inputs' device
    validation_storage: Storage | None = None  # for the validation rows' inputs, which may outweigh XᵀX
    caps_tokens: bool = False  # whether a token with huge inputs or residuals counts as at most MAX_TOKEN_ENERGY others
    examples_seen: int = 0
    _validation: list[tuple[Any, ...]] = field(default_factory=list)
    _pending: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    _validation_stride: int = 0

    @property
    def cost(self) -> float:
        """The work of solving for its layers, relative to other moments'."""
        inputs = self.layers[0].weight.shape[1]
        return inputs**2 * (inputs / 2 + sum(len(layer.weight) for layer in self.layers))

    def add(self, x: Tensor, y: Tensor | None = None, weights: Tensor | None = None, examples: int = 1) -> None:
        root = None if weights is None else upload(weights, x.device).reshape(-1, 1).sqrt()
        if self.caps_tokens:
            caps = _outlier_roots(x, examples)
            caps = caps if y is None else caps.minimum(_outlier_roots(y, examples))
            root = caps if root is None else root * caps
        if root is not None:
            x, y = x * root, None if y is None else y * root
        if self.kind is MomentKind.NORMS:
            return self._add("squares", x.square().sum(0))
        if self.kind is MomentKind.HESSIAN:
            self._add("rows", x.new_full((1,), len(x)))
        if y is None:
            self._add("squares", x.square().sum(0))
            return self._add_products(x, None)
        root = torch.ones_like(x[:, :1]) if root is None else root
        if self.examples:
            self._keep_for_validation((x, y, root), examples)
        if self.kind is MomentKind.HESSIAN:
            return self._add_products(x, y)
        self._add("weight", root.square().sum())
        self._add("x", root[:, 0] @ x)
        self._add("y", root[:, 0] @ y)
        if not x.is_cpu or len(x) >= MIN_ROWS_ON_CPU:
            return self._add_products(x, y)
        self._pending.append((x.clone(), y.clone()))
        if sum(len(rows) for rows, _ in self._pending) >= MIN_ROWS_ON_CPU:
            self._add_pending()

    @torch.autocast("cpu", enabled=False)  # The sums need all their digits, whatever the pass computes in.
    def _add_products(self, x: Tensor, y: Tensor | None) -> None:
        """Add XᵀY, and only the strips of XᵀX on and above the diagonal, since that is symmetric."""
        if y is not None:
            self._add("cross", matmul(x.T, y))
        width = x.shape[1]
        gram = self._sum("gram", (width, width), x)
        columns = x.T.contiguous()
        strip = _strip_rows(width)
        for start in range(0, width, strip):
            part = matmul(columns[start : start + strip], columns[start:].T)
            gram[start : start + strip, start:].add_(converted(part, gram))

    def _add_pending(self) -> None:
        if self._pending:
            x, y = map(torch.cat, zip(*self._pending, strict=True))
            self._pending = []
            self._add_products(x, y)

    def _keep_for_validation(self, parts: tuple[Tensor, Tensor, Tensor], examples: int) -> None:
        """Keep whole examples, evenly spread, since the tokens of one are too alike to test a fit on each other."""
        count, width = parts[0].shape
        if self.examples == 1:  # Then its last rows must do.
            self._store_validation(*(part[count - count // VALIDATION_EVERY :] for part in parts))
            return
        length = count // examples
        if not self._validation_stride:
            stride_at_limit = min(self.examples * length // (MAX_ROWS_PER_INPUT * width), self.examples // 2)
            self._validation_stride = min(self.examples, max(VALIDATION_EVERY, stride_at_limit))
        stride = self._validation_stride
        chosen = slice((stride // 2 - self.examples_seen) % stride, None, stride)
        self._store_validation(*(part.unflatten(0, (examples, length))[chosen].flatten(0, 1) for part in parts))
        self.examples_seen += examples

    def sum_over(self, ranks: Ranks) -> None:
        """Add the other ranks' sums and validation rows."""
        if ranks.count == 1:
            return
        self._add_pending()
        for name in sorted(self.sums):
            ranks.summed(self.sums[name])
        own, self._validation, device = self._validation, [], self.layers[0].weight.device
        for source, count in enumerate(ranks.all_values(len(own))):
            for number in range(count):
                rows = map(loaded, own[number]) if source == ranks.index else ()
                received = ranks.tensors_from(source, dict(zip(ValidationRows._fields, rows, strict=False)))
                self._store_validation(*(part.to(device) for part in received.values()))

    def _store_validation(self, x: Tensor, y: Tensor, roots: Tensor) -> None:
        if len(x):
            kept = self.validation_storage.keep(x) if self.validation_storage else x.clone()
            self._validation.append((kept, y.clone(), roots.clone()))

    @torch.autocast("cpu", enabled=False)
    def project_y(self, weight: Tensor) -> None:
        """Change the sums as if each y had gone through a layer with this weight."""
        self.sums["cross"] = matmul(weight, self.sums["cross"].T.contiguous()).T
        tried = weight[tried_outputs(len(weight))]
        self._validation = [(x, y @ tried.T, root) for x, y, root in self._validation]

    def validation_rows(self) -> ValidationRows | None:
        """Hand over the validation rows, if there are any."""
        batches, self._validation = self._validation, []
        if not batches:
            return None
        x, y, roots = zip(*batches, strict=True)
        return ValidationRows(joined(x) if is_on_disk(x[0]) else torch.cat(x), torch.cat(y), torch.cat(roots))

    def _sum(self, name: str, shape: Sequence[int], like: Tensor) -> Tensor:
        if name not in self.sums and self.kind is MomentKind.REGRESSION:
            self.sums[name] = torch.zeros(shape, dtype=torch.float64, device=precise_device(like.device))
        elif name not in self.sums:
            zeros = like.new_zeros(shape)
            self.sums[name] = self.storage.keep(zeros) if self.storage and name == "gram" else zeros
        return self.sums[name]

    def _add(self, name: str, part: Tensor) -> None:
        total = self._sum(name, part.shape, part)
        total += converted(part, total)

    def _finite(self, total: Tensor) -> Tensor:
        if not total.isfinite().all():
            raise RunError(f"The input of {self.layers[0].name} is not finite. Try --dtype bfloat16 or float32.")
        return total

    def norms(self) -> Tensor:
        return self._finite(self.sums["squares"]).sqrt()

    def gram(self) -> Tensor:
        """Return the whole of XᵀX. It is the sum itself and no copy, for the caller to keep and change."""
        self._add_pending()
        gram = loaded(self.sums["gram"], self.layers[0].weight.device) if self.storage else self.sums["gram"]
        self._finite(gram.diagonal())
        strip = _strip_rows(len(gram))
        for start in range(0, len(gram), strip):  # Mirroring it all at once would take a second copy.
            rows, later = slice(start, start + strip), slice(start + strip, None)
            gram[later, rows] = gram[rows, later].T
            gram[rows, rows].triu_().add_(gram[rows, rows].triu(1).T)
        return gram

    def cross(self) -> Tensor:
        self._add_pending()
        return self._finite(self.sums["cross"])


def _outlier_roots(x: Tensor, examples: int) -> Tensor:
    """Return the square root of each row's weight, which is 1 for all but a few.

    The layer that makes massive activations gets a million times the usual energy at an attention sink. The next norm
    divides that away, so rounding should not spend on those tokens what all the others need. Nor should the refit of a
    later layer, whose residual is huge there: it would grow its weights severalfold to supply that.
    """
    norms = torch.linalg.vector_norm(x, dim=1).view(examples, -1)
    limits = MAX_TOKEN_ENERGY**0.5 * norms.sort(1).values[:, norms.shape[1] // 2, None]
    return torch.where((norms > limits) & (limits > 0), limits / norms, 1).view(-1, 1)


def _strip_rows(width: int) -> int:
    return min(MAX_STRIP_ROWS, max(128, math.ceil(width / GRAM_STRIPS)))


@torch.no_grad()
def gather_moments(
    stream: Stream,
    layers: Sequence[Matrix],
    kind: MomentKind,
    *,
    weights: RowWeights | None = None,
    batches: int | None = None,
    advance: bool = False,
    for_rounding: bool = False,
) -> tuple[list[Moments], Tensor]:
    """Gather in one pass the moments of all the layers that are reached, in the order that the block runs them.

    Also return the block's output for the first batch. With `advance`, the same pass advances the stream. With
    `for_rounding`, an expert's tokens count by their routing weights, and tokens with huge inputs are capped.
    """
    by_layer: dict[Matrix, Moments] = {}
    calls: list[Matrix] = []
    latest: tuple[Tensor, Moments] | None = None  # Layers that read the same input in a row share its moments.
    last_needed, examples = None, stream.example_count if kind is MomentKind.REGRESSION else 0
    storage = _storage_for_experts(stream, layers) if kind is MomentKind.HESSIAN else None

    def on_call(layer: Matrix, x: Tensor, output: Tensor | None) -> None:
        nonlocal latest
        if latest is None or x is not latest[0] or output is not None:
            latest = (
                x,
                by_layer.get(layer) or Moments(kind, examples=examples, storage=storage, caps_tokens=for_rounding),
            )
            y = None if output is None else _without_bias(layer.owner, output_rows(layer.owner, output))
            _add_batch(latest[1], stream, layer, input_rows(layer.owner, x), y, weights)
        if layer not in by_layer:
            by_layer[layer] = latest[1]
            latest[1].layers.append(layer)
        calls.append(layer)
        if layer is last_needed:
            raise StopForward

    with watching(layers, on_call, outputs=kind is MomentKind.REGRESSION, gated=for_rounding):
        if advance:
            stream.advance()
            first_output = stream.hidden[0]
        else:
            first_output = stream.output(0)
            # Which experts run depends on the batch, so only a block of plain layers can be cut short.
            if 0 < len(calls) == len(layers) and not any(layer.is_routed for layer in layers):
                last_needed = calls[-1]
            for batch in range(1, len(stream.ranks.share(batches)) if batches else len(stream)):
                stream.run_block(batch)
    own = [moments for layer, moments in by_layer.items() if layer is moments.layers[0]]
    return _summed(own, layers, Moments(kind, storage=storage), stream.ranks), first_output


def _storage_for_experts(stream: Stream, layers: Sequence[Matrix]) -> Storage | None:
    """Return where an MoE block's Hessians wait, if they are too many for the device."""
    size = sum(4 * layer.weight.shape[1] ** 2 for layer in layers if layer.is_routed)
    storage = storage_of(size, stream.device, is_streamed=stream.model.is_streamed) if size else None
    return None if storage == Storage(stream.device) else storage


def _summed(own: list[Moments], layers: Sequence[Matrix], empty: Moments, ranks: Ranks) -> list[Moments]:
    """Sum the moments over the ranks. An expert that no token of this rank has reached gets zeros."""
    if ranks.count == 1:
        return own
    numbers = {layer: number for number, layer in enumerate(layers)}
    by_readers = {tuple(numbers[layer] for layer in moments.layers): moments for moments in own}
    summed = []
    for readers in dict.fromkeys(map(tuple, chain(*ranks.all_values(list(by_readers))))):
        if (moments := by_readers.get(readers)) is None:
            moments = replace(empty, layers=[layers[number] for number in readers], sums={})
            weight = moments.layers[0].weight
            moments.add(torch.zeros(1, weight.shape[1], device=weight.device))
        moments.sum_over(ranks)
        summed.append(moments)
    return summed


def _add_batch(
    moments: Moments, stream: Stream, layer: Matrix, x: Tensor, y: Tensor | None, weights: RowWeights | None
) -> None:
    examples = example_count(stream.batches[stream.batch])
    if moments.examples and stream.ranks.count > 1:  # The same examples are then kept for validation as on one rank.
        moments.examples_seen = sum(map(example_count, stream.all_batches[: stream.number]))
    # A layer may also read other rows than the tokens, such as a few learnt ones.
    own = weights[layer.owner][stream.number] if weights and layer.owner in weights else None
    moments.add(x, y, own if own is not None and own.numel() == len(x) else None, 1 if len(x) % examples else examples)


@torch.no_grad()
def gather_refit_moments(
    targets: RefitTargets, layer: Matrix, kind: MomentKind, weights: RowWeights | None = None, caps_tokens: bool = False
) -> Moments:
    """Gather a layer's inputs in the edited stream with its target output; for a Hessian, with that one's residual."""
    stream = targets.stream
    storage = stream.storage if kind is MomentKind.HESSIAN else None
    moments = Moments(kind, [layer], examples=stream.example_count, validation_storage=storage, caps_tokens=caps_tokens)
    for batch in range(len(stream)):
        seen, y = targets.residual(layer.owner, batch)
        if kind is MomentKind.REGRESSION:
            y = _without_bias(layer.owner, seen.output + y)
        x = input_rows(layer.owner, seen.arguments[0])
        del seen
        _add_batch(moments, stream, layer, x, y, weights)
    moments.sum_over(stream.ranks)
    return moments


@torch.no_grad()
def hessians_towards_original(
    block: CurrentBlock, readers: Sequence[list[Matrix]], weights: RowWeights | None = None, caps_tokens: bool = False
) -> Iterator[Moments]:
    """Yield the moments of each set of `readers` of one input, with their outputs' residual from the original's.

    It advances the original stream. The caller edits the layers after each result, and the next is gathered with that
    edit. The last layer, if it adds to the residual stream, must also make up for the errors before it.
    """
    stream, original = block.stream, block.original
    assert original is not None
    connections = {}
    if readers and len(readers[-1]) == 1:
        last = readers[-1][0].owner
        if connection := residual_connection(stream, last, is_last=True):
            connections[last] = connection
    # Inputs are recorded and not outputs, since layers share them. Their residual then goes through the weights once.
    recorded = {first: dict[int, Tensor]() for first, *_ in readers if first.owner not in connections}

    def record(layer: Matrix, x: Tensor, output: Tensor | None) -> None:
        recorded[layer].setdefault(original.batch, original.storage.keep(x.flatten(0, -2)))

    with watching(list(recorded), record):
        targets = RefitTargets(block, connections)
    for layers in readers:
        if layers[0] in recorded:
            yield _towards_original_inputs(stream, layers, recorded.pop(layers[0]), weights, caps_tokens)
        else:
            yield gather_refit_moments(targets, layers[0], MomentKind.HESSIAN, weights, caps_tokens)


def _towards_original_inputs(
    stream: Stream,
    layers: list[Matrix],
    original_inputs: dict[int, Tensor],
    weights: RowWeights | None,
    caps_tokens: bool,
) -> Moments:
    moments = Moments(
        MomentKind.HESSIAN,
        layers,
        examples=stream.example_count,
        validation_storage=stream.storage,
        caps_tokens=caps_tokens,
    )

    def add(layer: Matrix, hidden: Tensor, output: Tensor | None) -> None:
        x = input_rows(layer.owner, hidden)
        _add_batch(moments, stream, layer, x, loaded(original_inputs.pop(stream.batch), x.device).float() - x, weights)
        raise StopForward

    with watching(layers[:1], add):
        for batch in range(len(stream)):
            stream.run_block(batch)
    moments.project_y(torch.cat([layer.weight for layer in layers]).float())
    moments.sum_over(stream.ranks)
    return moments


def _without_bias(module: nn.Module, rows: Tensor) -> Tensor:
    bias = getattr(module, "bias", None)
    return rows if bias is None else rows - bias.float()
