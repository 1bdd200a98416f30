"""What steps and exports need of a model, whatever its kind."""

import copy
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from itertools import groupby
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor, nn

from prunelab.errors import InputError
from prunelab.files import Json, read_json, scratch_dir, write_json
from prunelab.hardware.kernels import use_fast_linears
from prunelab.hardware.tensor_files import ScratchFile
from prunelab.models.configs import Edits, edited_config
from prunelab.models.inputs import Input
from prunelab.models.source import Source
from prunelab.models.tokenizer.mapping import TokenMapping
from prunelab.quantisation.weights import QuantisedWeight
from prunelab.structure.channels import ChannelGroup, find_channel_groups
from prunelab.structure.cuts import Group
from prunelab.structure.experts import MoELayer, find_moe_layers
from prunelab.structure.head_sizes import FULL_SIZE, Projections, find_narrowable
from prunelab.structure.head_tracing import find_head_groups
from prunelab.structure.heads import PRUNED_HEADS, HeadGroup
from prunelab.structure.layers import calls_during
from prunelab.structure.tokens import merging_disabled

Output = Literal["tokens", "classes", "vector"]  # logits at each position, logits, or an embedding or score
# Removing a block makes these properties stale.
CACHED_STRUCTURE = ("blocks", "groups", "_attentions", "_narrowable", "moe_layers")


@dataclass(eq=False)
class Model(ABC):
    """A torch module, the structure that was found in it, and a record of what the steps have changed."""

    task: ClassVar[str]  # its key in the tables of tasks, for the kinds that a caller can pass in memory

    module: Any
    source: Source | None = field(default=None, kw_only=True)  # None for one that a caller built
    changed: set[str] = field(default_factory=set, kw_only=True)  # tensors that may differ from the source's
    scratch: ScratchFile | None = field(default=None, kw_only=True)  # holds the changes, if the model is streamed
    adapter_edits: Edits = field(default_factory=dict, kw_only=True)  # for added tokens, and for an untied head
    config_edits: Edits = field(default_factory=dict, init=False)  # for the blocks, experts and tokens that are gone
    spelling: TokenMapping | None = field(default=None, init=False)  # set once its vocabulary is cut
    quantised: dict[str, QuantisedWeight] = field(default_factory=dict, init=False)  # by tensor, on the host
    input_scales: dict[str, float] = field(default_factory=dict, init=False)  # by tensor, if inputs are rounded to FP4
    float_type: str | None = field(default=None, init=False)  # of the file's other matrices, if not the format's usual
    file_type: str | None = field(default=None, init=False)  # the preset that it was quantised to
    template: Path | None = field(default=None, init=False)  # the user's own unquantised file of it, for an export
    layout: Any = field(default=None, init=False)  # what an export has found of where its tensors go in the file
    replays: dict[tuple[nn.Module, ...], frozenset[int] | None] = field(default_factory=dict, init=False)  # by blocks
    placement: ExitStack = field(default_factory=ExitStack, init=False)  # open while a streamed model is on a card

    @property
    def device(self) -> torch.device:
        """The device that takes the input."""
        return next(self.module.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return getattr(self.module, "dtype", None) or next(self.module.parameters()).dtype

    @property
    def is_streamed(self) -> bool:
        """Whether its matrices stay on disk, and are read when they are used."""
        return self.scratch is not None

    @property
    def library(self) -> str:
        return "transformers"

    @property
    @abstractmethod
    def output(self) -> Output: ...

    @property
    @abstractmethod
    def example(self) -> Input:
        """A small input."""

    @property
    def examples(self) -> Input:
        """A small batch of different inputs."""
        return torch.cat([self.example, self.example.flip(-1), self.example.roll(1, -1)])

    @abstractmethod
    def logits(self, inputs: Input) -> Tensor:
        """Run the model, and return its logits, embeddings or scores, as `output` says."""

    def traced_pass(self) -> Tensor:
        return self.logits(self.example)

    @property
    @abstractmethod
    def blocks(self) -> dict[str, nn.Module]:
        """The repeated blocks by name, in the order that they run."""

    @property
    def stacks(self) -> list[list[nn.Module]]:
        """The blocks, grouped by the ModuleList that holds them."""
        named = groupby(self.blocks.items(), key=lambda item: item[0].rpartition(".")[0])
        return [[block for _, block in members] for _, members in named]

    @property
    def has_towers(self) -> bool:
        """Whether the output of each stack is read again later, as an encoder's is."""
        return False

    @property
    def image_blocks(self) -> list[nn.Module]:
        """The blocks whose tokens are an image's patches."""
        return []

    @cached_property
    def groups(self) -> list[ChannelGroup]:
        return find_channel_groups(self.module, self.traced_pass)

    def require_channels(self) -> None:
        if not any(group.width for group in self.groups):
            raise InputError(
                f"{type(self.module).__name__} has no channels that can be removed alone: a norm, a grouped "
                "convolution, an expert router or a learnt activation is tied to those of its MLPs. A language model "
                "can still take --structure weights."
            )

    def require_own_weights(self, what: str) -> None:
        weights = [id(weight) for block in self.blocks.values() for weight in block.parameters() if weight.dim() > 1]
        if len(set(weights)) < len(weights):
            raise InputError(
                f"The blocks of {type(self.module).__name__} share their weights, so none can lose {what} alone."
            )

    @cached_property
    def _attentions(self) -> tuple[list[HeadGroup], list[str]]:
        with merging_disabled(lambda: self.image_blocks):  # a trial cut would change which tokens merge
            return find_head_groups(self.module, self.traced_pass, list(self.blocks.values()))

    @property
    def heads(self) -> list[HeadGroup]:
        return self._attentions[0]

    @property
    def fixed_heads(self) -> list[str]:
        """The attentions whose heads cannot be removed, with * for a block's number."""
        return self._attentions[1]

    @property
    def cut_heads(self) -> list[HeadGroup]:
        """The attentions that have fewer heads than the config gives them."""
        return self._heads_marked(PRUNED_HEADS)

    @property
    def narrow_heads(self) -> list[HeadGroup]:
        """The attentions whose heads are smaller than the config makes them."""
        return self._heads_marked(FULL_SIZE)

    @cached_property
    def _narrowable(self) -> list[Projections]:
        with merging_disabled(lambda: self.image_blocks):
            return find_narrowable(self.heads, self.traced_pass)

    @property
    def narrowable(self) -> list[Projections]:
        """The attentions whose heads can be made smaller. One that has lost heads since they were found cannot."""
        return [attention for attention in self._narrowable if not hasattr(attention.group.consumer, PRUNED_HEADS)]

    def _heads_marked(self, attribute: str) -> list[HeadGroup]:
        if not any(hasattr(module, attribute) for module in self.module.modules()):  # finding heads is slow
            return []
        return [group for group in self.heads if hasattr(group.consumer, attribute)]

    @cached_property
    def moe_layers(self) -> list[MoELayer]:
        return find_moe_layers(self.module, list(self.blocks.values()))

    @property
    def resizable(self) -> list[Group]:
        """The channel groups and the MoE layers, whose widths can change."""
        return [*self.groups, *self.moe_layers]

    @property
    @torch.no_grad()
    def sublayers(self) -> list[Group]:
        """The attentions and MLPs of its blocks that still have units, in the order that they run."""
        inside = {module for block in self.blocks.values() for module in block.modules()}
        candidates = (*self.heads, *self.groups)
        groups = {group.consumer: group for group in candidates if group.width and group.consumer in inside}
        return [groups[consumer] for consumer in dict.fromkeys(calls_during(self.traced_pass, groups))]

    def forget_structure(self) -> None:
        for name in CACHED_STRUCTURE:
            vars(self).pop(name, None)
        self.replays.clear()

    @abstractmethod
    def activation_bytes(self, batches: Sequence[Input]) -> int:
        """Estimate the memory that these batches' activations take between two blocks."""

    def ready(self, device: torch.device, dtype: torch.dtype) -> Self:
        """Move the model to a device and a dtype, and set it up for inference."""
        use_fast_linears(self.module.to(device, dtype).eval().requires_grad_(False))
        return self

    def to_host(self) -> None:
        """Take the model off its device. A streamed one's weights are then on disk again."""
        self.placement.close()
        self.module.to("cpu")

    def copy(self) -> Self:
        return replace(self, module=copy.deepcopy(self.module), changed=set(self.changed))

    def save(self, folder: Path) -> None:
        """Save the model, with its tokenizer or processor, as its library would. The source's files are not used."""
        for part in (self.module, getattr(self, "tokenizer", None), getattr(self, "processor", None)):
            if part is not None:
                part.save_pretrained(folder)

    @abstractmethod
    def reopened(self, source: Source) -> "Model":
        """Load a model of this kind from another folder, on the host and in this one's dtype."""

    def save_config(self, folder: Path) -> None:
        self.module.config.save_pretrained(folder)

    def edited_settings(self) -> Json:
        """Return transformers' whole config after the edits, with the defaults that the file leaves out."""
        settings = self.module.config.to_dict() if self.library == "transformers" else {}
        return edited_config(settings, self.config_edits)

    def stock_config(self) -> Json:
        """Return the contents of config.json, which still has the original's widths and heads."""
        if self.source:
            return edited_config(self.source.config, self.adapter_edits | self.config_edits)
        with tempfile.TemporaryDirectory(dir=scratch_dir()) as folder:
            self.save_config(Path(folder))
            return edited_config(read_json(Path(folder, "config.json")), self.config_edits)

    def generation_edits(self) -> Json:
        """Return the keys of generation_config.json that name parts of the model, as those are numbered after cuts."""
        return {}

    def edit_config(self, edits: Edits) -> None:
        """Change the config, both for the export and for the model as it runs here."""
        self.config_edits |= edits
        for (*tables, name), value in edits.items():
            if value is not None and self.library == "transformers":
                setattr(reduce(getattr, tables, self.module.config), name, value)

    def built(self, edits: Edits, config: Json | None = None) -> nn.Module:
        """Build a module of this class on the meta device, from its own config or another, with these edits."""
        with tempfile.TemporaryDirectory(dir=scratch_dir()) as folder:
            write_json(Path(folder, "config.json"), edited_config(config or self.stock_config(), edits), allow_nan=True)
            return self.built_from(Path(folder))

    def built_from(self, folder: Path) -> nn.Module:
        """Build a module of this class on the meta device, from the config.json in `folder`."""
        config = type(self.module.config).from_pretrained(folder)
        with torch.device("meta"):
            return type(self.module)(config)

    def tensor_names(self, modules: Sequence[nn.Module]) -> set[str]:
        """Return the names of the tensors that these modules hold directly, and not through their children."""
        chosen = set(modules)
        prefixes = {name for name, module in self.module.named_modules(remove_duplicate=False) if module in chosen}
        return {name for name in self.module.state_dict() if name.rpartition(".")[0] in prefixes}

    def block_tensor_names(self) -> set[str]:
        return self.tensor_names([module for block in self.blocks.values() for module in block.modules()])

    def require_token_head(self, what: str) -> None:
        """Refuse `what` if it needs next-token predictions that this language model does not make."""
        return


@dataclass(eq=False)
class TextModel(Model):
    """A model that has a tokenizer."""

    tokenizer: Any

    @property
    @abstractmethod
    def position_limit(self) -> int:
        """The maximum number of tokens in one input."""
