"""How much the model's outputs depend on a layer's, token by token and direction by direction. It needs no labels."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import accumulate
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from prunelab.calibration.activations import stream_rows
from prunelab.calibration.gradients import row_parts
from prunelab.calibration.memory import SKETCH_SIZE, is_sketched
from prunelab.calibration.moments import RowWeights
from prunelab.calibration.replay import CalibrationPass, StopForward, Stream
from prunelab.hardware.devices import HOST, free_bytes, storage_for, upload
from prunelab.hardware.disk_tensors import loaded
from prunelab.hardware.kernels import matmul
from prunelab.hardware.tensor_files import ScratchFile
from prunelab.models.inputs import Input
from prunelab.models.placement import offloaded, whole_model_on
from prunelab.structure.layers import forward_hooks, replaced_forwards, weight_of

UNIFORM_SHARE = 0.1  # of the weight, spread over all tokens and directions alike, since gradients are local
RANKING_ROWS = 16_000
SAMPLE_ROWS = 8  # tokens for each channel of a language model's stream
SAMPLE_IMAGES = 512  # of a calibration with more than twice as many
MAX_KEPT_BYTES = 1 << 30  # of activations, for one backward pass
OTHER, FIRST, LAST, ANSWER = TOKEN_KINDS = range(4)
Layers = Mapping[nn.Module, nn.Module]  # for each module, the layer that says how its output is laid out as rows
HESSIAN_TOKENS = 4096  # rounded up to whole batches
SINK_SHARE = 0.1  # of a row's total weight, which its first token gets on top of its own


@dataclass(frozen=True)
class Sensitivity:
    token_weights: dict[nn.Module, list[Tensor]]  # by batch; their mean is 1
    products: dict[nn.Module, Tensor]  # the Gram matrices of the gradients, or in a large model their sketches

    def metric(self, module: nn.Module) -> Tensor:
        """Return R, where an error e in this module's output costs ‖eR‖²."""
        product = loaded(self.products[module], HOST).to(torch.float64, copy=True)
        product = product if len(product) == product.shape[1] else _from_sketch(product)
        product.diagonal().add_(UNIFORM_SHARE * product.diagonal().mean() + 1e-30)
        return torch.linalg.cholesky(product)


@cache
def _sketch_directions(width: int, device: torch.device) -> Tensor:
    return upload(torch.randn(width, SKETCH_SIZE, generator=torch.Generator().manual_seed(0)), device)


def _sketch_of(rows: Tensor) -> Tensor:
    """Return the rows' Gram matrix times some random directions, and in a last column its diagonal."""
    sketch = rows.T @ (rows @ _sketch_directions(rows.shape[1], rows.device))
    return torch.cat([sketch, rows.square().sum(0)[:, None]], 1)


def _from_sketch(sketch: Tensor) -> Tensor:
    """Return the Nyström approximation of a Gram matrix (Tropp et al., 2017), with its true diagonal."""
    products, diagonal = sketch[:, :-1], sketch[:, -1]
    core = _sketch_directions(len(sketch), HOST).double().T @ products
    values, vectors = torch.linalg.eigh((core + core.T) / 2)
    # The sums were made in float32, so smaller eigenvalues are rounding errors.
    factor = products @ (vectors * values.where(values > 1e-5 * values[-1].abs(), torch.inf).rsqrt())
    gram = factor @ factor.T
    gram.diagonal().copy_(diagonal.maximum(gram.diagonal()))
    return gram


def is_token_rows(batch: Input) -> bool:
    """Return whether this is the input of a causal language model."""
    return isinstance(batch, Tensor) and not batch.is_floating_point()


def _is_images(batch: Input) -> TypeGuard[Tensor]:
    return isinstance(batch, Tensor) and batch.is_floating_point()


def measure_sensitivity(data: CalibrationPass, layers: Layers) -> Sensitivity:
    """Measure these layers, or these blocks, by the gradient of a random projection of the model's outputs.

    The backward passes cost as much as all the rest of a step, so they take a sample of text, or of many images.
    """
    data.progress.stage("Measuring what the output depends on")
    if is_token_rows(data.batches[0]):
        return _measure_some_text(data, layers)
    if _is_images(data.batches[0]) and sum(map(len, data.batches)) > 2 * SAMPLE_IMAGES:
        return _measure_some_images(data, layers)
    return _measure(data, layers)


def _measure_some_images(data: CalibrationPass, layers: Layers) -> Sensitivity:
    """Measure a sample, and give each other token the mean weight of the tokens at its position."""
    *full, last = data.batches  # The last batch may be shorter, so it is measured too.
    size = len(data.batches[0])
    sample = full[: max(1, SAMPLE_IMAGES // size)]
    measured = _measure(replace(data, batches=[*sample, last]), layers)
    for weights in measured.token_weights.values():
        mean = torch.stack(weights[: len(sample) or 1]).mean(0)
        if len(mean) % size == 0:  # Otherwise the layer reads no image, like one that makes a bias for positions.
            mean = mean.view(size, -1).mean(0).repeat(size)
        weights[-1:-1] = [mean] * (len(full) - len(sample))
    return measured


def _measure_some_text(data: CalibrationPass, layers: Layers) -> Sensitivity:
    """Measure a sample, and give each other token the mean weight of its kind: those of answers, or the others."""
    enough = SAMPLE_ROWS * next(data.model.module.get_input_embeddings().parameters()).shape[1]
    stride = max(1, sum(batch.numel() for batch in data.batches) // enough)
    measured = _measure(data.subset(range(0, len(data.batches), stride)), layers)
    if stride == 1:
        return measured
    emphasis = data.emphasis or [torch.ones(batch.shape) for batch in data.batches]
    is_answer = [upload(batch.flatten() > 1, data.device) for batch in emphasis]
    marks = torch.cat(is_answer[::stride])
    for module, sample in measured.token_weights.items():
        weights = torch.cat(sample)
        answer, other = ((weights * kind).sum() / kind.sum().clamp(min=1) for kind in (marks, ~marks))
        measured.token_weights[module] = [
            torch.where(batch, answer, other) if number % stride else sample[number // stride]
            for number, batch in enumerate(is_answer)
        ]
    return measured


def _measure(data: CalibrationPass, layers: Layers) -> Sensitivity:
    norms: dict[nn.Module, list[Tensor]] = {module: [] for module in layers}
    products: dict[nn.Module, Tensor] = {}
    scratch = ScratchFile()
    shapes: dict[nn.Module, torch.Size] = {}  # of the outputs in the current batch
    anchor = torch.zeros((), device=data.device, requires_grad=True)  # added to each output, to give it a gradient

    def add(module: nn.Module, gradient: Tensor) -> None:
        rows = stream_rows(layers[module], gradient)
        norms[module].append(rows.norm(dim=1))
        is_large = is_sketched(len(layers), rows.shape[1])
        product = _sketch_of(rows) if is_large else matmul(rows.T.contiguous(), rows)
        if module in products:
            products[module].add_(product.to(products[module].device))
        else:
            products[module] = offloaded(scratch, product.to(storage_for(len(layers) * product.nbytes, data.device)))

    def watch_gradient(module: nn.Module, args: Any, output: Any) -> Any:
        first = (output if isinstance(output, Tensor) else output[0]) + anchor
        if module not in shapes:  # A block may be computed again in the backward pass.
            shapes[module] = first.shape
            if first.requires_grad:  # Some models run their first rounds without gradients.
                first.register_hook(partial(add, module))
        return first.clone() if isinstance(output, Tensor) else (first.clone(), *output[1:])

    with (
        whole_model_on(data.model, data.device, recompute=not _can_keep_activations(data)),
        torch.enable_grad(),
        forward_hooks(layers, watch_gradient),
    ):
        generator = torch.Generator(data.device).manual_seed(0)
        for number, batch in enumerate(data.batches):
            data.progress.check_stop()
            outputs = data.model.logits(batch)
            direction = _random_direction(outputs.detach(), generator, is_vector=data.model.output == "vector")
            if data.emphasis:
                direction *= upload(data.emphasis[number], data.device)[..., None]
            if outputs.requires_grad:
                torch.autograd.grad(outputs, anchor, direction, allow_unused=True)
            for module in layers:
                if len(norms[module]) == number:  # The model's output does not depend on it.
                    add(module, torch.zeros(shapes[module], device=data.device))
            del outputs, direction
            shapes.clear()
    weights = {}
    for module, parts in norms.items():
        mean = torch.cat(parts).mean().clamp(min=1e-30)
        weights[module] = [UNIFORM_SHARE + (1 - UNIFORM_SHARE) * part / mean for part in parts]
    return Sensitivity(weights, products)


def _can_keep_activations(data: CalibrationPass) -> bool:
    """Return whether a batch of images is so small that its blocks need not be computed again in the backward pass."""
    batch, model = data.batches[0], data.model
    # The blocks of a model that lives on another device are always computed again.
    if not _is_images(batch) or model.device.type != data.device.type:
        return False
    sizes: dict[int, int] = {}  # of what autograd keeps for one image, by address

    def keep(tensor: Tensor) -> Tensor:
        if tensor.requires_grad:  # The weights do not.
            sizes[tensor.data_ptr()] = tensor.nbytes
        return tensor.detach()

    with torch.enable_grad(), saved_tensors_hooks(keep, lambda tensor: tensor):
        model.logits(batch[:1].detach().requires_grad_().clone())  # The model may write into its input.
    return len(batch) * sum(sizes.values()) < min(MAX_KEPT_BYTES, free_bytes(data.device) // 4)


def _random_direction(outputs: Tensor, generator: torch.Generator, *, is_vector: bool) -> Tensor:
    if is_vector:
        return torch.empty_like(outputs).normal_(generator=generator)
    rows = outputs.flatten(0, -2)
    direction = torch.empty_like(rows)
    for part in row_parts(len(rows)) if outputs.dim() > 2 else [slice(None)]:
        # The logits are softened, so that the likely alternatives to a confident answer count too.
        likely = (rows[part].float() / 4).softmax(-1)
        noise = likely.sqrt() * torch.empty_like(likely).normal_(generator=generator)
        direction[part] = noise - likely * noise.sum(-1, keepdim=True)
    return direction.view_as(outputs)


def ranking_part(data: CalibrationPass, sensitivity: Sensitivity, tokens: int = RANKING_ROWS) -> CalibrationPass:
    """Return the first batches, with enough tokens to rank units by."""
    rows = min((list(map(len, weights)) for weights in sensitivity.token_weights.values()), key=sum)
    enough = next((count for count, total in enumerate(accumulate(rows), 1) if total >= tokens), len(rows))
    return data.subset(range(enough))


def profile_of(data: CalibrationPass, measured: Sequence[Tensor]) -> Tensor:
    """Return the mean `measured` weight of each kind of token, so that one measurement can weigh any calibration.

    The profile is empty if the layer's rows have no kinds.
    """
    rows_per_image = len(measured[0]) // len(data.batches[0])
    kinds = []
    for number, weights in enumerate(measured):
        if (batch_kinds := _token_kinds(data, number, rows_per_image)) is None or len(batch_kinds) != len(weights):
            return torch.zeros(0)
        kinds.append(batch_kinds)
    every_kind, every_weight = torch.cat(kinds), torch.cat(list(measured)).float().cpu()
    counts = every_kind.bincount(minlength=0 if _is_images(data.batches[0]) else len(TOKEN_KINDS))
    sums = torch.zeros(len(counts)).index_add_(0, every_kind, every_weight)
    return torch.where(counts > 0, sums / counts, 1.0)


def token_weights(data: CalibrationPass, profiles: Mapping[nn.Module, Tensor]) -> RowWeights | None:
    """Weigh each token by its kind in each layer's profile. Return None if a profile is empty."""
    if not all(map(len, profiles.values())):
        return None
    numbers = range(len(data.batches))
    return {
        layer: [upload(profile[_token_kinds(data, number, len(profile))], data.device) for number in numbers]
        for layer, profile in profiles.items()
    }


def _token_kinds(data: CalibrationPass, number: int, rows_per_image: int) -> Tensor | None:
    """Return the kind of each row of a batch: for a patch, its position. A model with several streams has no kinds."""
    batch = data.batches[number]
    if _is_images(batch):
        return torch.arange(rows_per_image).repeat(len(batch))
    if not isinstance(batch, Tensor) and data.model.has_towers:
        return None
    kinds = torch.full((batch if isinstance(batch, Tensor) else batch["input_ids"]).shape, OTHER)
    kinds[:, -1], kinds[:, 0] = LAST, FIRST
    return (kinds.masked_fill(data.emphasis[number] > 1, ANSWER) if data.emphasis else kinds).flatten()


def upweight_attention_sink(weights: Tensor) -> Tensor:
    """Give more weight to each row's first token, the attention sink, whose key and value reach all the others."""
    return torch.cat([weights[:, :1] + SINK_SHARE * weights.sum(1, keepdim=True), weights[:, 1:]], 1)


def head_hessians(stream: Stream, attention: Any, producers: Sequence[nn.Module], closing: nn.Module) -> Tensor:
    """Return a Hessian for each head of the `producers`' outputs in turn, in the shape (heads, size, size).

    They come from the gradients of noise at the `closing` layer's output. Each token's gradient is normalised, or a
    few would dominate the sum.
    """
    outputs: dict[nn.Module, Tensor] = {}
    parts: list[Tensor] = []

    def at_producer(producer: nn.Module, args: Any, output: Tensor) -> Tensor:
        outputs[producer] = output.detach().requires_grad_()
        return outputs[producer].clone()  # Attention may write into it.

    def at_end(layer: nn.Module, args: Any, output: Tensor) -> None:
        generator = torch.Generator().manual_seed(stream.number)  # So it does not depend on which rank has the batch.
        noise = upload(torch.randn(output.shape, generator=generator), output.device).to(output.dtype)
        gradients = torch.autograd.grad(output, [outputs.pop(producer) for producer in producers], noise)
        rows = torch.cat([nn.functional.normalize(part.flatten(0, -2).float(), dim=1) for part in gradients], 1)
        by_head = rows.unflatten(1, (-1, attention.head_dim)).transpose(0, 1)
        with torch.autocast("cpu", enabled=False):
            parts.append(by_head.mT @ by_head)
        raise StopForward

    with (
        replaced_forwards([(attention, torch.enable_grad()(attention.forward))]),
        forward_hooks(producers, at_producer),
        closing.register_forward_hook(at_end),
    ):
        total = len(stream.all_batches)
        count = min(total, math.ceil(HESSIAN_TOKENS / torch.as_tensor(stream.all_batches[0]).numel()))
        for batch in _spread_over(stream, count):
            stream.run_block(batch)
    size, device = attention.head_dim, stream.device
    heads = sum(len(weight_of(producer)) for producer in producers) // size
    return stream.ranks.summed(torch.stack(parts).sum(0) if parts else torch.zeros(heads, size, size, device=device))


def _spread_over(stream: Stream, count: int) -> range:
    """Return this rank's share of so many batches, evenly spread over its own."""
    own = len(stream.ranks.share(count))
    return range(0, len(stream), math.ceil(len(stream) / own)) if own else range(0)
