"""How near a pruned model's outputs are to the dense one's. It needs no labels."""

from torch import Tensor
from torch.nn import functional

from prunelab.models.base import Output


def distance(output: Output, dense: Tensor, pruned: Tensor) -> Tensor:
    """For each row: the KL divergence from the dense prediction, or the squared error beside the dense size."""
    if output == "vector":
        return (pruned - dense).square().sum(-1) / dense.square().sum(-1).mean().clamp(min=1e-30)
    return functional.kl_div(pruned.log_softmax(-1), dense.log_softmax(-1), reduction="none", log_target=True).sum(-1)


def agreement(output: Output, dense: Tensor, pruned: Tensor) -> Tensor:
    """For each row: whether the top prediction is the same, or the cosine between the two embeddings."""
    if output == "vector":
        return functional.cosine_similarity(dense, pruned, dim=-1)
    return (dense.argmax(-1) == pruned.argmax(-1)).float()
