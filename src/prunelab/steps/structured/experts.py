"""Step `experts`: remove experts of a mixture with their rows of the router, and refit those that stay."""

import numpy as np
import torch
from torch import Tensor

from prunelab.calibration.streams import require_replay
from prunelab.errors import InputError
from prunelab.files import seed_from
from prunelab.hardware.devices import is_out_of_memory
from prunelab.models.base import Model
from prunelab.models.configs import Edits, settings_named, shapes_of
from prunelab.results.prune import StepResult
from prunelab.specs.steps import ExpertsSpec
from prunelab.steps.base import Scope, Step
from prunelab.steps.structured.moe import Routed, cut_in_order
from prunelab.structure.cuts import install, installed
from prunelab.structure.experts import COUNTS_EXPERTS, MoELayer, router_groups


def expert_scores(mixture: MoELayer, tokens: Routed, method: str) -> Tensor:
    """From gate × the output's norm: its sum of squares, which is what the expert explains of the mixture's output,
    or for `reap` its mean over the tokens routed there (Lasby et al., 2025)."""
    scores = tokens.gates.new_zeros(mixture.count)
    for expert, _, gates, channels in tokens.by_expert(mixture):
        added = gates[:, 0] * mixture.output(expert, channels).float().norm(dim=1)
        scores[expert] = added.mean() if method == "reap" else added.square().sum()
    return scores.cpu()


class ExpertsStep(Step[ExpertsSpec]):
    def check(self, model: Model, earlier: set[str]) -> Scope:
        mixtures, name = model.moe_layers, type(model.module).__name__
        if not mixtures or len({each.count for each in mixtures}) > 1:
            raise InputError(f"{name} has no mixture of experts in a form that can be cut. Try --structure channels.")
        if self.spec.reads_data:
            require_replay(model, list(model.blocks.values()), "Use --method random, with --repair none.")
        count = self._count(model)
        if self._edits(model, count) is None or not self._runs(model, count):
            raise InputError(
                f"{name} does not run with {count} of its {mixtures[0].count} experts. Try a lower sparsity."
            )
        routers = [module for each in mixtures for module, _, _ in each.routing_tensors()]
        return Scope(model.tensor_names([*routers, *(each.consumer for each in mixtures)]))

    def memory(self, model: Model, tensors: set[str]) -> dict[str, int]:
        return {"disk": sum(each.weight.nbytes for each in model.moe_layers)} if self.spec.refits else {}

    def apply(self, model: Model, tensors: set[str]) -> StepResult:
        spec, inputs, mixtures = self.spec, self.inputs, model.moe_layers
        before, count = mixtures[0].count, self._count(model)
        edits = self._edits(model, count)
        assert edits is not None

        def choose(mixture: MoELayer, tokens: Routed | None) -> Tensor:
            if tokens is None or spec.method == "random":
                rng = np.random.default_rng(seed_from(inputs.seed, mixture.name))
                return self._best(model, torch.from_numpy(rng.random(before)), count)
            return self._best(model, expert_scores(mixture, tokens, spec.method), count)

        def cut(mixture: MoELayer, kept: Tensor) -> None:
            install(mixture.without_experts(kept))

        if spec.reads_data:
            data = inputs.through(model, inputs.calibration().batch_size)
            cut_in_order(data, mixtures, choose, cut, inputs.checkpoints, refits=spec.refits)
        else:
            for mixture in mixtures:
                cut(mixture, choose(mixture, None))
        model.edit_config(edits)
        summary = f"{before - count} of the {before} experts in each mixture were removed, by {spec.method}."
        return self.result(summary, sparsity=1 - count / before)

    def _count(self, model: Model) -> int:
        groups, before, sparsity = router_groups(model.module), model.moe_layers[0].count, self.spec.sparsity or 0
        count = groups * max(1, round((1 - sparsity) * before / groups))
        if sparsity and count == before:
            raise InputError(
                f"A sparsity of {sparsity:g} removes none of the {before} experts. Give at least {groups / before:.3g}."
            )
        return count

    def _best(self, model: Model, scores: Tensor, count: int) -> Tensor:
        groups = router_groups(model.module)
        best = scores.view(groups, -1).argsort(descending=True, stable=True)[:, : count // groups]
        return (best + torch.arange(groups)[:, None] * (len(scores) // groups)).flatten().sort().values

    @staticmethod
    def _edits(model: Model, count: int) -> Edits | None:
        """None unless the config then builds the very tensors that a cut leaves."""
        mixtures, names = model.moe_layers, {module: name for name, module in model.module.named_modules()}
        tables = (model.stock_config(), model.edited_settings())
        found = [pair for table in tables for pair in settings_named(table, COUNTS_EXPERTS)]
        edits: Edits = {key: count for key, value in found if value == mixtures[0].count}
        wanted = shapes_of(model.built({}))
        for module, name, axis in (each for mixture in mixtures for each in mixture.tensors_by_expert()):
            if shape := wanted.get(key := f"{names[module]}.{name}"):
                wanted[key] = (*shape[:axis], count, *shape[axis + 1 :])
        try:
            return edits if shapes_of(model.built(edits)) == wanted else None
        except Exception:  # the library refuses the value, each in its own way
            return None

    @torch.no_grad()
    def _runs(self, model: Model, count: int) -> bool:
        mixture = model.moe_layers[0]
        try:
            with installed(mixture.without_experts(self._best(model, torch.zeros(mixture.count), count))):
                return bool(model.traced_pass().isfinite().all())
        except (RuntimeError, IndexError, ValueError) as error:  # fewer than each token is sent to, say
            if is_out_of_memory(error):
                raise
            return False
