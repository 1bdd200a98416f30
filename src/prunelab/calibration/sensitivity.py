"""How much the model's outputs depend on a layer's, token by token and direction by direction. It needs no labels."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from prunelab.calibration.gradients import row_parts
from prunelab.calibration.rows import stream_rows
from prunelab.calibration.streams import CalibrationPass
from prunelab.hardware.devices import storage_for, upload
from prunelab.hardware.kernels import matmul
from prunelab.hardware.offload import Parked
from prunelab.models.kinds.language import LanguageModel
from prunelab.models.placement import whole_on

EVEN_SHARE = 0.1  # of the weight, spread over all tokens and directions alike, since gradients are local
RANKING_ROWS = 16_000
SAMPLE_ROWS = 8  # tokens for each channel of a language model's stream
SAMPLE_IMAGES = 512  # of a calibration with more than twice as many


@dataclass(frozen=True)
class Sensitivity:
    token_weights: dict[nn.Module, list[Tensor]]  # by batch; their mean is 1
    products: dict[nn.Module, Parked]  # of the gradients with themselves

    def metric(self, module: nn.Module) -> Tensor:
        """R, where an error e in this module's output costs ‖eR‖²."""
        product = self.products[module].fetched().cpu().double()
        product.diagonal().add_(EVEN_SHARE * product.diagonal().mean() + 1e-30)
        return torch.linalg.cholesky(product)


def sensitivity(
    data: CalibrationPass, modules: Sequence[nn.Module], layers: Sequence[nn.Module] | None = None
) -> Sensitivity:
    """From the gradient of a random projection of the outputs. `layers` say how each module's output makes rows.

    The backward passes cost as much as all the rest of a step, so they take a sample of text, or of many images.
    """
    if isinstance(data.model, LanguageModel):
        return _on_some_text(data, modules, layers or modules)
    if isinstance(data.batches[0], Tensor) and sum(map(len, data.batches)) > 2 * SAMPLE_IMAGES:
        return _on_some_images(data, modules, layers or modules)
    return _measured(data, modules, layers or modules)


def _on_some_images(data: CalibrationPass, modules: Sequence[nn.Module], layers: Sequence[nn.Module]) -> Sensitivity:
    """A token outside the sample weighs what those in its place do there on average."""
    *full, last = data.batches  # which may be shorter, so it is measured too
    size = len(data.batches[0])
    sample = full[: max(1, SAMPLE_IMAGES // size)]
    found = _measured(replace(data, batches=[*sample, last]), modules, layers)

    def extended(measured: list[Tensor]) -> list[Tensor]:
        mean = torch.stack(measured[: len(sample) or 1]).mean(0)
        if len(mean) % size == 0:  # else the layer reads no image, as one that makes a bias for positions
            mean = mean.view(size, -1).mean(0).repeat(size)
        return [*measured[:-1], *[mean] * (len(full) - len(sample)), measured[-1]]

    return replace(found, token_weights={module: extended(own) for module, own in found.token_weights.items()})


def _on_some_text(data: CalibrationPass, modules: Sequence[nn.Module], layers: Sequence[nn.Module]) -> Sensitivity:
    enough = SAMPLE_ROWS * next(data.model.module.get_input_embeddings().parameters()).shape[1]
    every = max(1, sum(batch.numel() for batch in data.batches) // enough)
    found = _measured(replace(data, batches=data.batches[::every], emphasis=data.emphasis[::every]), modules, layers)
    marks = [each.flatten() > 1 for each in data.emphasis] or [
        torch.zeros(each.numel(), dtype=torch.bool) for each in data.batches
    ]
    marks = [upload(each, data.device) for each in marks]
    weights = {module: _extended(own, marks, every) for module, own in found.token_weights.items()}
    return replace(found, token_weights=weights)


def _extended(sample: list[Tensor], is_answer: list[Tensor], every: int) -> list[Tensor]:
    """A token outside the sample weighs what its like do there on average: those of answers, or the others."""
    if every == 1:
        return sample
    weights, marks = torch.cat(sample), torch.cat(is_answer[::every])
    answer, other = ((weights * each).sum() / each.sum().clamp(min=1) for each in (marks, ~marks))
    return [
        torch.where(own, answer, other) if number % every else sample[number // every]
        for number, own in enumerate(is_answer)
    ]


def _measured(data: CalibrationPass, modules: Sequence[nn.Module], layers: Sequence[nn.Module]) -> Sensitivity:
    weights: dict[nn.Module, list[Tensor]] = {module: [] for module in modules}
    products: dict[nn.Module, Parked] = {}
    layer_of, exposed = dict(zip(modules, layers, strict=True)), dict[nn.Module, torch.Size]()
    start = torch.zeros((), device=data.device, requires_grad=True)

    def add(module: nn.Module, gradient: Tensor) -> None:
        rows = stream_rows(layer_of[module], gradient)
        weights[module].append(rows.norm(dim=1))
        product = matmul(rows.T.contiguous(), rows)
        if module in products:
            total = products[module].fetched()
            products[module] = Parked(total.add_(product.to(total.device)))
        else:
            products[module] = Parked(product.to(storage_for(len(modules) * product.nbytes, data.device)))

    def expose(module: nn.Module, args: Any, output: Any) -> Any:
        first = (output if isinstance(output, Tensor) else output[0]) + start
        if module not in exposed:  # a block is computed anew in the backward pass
            exposed[module] = first.shape
            if first.requires_grad:  # some models run their first rounds without gradients
                first.register_hook(partial(add, module))
        return first.clone() if isinstance(output, Tensor) else (first.clone(), *output[1:])

    with ExitStack() as hooks, whole_on(data.model, data.device, recompute=True), torch.enable_grad():
        for module in modules:
            hooks.enter_context(module.register_forward_hook(expose))
        generator = torch.Generator(data.device).manual_seed(0)
        for number, batch in enumerate(data.batches):
            data.before_batch()
            outputs = data.model.logits(batch)
            direction = _random_direction(outputs.detach(), generator, is_vector=data.model.output == "vector")
            if data.emphasis:
                direction *= upload(data.emphasis[number], data.device)[..., None]
            if outputs.requires_grad:
                torch.autograd.grad(outputs, start, direction, allow_unused=True)
            for module in [module for module in modules if len(weights[module]) == number]:  # the head does not read it
                add(module, torch.zeros(exposed[module], device=data.device))
            del outputs, direction
            exposed.clear()
    means = {module: torch.cat(each).mean().clamp(min=1e-30) for module, each in weights.items()}
    scaled = {
        module: [EVEN_SHARE + (1 - EVEN_SHARE) * part / means[module] for part in each]
        for module, each in weights.items()
    }
    return Sensitivity(scaled, products)


def _random_direction(outputs: Tensor, generator: torch.Generator, *, is_vector: bool) -> Tensor:
    if is_vector:
        return torch.empty_like(outputs).normal_(generator=generator)
    rows = outputs.flatten(0, -2)
    direction = torch.empty_like(rows)
    for part in row_parts(len(rows)) if outputs.dim() > 2 else [slice(None)]:
        # Softened, so that the likely alternatives to a confident answer count too.
        likely = (rows[part].float() / 4).softmax(-1)
        noise = likely.sqrt() * torch.empty_like(likely).normal_(generator=generator)
        direction[part] = noise - likely * noise.sum(-1, keepdim=True)
    return direction.view_as(outputs)


def ranking_part(data: CalibrationPass, sensitive: Sensitivity, tokens: int = RANKING_ROWS) -> CalibrationPass:
    """The first batches, with enough tokens to rank units by."""
    rows = min(([len(part) for part in each] for each in sensitive.token_weights.values()), key=sum)
    enough = next((count for count, total in enumerate(accumulate(rows), 1) if total >= tokens), len(rows))
    return replace(data, batches=data.batches[:enough])
