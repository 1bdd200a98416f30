"""Slow, plain versions of the methods, written from the papers, with whole forward passes in place of replay."""

import math

import torch


def smallest(scores, count):
    order = scores.argsort(dim=-1, stable=True)[..., :count]
    return torch.zeros_like(scores, dtype=torch.bool).scatter(-1, order, True)


def wanda(weight, x, sparsity, pattern):
    scores = weight.abs() * x.norm(dim=0)
    if pattern:
        return weight * ~smallest(scores.unflatten(1, (-1, pattern[1])), pattern[1] - pattern[0]).flatten(1)
    return weight * ~smallest(scores, math.floor(weight.shape[1] * sparsity))


def sparsegpt(weight, x, sparsity, pattern):
    w, hessian = weight.double().clone(), x.double().T @ x.double()
    hessian += 0.01 * hessian.diag().mean() * torch.eye(len(hessian))
    u, removed = torch.linalg.cholesky(hessian.inverse(), upper=True), torch.zeros_like(w, dtype=torch.bool)
    for j in range(w.shape[1]):
        if j % (span := pattern[1] if pattern else 128) == 0:
            saliency = w[:, j : j + span] ** 2 / u.diag()[j : j + span] ** 2
            if pattern:
                removed[:, j : j + span] = smallest(saliency, pattern[1] - pattern[0])
            else:
                removed[:, j : j + span] = smallest(saliency.flatten(), int(saliency.numel() * sparsity)).view_as(
                    saliency
                )
        w[:, j:] -= (w[:, j] * removed[:, j] / u[j, j]).outer(u[j, j:])
    return (w * ~removed).float()


def prune(model, method, tokens, sparsity, pattern=None):
    for block in model.blocks.values():
        layers, inputs = [each for each in block.modules() if type(each).__name__ in ("Linear", "Conv1D")], {}
        hooks = [
            each.register_forward_pre_hook(lambda layer, args, seen=inputs: seen.update({layer: args[0]}))
            for each in layers
        ]
        model.logits(tokens)
        for layer, hook in zip(layers, hooks, strict=True):
            hook.remove()
            weight = layer.weight if isinstance(layer, torch.nn.Linear) else layer.weight.T
            weight.copy_(method(weight, inputs[layer].flatten(0, -2), sparsity, pattern))
