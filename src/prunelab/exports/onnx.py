"""An image model as ONNX, with a free batch size."""

import importlib.util
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from prunelab.errors import InputError
from prunelab.files import Json
from prunelab.models.base import Model
from prunelab.models.latency import stock_kernels

FILE = "model.onnx"


def check(model: Model, tensors: set[str]) -> list[str]:
    if not all(map(importlib.util.find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise InputError("--onnx needs its extra. Install it with `pip install onnx onnxscript onnxruntime`.")
    if model.dtype != torch.float32:
        raise InputError("--onnx exports in float32. Drop --dtype.")
    return []


def write(model: Model, draft: Path, dtype: torch.dtype, record: Json) -> None:
    class Logits(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.inner = model.module

        def forward(self, pixels: Tensor) -> Tensor:
            return model.logits(pixels)

    names: Json = {"input_names": ["pixels"], "output_names": ["logits"]}
    with stock_kernels(model.module):
        pixels = torch.cat([model.example] * 2)
        program = torch.onnx.export(Logits().eval(), (pixels,), dynamic_shapes=({0: "batch"},), verbose=False, **names)
    assert program is not None
    program.save(draft / FILE)


def open(model: Model, draft: Path) -> Callable[[Tensor], Tensor]:
    import onnxruntime

    session = onnxruntime.InferenceSession(draft / FILE, providers=["CPUExecutionProvider"])
    return lambda pixels: torch.from_numpy(session.run(None, {"pixels": pixels.numpy()})[0])
