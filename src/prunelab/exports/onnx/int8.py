"""Quantised layers as ONNX's own operators, with our integers as their weights."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from prunelab.models.base import Model
from prunelab.quantisation.inputs import Int8Linear
from prunelab.structure.layers import replaced_forwards


def _product(layer: Any, x: Tensor) -> Tensor:
    """Multiply in the form that onnxruntime fuses into one integer kernel."""
    ops = torch.onnx.ops
    rounded, step, zero = ops.symbolic_multi_out(
        "DynamicQuantizeLinear", [x], dtypes=[torch.uint8, torch.float32, torch.uint8], shapes=[x.shape, [], []]
    )
    shape = (*x.shape[:-1], layer.out_features)
    sums = ops.symbolic("MatMulInteger", [rounded, layer.int8_levels, zero], dtype=torch.int32, shape=shape)
    output = sums.float() * (step * layer.int8_steps)
    return output if layer.bias is None else output + layer.bias


def _lookup(layer: Any, x: Tensor) -> Tensor:
    return functional.embedding(x, layer.int8_levels).float() * functional.embedding(x, layer.int8_steps)


def _in_float(layer: Any, x: Tensor) -> Tensor:
    """Apply the layer in floats. onnxruntime computes the weight once, as it loads."""
    weight = layer.int8_levels.float() * layer.int8_steps
    product = layer._conv_forward if isinstance(layer, nn.Conv2d) else functional.linear
    return product(x, weight, layer.bias)


@contextmanager
def integer_layers(model: Model) -> Iterator[None]:
    """Give each quantised layer its integers as buffers, and a forward pass that reads them."""
    with ExitStack() as undo:
        for name, weight in model.quantised.items():
            layer: Any = model.module.get_submodule(name.removesuffix(".weight"))
            levels = weight.levels.view(layer.weight.shape)
            steps = weight.scales.flatten()
            forward = _lookup if isinstance(layer, nn.Embedding) else _in_float
            if isinstance(layer, Int8Linear):
                forward = _product
                levels = levels.T.contiguous()
            else:
                steps = steps.view(-1, *[1] * (levels.dim() - 1))
            for buffer, tensor in (("int8_levels", levels), ("int8_steps", steps)):
                layer.register_buffer(buffer, tensor)
                undo.callback(delattr, layer, buffer)
            undo.enter_context(replaced_forwards([(layer, partial(forward, layer))]))
        yield
