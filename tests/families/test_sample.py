"""A quick sample of the sweep over all families, chosen for how they differ."""

import pytest

from tests.families import gguf_sweep
from tests.families.sweep import try_family
from tests.gguf_files import needs_llama_cpp

WHOLE, REFUSED = "whole", "refused"
CHANNELS = ("sparsegpt", "reconstruct", "magnitude channels")
SAMPLE = {
    "gpt_neox": dict.fromkeys((*CHANNELS, "heads"), WHOLE),
    "deepseek_v3": dict.fromkeys((*CHANNELS, "heads", "blocks", "experts"), WHOLE),  # experts fused as they load
    "mixtral": dict.fromkeys((*CHANNELS, "experts"), WHOLE),
    "llama4_text": dict.fromkeys(CHANNELS, WHOLE) | {"experts": REFUSED},  # its router is a layer that returns a pair
    "gemma3": dict.fromkeys((*CHANNELS, "blocks", "vocabulary"), WHOLE),  # with a vision tower
    "gemma3n_text": dict(zip(CHANNELS, (REFUSED, REFUSED, WHOLE), strict=True)),  # its blocks share keys and values
    "musicgen": dict.fromkeys(CHANNELS, REFUSED),
    "timm-vision_transformer": dict.fromkeys(("reconstruct", "magnitude channels"), WHOLE),
    "timm-resnet": {"reconstruct": WHOLE, "magnitude channels": WHOLE, "tokens": REFUSED},
    "timm-pvt_v2": {"sublayers": WHOLE},  # its MLPs hold a depthwise convolution
    "timm-tnt": {"blocks": WHOLE},  # the head does not read its last block's first output
    "timm-selecsls": {"tokens": REFUSED},  # its blocks take lists
    "timm-pit": {"head channels": WHOLE},  # at random, its attention's outputs hardly vary
    "T5ForConditionalGeneration": {"heads": WHOLE, "blocks": WHOLE},  # its blocks share a bias
    "BertForMaskedLM": {"vocabulary": WHOLE},
    "SiglipModel": {"tokens": WHOLE, "head channels": WHOLE},
}


@pytest.mark.slow
@pytest.mark.parametrize("family", SAMPLE)
def test_a_whole_export_or_a_clear_refusal(family, tmp_path):
    outcomes = try_family(family, tmp_path / "model", SAMPLE[family])
    assert {name: outcome for name, (outcome, _) in outcomes.items()} == SAMPLE[family], outcomes


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.usefixtures("converter")
@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss", "granitemoehybrid", "qwen3_5_text"])
def test_a_converted_family_gives_its_logits_in_llama_cpp(family):
    outcome, said = gguf_sweep.try_family(family)
    assert outcome == "passed", said
