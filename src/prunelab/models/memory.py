"""Models that a caller already holds in memory."""

import hashlib

import torch
from torch import nn


def fingerprint_of(module: nn.Module) -> str:
    hashed = hashlib.sha256(repr(getattr(module, "config", "")).encode())
    for name, tensor in module.state_dict().items():
        hashed.update(name.encode())
        hashed.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return hashed.hexdigest()[:16]
