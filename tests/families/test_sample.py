"""A quick sample of the sweep over all families, chosen for how they differ."""

import pytest

from tests.families.sweep import try_family

WHOLE, REFUSED = "whole", "refused"
SAMPLE = {
    "gpt_neox": [WHOLE, WHOLE, WHOLE],
    "deepseek_v3": [WHOLE, WHOLE, WHOLE],  # experts that are fused as they load
    "mixtral": [WHOLE, REFUSED, REFUSED],
    "llama4_text": [WHOLE, WHOLE, WHOLE],  # its router is a linear layer that returns a pair
    "gemma3": [WHOLE, WHOLE, WHOLE],  # with a vision tower
    "gemma3n_text": [REFUSED, REFUSED, WHOLE],  # its blocks share keys and values
    "musicgen": [REFUSED, REFUSED, REFUSED],
    "timm-vision_transformer": [WHOLE, WHOLE],
    "timm-resnet": [WHOLE, WHOLE],
}


@pytest.mark.parametrize("family", SAMPLE)
def test_a_whole_export_or_a_clear_refusal(family, tmp_path):
    outcomes = try_family(family, tmp_path / "model")
    assert [outcome for outcome, _ in outcomes.values()] == SAMPLE[family], outcomes
