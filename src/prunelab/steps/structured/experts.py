"""Step `experts`: remove experts of an MoE model with their rows of the router, and refit those that stay."""

import torch
from torch import Tensor

from prunelab.calibration.replay import require_replay
from prunelab.errors import InputError
from prunelab.models.base import Model
from prunelab.models.configs import Edits, settings_named, shapes_of
from prunelab.results.prune import StepResult
from prunelab.specs.steps import ExpertsSpec
from prunelab.steps.base import Scope, Step
from prunelab.steps.structured.moe import Routed, cut_moe_layers
from prunelab.steps.structured.scorers import random_scores
from prunelab.structure.cuts import installed, resized
from prunelab.structure.experts import COUNTS_EXPERTS, MoELayer, router_groups
from prunelab.structure.layers import suppress_failure


def expert_scores(layer: MoELayer, tokens: Routed, method: str) -> Tensor:
    """Score each expert by gate × the norm of its output.

    `reap` takes the mean over the tokens routed there (Lasby et al., 2025). The other methods take the sum of squares,
    which is what the expert explains of the layer's output.
    """
    scores = tokens.gates.new_zeros(layer.count)
    for expert, _, gates, channels in tokens.by_expert(layer):
        added = gates[:, 0] * layer.output(expert, channels).float().norm(dim=1)
        scores[expert] = added.mean() if method == "reap" else added.square().sum()
    return scores.cpu()


class ExpertsStep(Step[ExpertsSpec]):
    def check(self, model: Model, earlier: set[str]) -> Scope:
        layers, name = model.moe_layers, type(model.module).__name__
        if len({layer.count for layer in layers}) != 1:
            raise InputError(f"{name} has no mixture of experts in a form that can be cut. Try --structure channels.")
        if self.spec.reads_data:
            require_replay(model, list(model.blocks.values()), "Use --method random, with --repair none.")
        count = self._count(model)
        if _config_edits(model, count) is None or not _runs_with(model, count):
            raise InputError(
                f"{name} does not run with {count} of its {layers[0].count} experts. Try a lower sparsity."
            )
        return Scope(model.tensor_names([module for layer in layers for module, _, _ in layer.tensors_by_expert()]))

    def memory(self, model: Model, tensors: set[str]) -> dict[str, int]:
        return {"disk": sum(layer.weight.nbytes for layer in model.moe_layers)} if self.spec.refits else {}

    def apply(self, model: Model, tensors: set[str]) -> StepResult:
        spec, before, count = self.spec, model.moe_layers[0].count, self._count(model)
        edits = _config_edits(model, count)
        assert edits is not None

        def select(layer: MoELayer, tokens: Routed | None) -> Tensor:
            if tokens is None or spec.method == "random":
                return _best_experts(model, random_scores(self.inputs.seed, layer, before), count)
            return _best_experts(model, expert_scores(layer, tokens, spec.method), count)

        cut_moe_layers(
            model, self.inputs, select, MoELayer.without_experts, reads_data=spec.reads_data, refits=spec.refits
        )
        model.edit_config(edits)
        summary = f"{before - count} of the {before} experts in each MoE layer were removed, by {spec.method}."
        return self.result(summary, sparsity=1 - count / before)

    def _count(self, model: Model) -> int:
        """Return how many experts each layer keeps."""
        groups, before, sparsity = router_groups(model.module), model.moe_layers[0].count, self.spec.sparsity or 0
        count = groups * max(1, round((1 - sparsity) * before / groups))
        if sparsity and count == before:
            raise InputError(
                f"A sparsity of {sparsity:g} removes none of the {before} experts. Give at least {groups / before:.3g}."
            )
        return count


def _best_experts(model: Model, scores: Tensor, count: int) -> Tensor:
    """Return the `count` experts with the highest scores, as many from each of the router's groups."""
    groups = router_groups(model.module)
    best = scores.view(groups, -1).argsort(descending=True, stable=True)[:, : count // groups]
    return torch.arange(len(scores)).view(groups, -1).gather(1, best).flatten().sort().values


def _config_edits(model: Model, count: int) -> Edits | None:
    """Return the edits for this many experts, or None unless the config then builds the tensors that a cut leaves."""
    names = {module: name for name, module in model.module.named_modules()}
    tables = (model.stock_config(), model.edited_settings())
    settings = [setting for table in tables for setting in settings_named(table, COUNTS_EXPERTS)]
    edits: Edits = {key: count for key, value in settings if value == model.moe_layers[0].count}
    wanted = shapes_of(model.built({}))
    for layer in model.moe_layers:
        for module, name, axis in layer.tensors_by_expert():
            if shape := wanted.get(key := f"{names[module]}.{name}"):
                wanted[key] = resized(shape, axis, count)
    with suppress_failure():  # The library may refuse the value.
        return edits if shapes_of(model.built(edits)) == wanted else None
    return None


@torch.no_grad()
def _runs_with(model: Model, count: int) -> bool:
    """Try a cut of one layer, which fails if each token is sent to more experts than are left, for example."""
    layer = model.moe_layers[0]
    kept = _best_experts(model, torch.zeros(layer.count), count)
    with suppress_failure(RuntimeError, IndexError, ValueError), installed(layer.without_experts(kept)):
        return bool(model.traced_pass().isfinite().all())
    return False
