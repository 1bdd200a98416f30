"""Mixtures of experts (MoE): removing experts with their rows of the router, and the channels inside them."""

import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from prunelab.hardware.devices import upload
from prunelab.structure.cuts import Changes, Cut, Group, installed, padded
from prunelab.structure.layers import overridden

ROUTER = re.compile(r"(^|\.)(gate|router)(\.|$)|correction_bias")
COUNTS_EXPERTS = re.compile(r"^(n|num|moe_num)_(local_|routed_)?experts$")


@dataclass(frozen=True)
class MoELayer(Group):
    """A layer whose `consumer` holds all experts' weights in 3-D tensors. As a group, its units are their channels."""

    owner: nn.Module  # of the experts and the router

    @property
    def experts(self) -> Any:
        return self.consumer

    @property
    def modules(self) -> tuple[nn.Module, ...]:
        return (self.consumer,)

    @property
    def count(self) -> int:
        return len(self.experts.down_proj)

    @property
    def weight(self) -> Tensor:
        """A writable view of the last layers, as (outputs, channels, experts)."""
        return self._upright(self.experts.down_proj).permute(1, 2, 0)

    @property
    def _first(self) -> str:
        return "gate_up_proj" if hasattr(self.experts, "gate_up_proj") else "up_proj"

    def _upright(self, weights: Tensor) -> Tensor:
        return weights.detach().mT if self.experts.is_transposed else weights.detach()

    def first_weight(self, expert: int) -> Tensor:
        return self._upright(getattr(self.experts, self._first))[expert]

    def channels(self, expert: int, x: Tensor) -> Tensor:
        """Return what one expert's last layer is given."""
        bias = getattr(self.experts, f"{self._first}_bias", None)
        made = functional.linear(x, self.first_weight(expert), None if bias is None else bias[expert])
        return self.experts.act_fn(made) if self._first == "up_proj" else self.experts._apply_gate(made)

    def output(self, expert: int, channels: Tensor) -> Tensor:
        bias = getattr(self.experts, "down_proj_bias", None)
        return functional.linear(channels, self.weight[..., expert], None if bias is None else bias[expert])

    def rows_of(self, channels: Tensor) -> Tensor:
        """Return these channels' rows of the first layer, which may hold a gate's row and another for each."""
        if self._first == "up_proj":
            return channels
        if getattr(self.experts, "is_concatenated", True):
            return torch.cat([channels, channels + self.width], -1)
        return torch.stack([2 * channels, 2 * channels + 1], -1).flatten(-2)

    def changes(self, cut: Cut) -> Changes:
        """Return the changes. `cut.kept` may have a row for each expert. `cut.weight` is (experts, outputs, kept)."""
        experts, kept = self.experts, upload(cut.kept, self.weight.device).expand(self.count, -1)
        rows, every = self.rows_of(kept), torch.arange(self.count, device=kept.device)[:, None]
        factor = 1 if self._first == "up_proj" else 2
        parts = factor if getattr(experts, "is_concatenated", True) else 1
        first = self._upright(getattr(experts, self._first))[every, rows]
        by_channel = self.weight.permute(2, 1, 0)
        last = by_channel[every, kept].mT if cut.weight is None else cut.weight.to(self.weight)
        weights = {
            self._first: padded(first, 1, parts, cut.padding * factor // parts),
            "down_proj": padded(last, 2, 1, cut.padding),
        }
        changes: Changes = [(experts, name, self._upright(weight).contiguous()) for name, weight in weights.items()]
        if (bias := getattr(experts, f"{self._first}_bias", None)) is not None:
            chosen = padded(bias.detach()[every, rows], 1, parts, cut.padding * factor // parts)
            changes.append((experts, f"{self._first}_bias", chosen))
        sizes = [name for name, size in vars(experts).items() if "intermediate" in name and size == self.width]
        return changes + [(experts, name, kept.shape[1] + cut.padding) for name in sizes]

    def tensors_by_expert(self) -> list[tuple[nn.Module, str, int]]:
        """Return the experts' tensors and the router's, each as its module, its name and its axis of experts."""
        tensors = [(self.consumer, name, 0) for name, _ in self.consumer.named_parameters(recurse=False)]
        for path, tensor in (*self.owner.named_parameters(), *self.owner.named_buffers()):
            is_row = tensor.shape == (1, self.count)
            if ROUTER.search(path) and "shared" not in path and (is_row or tensor.shape[:1] == (self.count,)):
                module, _, name = path.rpartition(".")
                tensors.append((self.owner.get_submodule(module), name, int(len(tensor) != self.count)))
        return tensors

    def without_experts(self, kept: Tensor, *, only_router: bool = False) -> Changes:
        changes, skipped = Changes(), self.consumer if only_router else None
        for module, name, axis in self.tensors_by_expert():
            if module is not skipped:
                tensor = getattr(module, name).detach()
                changes.append((module, name, tensor.index_select(axis, upload(kept, tensor.device))))
        for module in self.owner.modules():
            names = [name for name, value in vars(module).items() if COUNTS_EXPERTS.match(name) and value == self.count]
            changes += [(module, name, len(kept)) for name in names if module is not skipped]
        return changes

    @contextmanager
    def routing_among(self, kept: Tensor) -> Iterator[None]:
        """Run as if only these experts were left. The router alone is cut, so no expert is copied."""
        changes = self.without_experts(kept, only_router=True)
        numbers = upload(kept, self.weight.device)

        def renumbered(experts: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            return (args[0], numbers.to(args[1].device)[args[1]], *args[2:])

        with installed(changes), self.consumer.register_forward_pre_hook(renumbered):
            yield


def router_groups(model: Any) -> int:
    """Return the number of groups of experts that the router first chooses among. They must stay of one size."""
    return getattr(model.config.get_text_config(), "n_group", None) or 1


def find_moe_layers(model: nn.Module, blocks: Sequence[nn.Module]) -> list[MoELayer]:
    """Return the MoE layers in transformers' usual form, whose experts are given tokens, choices and gates."""
    names = {module: name for name, module in model.named_modules()}
    return [
        MoELayer(names[module], module, block, model.get_submodule(names[module].rpartition(".")[0]))
        for block in blocks
        for module in filter(holds_experts, block.modules())
        if hasattr(module, "is_transposed") and not getattr(module, "has_post_expert_norm", False)
    ]


def holds_experts(module: nn.Module) -> bool:
    return isinstance(down := getattr(module, "down_proj", None), Tensor) and down.dim() == 3


def eager_experts(experts: Any) -> AbstractContextManager[None]:
    """Run with a plain product for each expert, in place of a grouped one."""
    return overridden(experts.config, "_experts_implementation", "eager")


def routed_channels(model: Any) -> int:
    """Return the number of inner channels of all experts that are stored as one tensor."""
    total = 0
    for experts in filter(holds_experts, model.modules()):
        count, rows, columns = experts.down_proj.shape
        total += count * (rows if getattr(experts, "is_transposed", True) else columns)
    return total
