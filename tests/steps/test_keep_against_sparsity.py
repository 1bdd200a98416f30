"""`shrink` lists what each layer keeps, and `prune` gives a sparsity. At equal widths they must lose as little."""

import pytest
import torch

import prunelab
from prunelab.data.images.loading import load_images
from prunelab.models.kinds.image import load_image_model
from prunelab.models.source import locate


@torch.no_grad()
def kl_from(original, pruned):
    pixels = load_image_model(locate(original)).preprocess(load_images("digits").test.images())
    expected, got = (prunelab.load_pruned(folder)(pixels).log_softmax(-1) for folder in (original, pruned))
    return float((expected.exp() * (expected - got)).sum(-1).mean())


@pytest.mark.slow
@pytest.mark.parametrize(("step", "sparsity", "counts"), [("channels", 0.8, "widths"), ("heads", 0.5, "heads")])
def test_a_listed_cut_loses_no_more_than_a_sparsity(vit, step, sparsity, counts):
    spec = {"kind": "prune", "model": vit, "data": "digits", "device": "cpu", "calibration_size": 512, "test_size": 16}
    by_sparsity = prunelab.run(spec, steps=[{"step": step, "sparsity": sparsity}], out="by-sparsity")
    listed = prunelab.run(spec, steps=[{"step": step, "keep": by_sparsity["pruned"][counts]}], out="listed")
    assert listed["pruned"][counts] == by_sparsity["pruned"][counts]
    assert kl_from(vit, "listed") <= 1.05 * kl_from(vit, "by-sparsity")
