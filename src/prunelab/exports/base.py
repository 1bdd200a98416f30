"""The interface of an export format, and writing a model through it. `prunelab.formats` has the formats' table."""

import importlib.util
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor

from prunelab.errors import InputError, RunError
from prunelab.exports.side_files import copy_side_files, remove_local_paths
from prunelab.files import RECORD, Json, write_json
from prunelab.formats import FORMATS, Format, QuantScheme
from prunelab.hardware.devices import HOST, dtype_name
from prunelab.hardware.timing import ROUNDS, Rates, compare_rates
from prunelab.models.base import Model
from prunelab.models.inputs import Input
from prunelab.progress import SILENT, Progress
from prunelab.results.prune import RuntimeCheck, Speed
from prunelab.seen_data import without_seen_data
from prunelab.specs.jobs import FORMAT


@dataclass(frozen=True)
class PlannedChanges:
    """What the steps will do to a model, known before any work."""

    tensors: set[str] = field(default_factory=set)  # The steps may change these.
    structures: Sequence[str] = ()
    is_stock: bool = True  # whether the library's config can express the result


@dataclass(frozen=True)
class ExportRules:
    """What a format can hold of a model, going by the model's config alone."""

    types: list[str]  # The model's hidden size allows these.
    width_multiple: int  # for pruned MLPs and attentions
    stock_only: str | None = None  # why it refuses shapes that the config cannot express, if it does
    is_converted: bool = False  # whether another program lays the model out first, in an unquantised file
    narrow_heads: bool = True  # whether a search may remove the channels inside heads
    fixed_structures: Mapping[str, str] = field(default_factory=dict)  # why each of these cannot be pruned

    def require(self, planned: PlannedChanges) -> None:
        if self.stock_only and not planned.is_stock:
            raise InputError(self.stock_only)
        for structure in planned.structures:
            if reason := self.fixed_structures.get(structure):
                raise InputError(reason)


@dataclass(frozen=True)
class TensorLimits:
    """What the file of one model allows a step to do to its tensors, by their names."""

    fixed: Sequence[str] = ()  # The file does not take these from the model, so they must stay as they are.
    input_orders: Mapping[str, Sequence[int]] = field(default_factory=dict)  # of layers whose columns the file permutes
    fused: Sequence[Sequence[str]] = ()  # Each of these sets is one tensor in the file, and so has one type.
    takes_tables: bool = False  # whether it can quantise further embedding tables, such as one for each block


@dataclass(frozen=True)
class RuntimeSetup:
    """How an export is opened and timed."""

    device: torch.device = HOST
    progress: Progress = SILENT
    batches: Callable[[Model], Sequence[Input]] = lambda model: [model.examples]  # A model is timed on these.
    rounds: int = ROUNDS
    repeats_noisy: bool = True  # whether to time again if the rounds disagree

    def compare(self, original: Callable[[], Rates], pruned: Callable[[], Rates], is_warm: bool = False) -> list[Speed]:
        return compare_rates(
            original, pruned, self.rounds, self.progress, repeats_noisy=self.repeats_noisy, is_warm=is_warm
        )


@dataclass(frozen=True)
class Export(ABC):
    """Writes one format. Each `path` is that of the file, or of the folder if the format is one."""

    format: Format

    def rules(self, config: Any) -> ExportRules:
        """Return the rules before any weight loads. `config` is transformers', or None for a timm model."""
        types = self.format.types
        width = getattr(config.get_text_config(), "hidden_size", None) if config and types else None
        # Rows along the residual stream cannot be padded, so the smallest group of weights must divide them.
        if isinstance(width, int):
            types = [name for name in types if width % self.format.row_multiple(name) == 0]
        return ExportRules(types, self.format.width_multiple)

    def rules_for(self, model: Model) -> ExportRules:
        return self.rules(model.module.config if model.library == "transformers" else None)

    def require_setup(self, dtype: str) -> None:
        """Refuse to go on without the format's packages, or with a model in a dtype that it cannot export."""
        extra, modules = self.format.extra, self.format.modules
        if not all(map(importlib.util.find_spec, modules)):
            packages = " ".join(modules).replace("_", "-")
            raise InputError(
                f"This export needs prunelab's optional {extra} packages. Install them with `pip install {packages}`."
            )
        if self.format.dtype and dtype not in ("auto", self.format.dtype):
            raise InputError(f"{self.format.name.upper()} is exported from {self.format.dtype}. Drop --dtype.")

    def require_timing(self) -> None:
        """Refuse to go on if a program that `speeds` needs is missing."""
        return

    def check(self, model: Model, planned: PlannedChanges, progress: Progress = SILENT) -> list[str]:
        """Refuse, before any work, a model that cannot be written once the steps are done. Return notes."""
        self.require_setup(dtype_name(model.dtype))
        self.rules_for(model).require(planned)
        return []

    def limits(self, model: Model, progress: Progress = SILENT) -> TensorLimits:
        """Return the limits for a model that is about to be quantised."""
        return TensorLimits()

    @abstractmethod
    def write(self, model: Model, path: Path, dtype: torch.dtype, record: Json) -> None:
        """Write the model, and `model.quantised` in place of those tensors. `dtype` is for the others."""

    @abstractmethod
    def verify(self, model: Model, path: Path, setup: RuntimeSetup) -> RuntimeCheck:
        """Open the export in its runtime, and raise RunError unless it gives the model's outputs."""

    def speeds(self, original: Callable[[], Model], model: Model, path: Path, setup: RuntimeSetup) -> list[Speed]:
        """Time the export beside the original model in the same format, if that can be done."""
        return []

    def weight_bytes(self, path: Path) -> int:
        if not self.format.ending:
            return sum(file.stat().st_size for file in path.glob("*.safetensors"))
        return sum(file.stat().st_size for file in self.format.weight_files(path))

    def max_bytes(self, model: Model, schemes: Mapping[str, QuantScheme]) -> int:
        """Return a bound on the file's size with these tensors quantised. A format that mixes types must have it."""
        raise NotImplementedError

    def spare_bytes(self, model: Model, schemes: Mapping[str, QuantScheme], preset: str) -> int:
        """Return how much smaller the file is with these schemes than the runtime's own quantiser makes the preset."""
        raise NotImplementedError


def require_outputs(name: str, model: Model, opened: Callable[[Input], Tensor], inputs: Input) -> None:
    """Require the model's outputs of a runtime that computes as torch does."""
    expected, got = (_seeded(forward, inputs) for forward in (model.logits, opened))
    tolerance = (1e-3 if model.dtype == torch.float32 else 2e-2) * max(1.0, float(expected.abs().max()))
    if not (got - expected).abs().max() <= tolerance:
        raise mismatch(name)


def mismatch(name: str) -> RunError:
    return RunError(f"The {name} export does not give the pruned model's outputs, so nothing was kept.")


def _seeded(forward: Callable[[Input], Tensor], inputs: Input) -> Tensor:
    with torch.random.fork_rng([]):  # Some kinds of attention draw their buckets at random.
        torch.manual_seed(0)
        return forward(inputs).float().clamp(min=-1e4)  # Some heads bar tokens with the lowest float.


def export_for(format_name: str) -> Export:
    entry = FORMATS[format_name]
    return resolve_name(entry.implementation)(entry)


@torch.no_grad()
def export(
    model: Model,
    formats: Sequence[str],
    draft: Path,
    dtype: torch.dtype,
    record: Json,
    setup: RuntimeSetup | None = None,
    file_name: str | None = None,
) -> RuntimeCheck:
    """Write a model on the host in each format, with the `record` of what prunelab did. Return the last one's check."""
    record = without_seen_data(record)
    for writer in map(export_for, formats):
        path = draft / (file_name or writer.format.file_name)
        writer.write(model, path, dtype, record)
        remove_local_paths(draft)
        check = writer.verify(model, path, setup or RuntimeSetup())
    if FORMATS[formats[0]].ending and model.source:  # A folder has all of its source's side files already.
        copy_side_files(model.source, draft, licences_only=True)
    if not (draft / RECORD).exists():
        write_json(draft / RECORD, record | {"export": formats[0], "format": FORMAT})
    return check
