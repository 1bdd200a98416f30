"""Weights whose shapes the model's config cannot express."""

from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import nn

from prunelab.errors import InputError
from prunelab.models.channels import install, settle_sizes
from prunelab.models.source import Source

# Not model.safetensors: a stock loader must fail on it, not fill the mismatched layers at random.
RESIZED_WEIGHTS = "pruned.safetensors"


def save_resized(module: nn.Module, folder: Path) -> None:
    for stock in [*folder.glob("model*.safetensors"), *folder.glob("model.safetensors.index.json")]:
        stock.unlink()
    # A tied weight is stored once, under its first name.
    tensors = {id(tensor): (name, tensor) for name, tensor in reversed(module.state_dict(keep_vars=True).items())}
    save_file({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.values()}, folder / RESIZED_WEIGHTS)


def load_resized(module: nn.Module, source: Source) -> nn.Module:
    """Fill a freshly built dense model, shrinking its layers to the stored shapes."""
    stored, own = load_file(source.path / RESIZED_WEIGHTS), module.state_dict(keep_vars=True)
    filled = {id(own[name]) for name in stored if name in own}
    if strays := [name for name in stored if name not in own] + [n for n in own if id(own[n]) not in filled]:
        versions = ", ".join(f"{name} {version}" for name, version in source.record.get("versions", {}).items())
        raise InputError(f"The installed library names {strays[0]} differently from {source.name}. Install {versions}.")
    for name, tensor in stored.items():
        if tensor.shape == own[name].shape:
            own[name].detach().copy_(tensor)
        else:
            owner, _, attribute = name.rpartition(".")
            install([(module.get_submodule(owner), attribute, tensor.to(own[name].dtype))])
    settle_sizes(module)
    return module.eval()
