"""An image model, a text classifier or an embedder as ONNX, with a free batch size and length."""

import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from prunelab.errors import InputError, RunError
from prunelab.exports.base import Export, PlannedChanges, RuntimeSetup, mismatch, require_outputs
from prunelab.exports.in_torch import example_rates
from prunelab.exports.onnx import tokenizer
from prunelab.exports.onnx.int8 import integer_layers
from prunelab.files import Json, scratch_dir
from prunelab.hardware.devices import HOST, is_out_of_memory
from prunelab.hardware.timing import stock_kernels
from prunelab.models.base import Model
from prunelab.models.inputs import Input, map_tensors, to_device
from prunelab.models.kinds.encoders import Embedder
from prunelab.models.kinds.multi_input import EXAMPLE_TEXT, MultiInputModel
from prunelab.models.placement import moved_to
from prunelab.progress import SILENT, Progress
from prunelab.results.prune import RuntimeCheck, Speed

MAX_INT8_ERROR = 0.3  # of the outputs' size: a rounding that falls otherwise in one layer spreads to the later ones
MAX_CHECKED_TOKENS = 1200  # past the usual windows of local attention, and still quick on a CPU
_ORIGINAL_FILES = WeakKeyDictionary[Model, tempfile.TemporaryDirectory[str]]()  # Each is deleted with its model.


class OnnxExport(Export):
    def check(self, model: Model, planned: PlannedChanges, progress: Progress = SILENT) -> list[str]:
        notes = super().check(model, planned)
        if not isinstance(model, MultiInputModel):
            _original_file(model)
            return notes
        tokenizer.check(model)
        texts = _shortest_and_longest(model)
        run = opened(_original_file(model))
        try:
            with moved_to(model.module, HOST):
                _require_every_length(model, run, texts)
        except RunError as error:
            raise InputError(
                f"As ONNX, {type(model.module).__name__} is right only for texts of some lengths, since its code takes "
                "another path for others. Export it as safetensors."
            ) from error
        return notes

    def write(self, model: Model, path: Path, dtype: torch.dtype, record: Json) -> None:
        write_file(model, path)
        # The config, the tokenizer and the processor are what it takes to prepare an input and to name a class.
        if path.with_name("config.json").exists():  # A safetensors export lies beside it, with the source's own.
            if isinstance(model, MultiInputModel) and tokenizer.differs_from_source(model):
                tokenizer.write(model, path.with_name(tokenizer.OWN_FOLDER))
            return
        model.save_config(path.parent)
        if processor := getattr(model, "processor", None):
            processor.save_pretrained(path.parent)
        if isinstance(model, MultiInputModel):
            tokenizer.write(model, path.parent)

    def verify(self, model: Model, path: Path, setup: RuntimeSetup) -> RuntimeCheck:
        run, notes = opened(path), []
        if not model.quantised:
            require_outputs("onnx", model, run, _with_padding(model.examples))
            if isinstance(model, MultiInputModel):
                _require_every_length(model, run, _shortest_and_longest(model))
        batches = _batches(model, setup)
        expected, got = (torch.cat([forward(batch) for batch in batches]) for forward in (model.logits, run))
        error = float((got - expected).norm() / expected.norm().clamp(min=1e-30))
        if not error <= MAX_INT8_ERROR:
            raise mismatch("onnx")
        if path.with_name(tokenizer.OWN_FOLDER).exists():
            notes.append(f"For {path.name}, use the tokenizer in {tokenizer.OWN_FOLDER}/ and not the one beside it.")
        return RuntimeCheck(runtime="onnxruntime", relative_error=error, notes=notes)

    @torch.no_grad()
    def speeds(self, original: Callable[[], Model], model: Model, path: Path, setup: RuntimeSetup) -> list[Speed]:
        """Time the file on the CPU, beside the original model in float32."""
        counted = "texts" if isinstance(model, MultiInputModel) else "images"
        reference = original()
        before = partial(example_rates, counted, opened(_original_file(reference)), _batches(reference, setup), HOST)
        after = partial(example_rates, counted, opened(path), _batches(model, setup), HOST)
        return setup.compare(before, after)


def _shortest_and_longest(model: MultiInputModel) -> list[Input]:
    """Return texts of both lengths, since a graph holds only the path that the model's code took when it was traced."""
    try:
        rows = model.encoded(["a", " ".join([EXAMPLE_TEXT] * (MAX_CHECKED_TOKENS // 8))])
    except InputError as error:
        raise InputError(f"An ONNX file would be wrong for long texts. {error}") from error

    def cut(row: Tensor) -> Tensor:
        return torch.cat([row[:-1][: MAX_CHECKED_TOKENS - 1], row[-1:]])[None]  # with its closing token

    return [map_tensors(row, cut) for row in rows]


@torch.no_grad()
def _require_every_length(model: Model, run: Callable[[Input], Tensor], texts: Sequence[Input]) -> None:
    from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

    try:
        for text in texts:
            require_outputs("onnx", model, run, text)
    except (Fail, InvalidArgument, RuntimeException) as error:
        raise mismatch("onnx") from error


def _original_file(original: Model) -> Path:
    """Write the original model once, which shows before any work that torch can. The file is timed later."""
    folder = _ORIGINAL_FILES.get(original)
    if folder is None or not Path(folder.name).is_dir():  # The scratch folder is deleted when its run ends.
        folder = tempfile.TemporaryDirectory(dir=scratch_dir())
        with moved_to(original.module, HOST):
            write_file(original, Path(folder.name, "model.onnx"))
        _ORIGINAL_FILES[original] = folder
    return Path(folder.name, "model.onnx")


def _named(inputs: Input) -> dict[str, Tensor]:
    if isinstance(inputs, Tensor):
        return {"pixels": inputs}
    return {"input_ids": inputs["input_ids"], "attention_mask": torch.ones_like(inputs["input_ids"])} | inputs


@torch.no_grad()
def write_file(model: Model, path: Path) -> None:
    from onnxscript import optimizer

    examples = _named(model.examples if isinstance(model, MultiInputModel) else torch.cat([model.example] * 2))

    class Graph(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.inner = model.module

        def forward(self, given: list[Tensor]) -> Tensor:
            return model.logits(given[0] if "pixels" in examples else dict(zip(examples, given, strict=True)))

    axes = {0: "batch"} if "pixels" in examples else {0: "batch", 1: "tokens"}
    options: Json = {"input_names": list(examples), "dynamic_shapes": ([axes] * len(examples),), "verbose": False}
    options["output_names"] = ["embeddings" if isinstance(model, Embedder) else "logits"]
    try:
        with stock_kernels(model.module), integer_layers(model):
            program = torch.onnx.export(Graph().eval(), (list(examples.values()),), optimize=False, **options)
    except torch.onnx.OnnxExporterError as error:
        if is_out_of_memory(error):
            raise
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        name = type(model.module).__name__
        raise InputError(f"torch cannot write {name} as ONNX ({cause}). Export it as safetensors.") from error
    assert program is not None
    optimizer.optimize_ir(program.model, should_fold=_keeps_integers)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # They hold stack traces, with the paths of this machine.
    program.save(path)


def _keeps_integers(node: Any) -> bool | None:
    """Refuse to fold a quantised weight, which would save it as floats. None leaves the choice to the library."""
    return False if node.op_type == "Cast" and str(node.inputs[0].dtype) == "INT8" else None


def opened(path: Path) -> Callable[[Input], Tensor]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # It would slow what is timed next.
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def run(inputs: Input) -> Tensor:
        return torch.from_numpy(session.run(None, {name: x.numpy() for name, x in _named(inputs).items()})[0])

    return run


def _with_padding(inputs: Input) -> Input:
    """Mask some tokens, since the graph was traced without padding and must not rely on that."""
    if isinstance(inputs, Tensor):
        return inputs
    padded = _named(inputs)
    padded["attention_mask"][-1, -2:] = 0
    return padded


def _batches(model: Model, setup: RuntimeSetup) -> list[Input]:
    return [to_device(batch, HOST) for batch in setup.batches(model)]
