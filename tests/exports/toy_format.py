"""A whole format: a signature, and then a safetensors file in which quantised weights are levels and scales."""

import torch
from safetensors.torch import load, save

from prunelab.exports.base import Export, mismatch
from prunelab.formats import Format, QuantScheme
from prunelab.results.prune import RuntimeCheck

TOY = Format(
    "toy",
    f"{__name__}:ToyExport",
    "the toy runtime",
    "It opens with `read`.",
    tasks=("language",),
    timing=None,
    ending=".toy",
    signature=b"TOY",
    schemes=(QuantScheme("T5", -16, 15, 16, 5, has_signed_steps=False),),
    width_multiple=16,
)


def read(path):
    stored = load(path.read_bytes().removeprefix(TOY.signature))
    weights = {name: tensor for name, tensor in stored.items() if "/" not in name}
    for name in (name.removesuffix("/levels") for name in stored if name.endswith("/levels")):
        weights[name] = stored[f"{name}/levels"] * stored[f"{name}/scales"][..., 0].float().repeat_interleave(16, 1)
    return weights


class ToyExport(Export):
    def write(self, model, path, dtype, record):
        tensors = {name: each.detach() for name, each in model.module.named_parameters() if name not in model.quantised}
        for name, weight in model.quantised.items():
            tensors |= {f"{name}/levels": weight.levels, f"{name}/scales": weight.scales}
        path.write_bytes(self.format.signature + save(tensors))

    def verify(self, model, path, setup):
        weights = read(path)
        if not all(torch.equal(weights[name], each) for name, each in model.module.named_parameters()):
            raise mismatch(self.format.name)
        return RuntimeCheck(runtime=self.format.runtime)
