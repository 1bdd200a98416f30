"""Saving a pruned model in the most widely loadable form, and proving that it loads."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch

from prunelab.errors import InputError, RunError
from prunelab.files import Json, read_json, write_json
from prunelab.models.channels import resizing, with_cuts
from prunelab.models.devices import HOST
from prunelab.models.export import write_record
from prunelab.models.image import ImageModel, load_image_model
from prunelab.models.language import LanguageModel, load_language_model, load_skeleton
from prunelab.models.latency import stock_kernels
from prunelab.models.resized import compact
from prunelab.models.source import Source
from prunelab.models.structure import weight_of

Model = ImageModel | LanguageModel
WIDTH_KEYS = ("intermediate_size", "ffn_dim", "n_inner")


def save_pruned(model: Model, folder: Path, record: Json, *, resized: bool, pad: bool, trust: bool) -> Json:
    """Returns `record` with the saved widths, and whether only `load_pruned` can open the folder."""
    source = Source(str(folder), folder, "", trust_remote_code=trust)
    model.save(folder)
    record = record | {"needs_load_pruned": False}
    if resized:
        record |= _fit_config(model, source, pad=pad)
    write_record(folder, record)
    _check_reload(model, source)
    return record


def _fit_config(model: Model, source: Source, *, pad: bool) -> Json:
    path, widths = source.path / "config.json", [group.width for group in model.groups]
    original = read_json(path)
    full = _widths_of(source)
    fits: list[tuple[list[int], Json]] = [(full, original)]
    for config in _narrower_configs(original, model):
        write_json(path, config)
        with suppress(InputError):  # the library may refuse the value
            found = _widths_of(source)
            if all(offered >= needed for offered, needed in zip(found, widths, strict=True)):
                fits.append((found, config))
    nearest, config = min(fits, key=lambda fit: sum(fit[0]))
    is_stock = pad or nearest == widths
    if nearest != widths:
        with with_cuts(model.groups, resizing(model.groups, nearest)):
            model.save(source.path)
    write_json(path, config)
    if not is_stock:
        compact(source.path)
    return {"needs_load_pruned": not is_stock, "widths": nearest if is_stock else widths, "stock_widths": nearest}


def _widths_of(source: Source) -> list[int]:
    skeleton = load_image_model(source, weights=False) if source.is_image else load_skeleton(source)
    return [group.width for group in skeleton.groups]


def _narrower_configs(config: Json, model: Model) -> Iterator[Json]:
    widest = max(group.width for group in model.groups)
    ratio = max(group.width / len(weight_of(group.consumer)) for group in model.groups)
    yield from (config | {key: widest} for key in WIDTH_KEYS if key in config)
    # The libraries floor hidden size × ratio, hence the hair above it. A fused gate and up layer counts twice.
    exact = [each if each.is_integer() else each + 1e-9 for each in (ratio, 2 * ratio)]
    if "pretrained_cfg" in config:
        yield from (config | {"model_args": config.get("model_args", {}) | {"mlp_ratio": each}} for each in exact)
    elif isinstance(config.get("mlp_ratio"), int):  # Dinov2 takes only whole multiples of the hidden size
        yield from (config | {"mlp_ratio": each} for each in range(math.ceil(ratio), config["mlp_ratio"]))
    elif "mlp_ratio" in config:
        yield config | {"mlp_ratio": exact[0]}


@torch.no_grad()
def _check_reload(model: Model, source: Source) -> None:
    dtype = next(model.module.parameters()).dtype
    again = load_image_model(source).ready(HOST, dtype) if source.is_image else load_language_model(source, dtype)
    ours, theirs = model.module.state_dict(), again.module.state_dict()
    same_shapes = all(name in theirs and theirs[name].shape == each.shape for name, each in ours.items())
    if same_shapes:
        agrees = all(torch.equal(each.cpu(), theirs[name]) for name, each in ours.items())
    else:  # it was padded
        expected, got = (each.logits(model.example).float().cpu() for each in (model, again))
        agrees = bool((got - expected).abs().max() <= 0.02 * expected.abs().max())
    if not agrees:
        raise RunError("The saved model does not load back as it was, so it was not kept. Please report this.")


def save_onnx(model: ImageModel, path: Path) -> None:
    """With a free batch size, and checked against torch in onnxruntime."""
    import onnxruntime

    class Logits(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.inner = model.module

        def forward(self, pixels: torch.Tensor) -> torch.Tensor:
            return model.logits(pixels)

    pixels = torch.randn(3, *model.example.shape[1:], generator=torch.Generator().manual_seed(0))
    with stock_kernels(model.module), torch.no_grad():
        names: Json = {"input_names": ["pixels"], "output_names": ["logits"]}
        program = torch.onnx.export(
            Logits().eval(), (pixels[:2],), dynamic_shapes=({0: "batch"},), verbose=False, **names
        )
        assert program is not None
        program.save(path)
        expected = model.logits(pixels)
    (got,) = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(
        None, {"pixels": pixels.numpy()}
    )
    if (torch.from_numpy(got) - expected).abs().max() > 1e-3 * max(1.0, float(expected.abs().max())):
        raise RunError("onnxruntime's outputs differ from torch's, so nothing was exported. Try without --onnx.")
