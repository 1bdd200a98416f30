"""The experts of a mixture. The router chooses among those that stay."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from prunelab.errors import InputError
from prunelab.features.fusion import Selection
from prunelab.steps.structured.experts import expert_scores
from prunelab.steps.structured.moe import Routed
from prunelab.steps.structured.scorers import Scores, as_scores
from prunelab.structure.experts import MoELayer, router_groups
from prunelab.study.problems.base import Masking, Problem
from prunelab.tasks.next_token import NextTokenTask


class ExpertProblem(Problem[NextTokenTask]):
    def __init__(self, task: NextTokenTask) -> None:
        super().__init__(task)
        self.moe_layers, name = self.model.moe_layers, type(self.model.module).__name__
        if not self.moe_layers:
            raise InputError(f"{name} has no mixture of experts in a form that can be cut. Try another --structure.")
        if router_groups(self.model.module) > 1:
            raise InputError(
                f"The experts of {name} cannot be studied: its router needs groups of equal size, and one ranking of "
                "all experts would leave them unequal. Try another --structure."
            )
        self.widths = [each.count for each in self.moe_layers]
        chosen: list[int] = []
        with torch.no_grad(), self._watched(lambda _, tokens: chosen.append(tokens.choices.shape[1])):
            self.model.logits(self.model.example)
        self.fewest = max(chosen)

    @contextmanager
    def _watched(self, see: Callable[[int, Routed], None]) -> Iterator[None]:
        def hook(index: int, module: nn.Module, args: tuple[Tensor, ...]) -> None:
            see(index, Routed.of([args]))

        with ExitStack() as hooks:
            for index, mixture in enumerate(self.moe_layers):
                hooks.enter_context(mixture.consumer.register_forward_pre_hook(partial(hook, index)))
            yield

    def measure(self, name: str) -> Scores:
        if name == "magnitude":
            return as_scores(name, self.moe_layers, list(map(_weight_norms, self.moe_layers)))
        return as_scores(name, self.moe_layers, self.task.batch.run(partial(self._over_calibration, name)))

    @torch.no_grad()
    def _over_calibration(self, name: str, size: int) -> list[Tensor]:
        counts, totals = ([torch.zeros(width) for width in self.widths] for _ in range(2))

        def add(index: int, tokens: Routed) -> None:
            routed = tokens.choices.flatten().cpu().bincount(minlength=self.widths[index])
            counts[index] += routed
            if name == "reap":
                totals[index] += routed * expert_scores(self.moe_layers[index], tokens, name)

        with self._watched(add):
            for batch in self.task.calibration().plain(size):
                self.progress.check_stop()
                self.model.logits(batch)
        return counts if name == "frequency" else [a / b.clamp(min=1) for a, b in zip(totals, counts, strict=True)]

    def candidate(self, selection: Selection, scorer: str, *, quickly: bool = False) -> Masking:
        return partial(self._routing_among, selection)

    @contextmanager
    def _routing_among(self, selection: Selection) -> Iterator[None]:
        with ExitStack() as stack:
            for mixture, kept in zip(self.moe_layers, selection, strict=True):
                stack.enter_context(mixture.routing_among(torch.as_tensor(kept)))
            yield


def _weight_norms(mixture: MoELayer) -> Tensor:
    """Over each expert's matrices."""
    matrices = [each for each in mixture.consumer.parameters(recurse=False) if each.dim() == 3]
    return torch.stack([torch.linalg.vector_norm(each, dim=(1, 2), dtype=torch.float32) for each in matrices]).norm(
        dim=0
    )
