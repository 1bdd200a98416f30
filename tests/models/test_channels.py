import pytest
import timm
import torch

import prunelab
from prunelab.exports.base import export
from prunelab.exports.safetensors import shapes
from prunelab.files import read_json
from prunelab.models.kinds.image import wrap_image_model
from prunelab.steps.structured.scorers import gated
from prunelab.structure.cuts import Cut, apply_cuts, with_cuts
from prunelab.structure.layers import parameter_count
from tests import tiny

LANGUAGES = ["llama", "qwen3", "phi3", "gemma3_text", "opt", "gpt2"]
GROUPS = dict.fromkeys(tiny.IMAGE_FAMILIES, 3) | {"timm-convnext": 4, "timm-resnet": 5, "timm-bottleneck": 8}
GROUPS |= dict.fromkeys(LANGUAGES, 2)


def model_and_input(family):
    if family in LANGUAGES:
        return tiny.language_model(family), tiny.tokens()
    return (model := tiny.image_model(family)), tiny.pixels(model, 4)


def random_cuts(model, shares):
    generator = torch.Generator().manual_seed(0)
    return [
        Cut(
            torch.randperm(group.width, generator=generator)[: int(group.width * shares[place % len(shares)])]
            .sort()
            .values
        )
        for place, group in enumerate(model.groups)
    ]


@pytest.mark.parametrize("family", GROUPS)
def test_cutting_channels_equals_masking_them_and_can_be_undone(family):
    model, inputs = model_and_input(family)
    dense, cuts, size = model.logits(inputs), random_cuts(model, [0.5, 0.75]), parameter_count(model.module)
    masks = [
        torch.zeros(1, group.width).index_fill_(1, cut.kept, 1) for group, cut in zip(model.groups, cuts, strict=True)
    ]
    with gated(model.groups, lambda index, _: masks[index]):
        masked = model.logits(inputs)
    with with_cuts(model.groups, cuts):
        torch.testing.assert_close(model.logits(inputs), masked, atol=1e-4, rtol=1e-4)
        assert parameter_count(model.module) < size
    assert len(model.groups) == GROUPS[family]
    assert torch.equal(model.logits(inputs), dense)
    assert not torch.allclose(dense, masked)


def test_channels_that_a_norm_couples_are_refused():
    model = wrap_image_model(timm.create_model("vit_tiny_patch16_224", scale_mlp_norm=True, **tiny.VIT))
    model.example = torch.randn(1, 3, 16, 16)
    with pytest.raises(prunelab.InputError, match="no channels that can be removed alone"):
        model.require_channels()


def exported(family, folder, shares, pad=False, formats=("safetensors",)):
    model, inputs = model_and_input(family)
    apply_cuts(model.groups, random_cuts(model, shares))
    if pad:
        shapes.pad(model, torch.float32)
    export(model, formats, folder, torch.float32, {})
    return model, inputs, read_json(folder / "prunelab.json")


def logits(module, inputs):
    return getattr(output := module.eval()(inputs), "logits", output)


@pytest.mark.parametrize("family", GROUPS)
def test_uneven_widths_reload_with_load_pruned(family, tmp_path):
    model, inputs, record = exported(family, tmp_path, [0.25, 0.625])
    loaded = prunelab.load_pruned(tmp_path)
    torch.testing.assert_close(logits(loaded, inputs), model.logits(inputs), atol=1e-5, rtol=1e-5)
    assert (record["needs_load_pruned"], parameter_count(loaded)) == (True, parameter_count(model.module))
    assert not (tmp_path / "model.safetensors").exists()


@pytest.mark.parametrize(
    ("family", "share", "pad"),
    [(name, 0.375, False) for name in ("timm-vit", "timm-deit", "timm-swin", "timm-swiglu", "vit", "swin", *LANGUAGES)]
    + [("dinov2", 0.5, False), ("dinov2", 0.3, True), ("dinov2-swiglu", 0.3, True)],
)
def test_uniform_widths_open_with_the_stock_library(family, share, pad, tmp_path):
    import transformers

    model, inputs, record = exported(family, tmp_path, [share], pad)
    auto = transformers.AutoModelForCausalLM if family in LANGUAGES else transformers.AutoModelForImageClassification
    stock = (
        timm.create_model(f"local-dir:{tmp_path}", pretrained=True)
        if "timm" in family
        else auto.from_pretrained(tmp_path)
    )
    torch.testing.assert_close(logits(stock, inputs), model.logits(inputs), atol=1e-4, rtol=1e-4)
    assert not record["needs_load_pruned"]
    assert parameter_count(stock) < parameter_count(model_and_input(family)[0].module)


def test_dinov2_takes_only_whole_multiples(tmp_path):
    record = exported("dinov2", tmp_path, [0.3])[2]
    assert (record["needs_load_pruned"], record["widths"], record["stock_widths"]) == (True, [19] * 3, [32] * 3)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["timm-vit", "dinov2"])
def test_onnx_agrees_with_torch_at_another_batch_size(family, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, inputs, _ = exported(family, tmp_path, [0.25, 0.5], formats=("safetensors", "onnx"))
    (got,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"pixels": inputs.numpy()})
    torch.testing.assert_close(torch.from_numpy(got), model.logits(inputs), atol=1e-4, rtol=1e-4)
