"""What steps and exports need of a model, whatever its kind."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from prunelab.files import Json
from prunelab.models.channels import ChannelGroup
from prunelab.models.source import Source


@dataclass(eq=False)
class Model(ABC):
    task: ClassVar[str]  # its key in the tables of tasks

    module: Any
    source: Source | None = field(default=None, kw_only=True)  # None for one that a caller built
    changed: set[str] = field(default_factory=set, kw_only=True)  # tensors that may differ from the source's
    replays: dict[tuple[nn.Module, ...], bool | None] = field(default_factory=dict, init=False)  # as found, by blocks

    @property
    @abstractmethod
    def device(self) -> torch.device:
        """Where the input goes."""

    @property
    def dtype(self) -> torch.dtype:
        return getattr(self.module, "dtype", None) or next(self.module.parameters()).dtype

    @property
    @abstractmethod
    def library(self) -> str: ...

    @property
    @abstractmethod
    def example(self) -> Tensor:
        """A small input."""

    @property
    @abstractmethod
    def blocks(self) -> dict[str, nn.Module]: ...

    @property
    @abstractmethod
    def groups(self) -> list[ChannelGroup]: ...

    @abstractmethod
    def logits(self, inputs: Tensor) -> Tensor: ...

    @abstractmethod
    def activation_bytes(self, batches: Sequence[Tensor]) -> int:
        """About how much these batches take between two blocks."""

    @abstractmethod
    def save(self, folder: Path) -> None:
        """As its library would, from memory alone."""

    @abstractmethod
    def reopened(self, source: Source) -> Self:
        """The model in another folder, on the host and in this one's dtype."""

    def save_config(self, folder: Path) -> None:
        self.module.config.save_pretrained(folder)

    def settings(self) -> Json:
        """All of its config, with the defaults that the file leaves out."""
        return self.module.config.to_dict()

    def built_from(self, folder: Path) -> nn.Module:
        """A module of this class without weights, from the config.json in `folder`."""
        config = type(self.module.config).from_pretrained(folder)
        with torch.device("meta"):
            return type(self.module)(config)

    def tensor_names(self, modules: Sequence[nn.Module]) -> set[str]:
        """Of these modules' own tensors."""
        chosen = set(modules)
        prefixes = {name for name, module in self.module.named_modules(remove_duplicate=False) if module in chosen}
        return {name for name in self.module.state_dict() if name.rpartition(".")[0] in prefixes}

    def require_token_head(self, what: str) -> None:
        """Refuse `what` if it needs next-token predictions that this language model does not make."""
        return
