"""An unquantised GGUF file as a template: its metadata stays, and its tensors are replaced by the model's.

llama.cpp's converter splits, stacks and permutes tensors in hundreds of ways. So no table of names is kept here. Each
tensor of the template is looked for in the model by its contents, and one that is not found is taken as it is.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from prunelab.errors import InputError
from prunelab.exports.gguf.matching import Finder, Match, owner_of, unsafe_sources, upright
from prunelab.exports.gguf.stored import StoredTensor, TemplateFile
from prunelab.exports.gguf.tensors import (
    FLOAT_TYPES,
    USUAL_FLOAT,
    FileTensor,
    ModelTensor,
    may_be_quantised,
)
from prunelab.models.base import Model
from prunelab.structure.layers import any_index
from prunelab.structure.matrices import has_reordered_inputs

UNMATCHED_TYPE = "Q8_0"
DRAFT_TYPE = "Q4_0"  # Blocks for multi-token prediction only propose tokens, and transformers does not load them.
MIN_MATCHED_SHARE = 0.5  # of the weights in the model's blocks


@dataclass(frozen=True)
class Template:
    file: TemplateFile
    matches: dict[str, Match]  # by the tensor's name in the file
    block_count: int  # of the model

    @staticmethod
    def of(file: TemplateFile, model: Model) -> "Template":
        """Match the file's tensors with the model, which must still have the weights that were converted."""
        finder = Finder(model)
        floats = [tensor for tensor in file.tensors if tensor.stored_type in FLOAT_TYPES]
        found = {tensor.name: match for tensor in floats if (match := finder.match(tensor))}
        unsafe = set(unsafe_sources(found, finder))
        template = Template(
            file, {name: match for name, match in found.items() if unsafe.isdisjoint(match.sources)}, len(model.blocks)
        )
        sizes = {tensor.name: math.prod(tensor.shape) for tensor in file.tensors if not template.is_draft(tensor)}
        if (share := sum(sizes[name] for name in found) / max(1, sum(sizes.values()))) < MIN_MATCHED_SHARE:
            raise InputError(f"Only {share:.0%} of the weights in {file.path.name} are this model's.")
        return template

    def is_draft(self, tensor: FileTensor) -> bool:
        return (tensor.block or 0) >= self.block_count and self.file.has_draft_blocks

    @property
    def sources(self) -> set[str]:
        """The model's tensors that the file takes. A change to any other would not reach it."""
        return {source for match in self.matches.values() for source in match.sources}

    @property
    def fused(self) -> list[tuple[str, ...]]:
        return [match.sources for match in self.matches.values() if len(match.sources) > 1]

    @property
    def input_orders(self) -> dict[str, list[int]]:
        return {
            match.sources[0]: match.columns.tolist() for match in self.matches.values() if match.columns is not None
        }

    def differing(self, model: Model) -> list[str]:
        """Return the matrices that were not found, although the model has one of their shape left in their block."""
        finder, sources = Finder(model), self.sources
        left = {(finder.blocks[name], tuple(shape)) for name, shape in finder.shapes.items() if name not in sources}
        missing = (each for each in self.file.tensors if each.name not in self.matches and _is_roundable(each))
        return [tensor.name for tensor in missing if (tensor.block, tensor.shape) in left]

    def notes(self) -> list[str]:
        left = [each for each in self.file.tensors if each.name not in self.matches and _is_roundable(each)]
        names = ", ".join(dict.fromkeys(any_index(tensor.name) for tensor in left if not self.is_draft(tensor)))
        notes = []
        if names:
            notes.append(
                f"These tensors of the GGUF file are no plain copy of the model's, so a quantised file has them in "
                f"{UNMATCHED_TYPE}, without calibration: {names}."
            )
        if any(map(self.is_draft, left)):
            notes.append(
                f"A quantised file has the blocks for multi-token prediction in {DRAFT_TYPE}, without calibration."
            )
        return notes

    def tensors(self, model: Model) -> Iterator[FileTensor]:
        for stored in self.file.tensors:
            if not (match := self.matches.get(stored.name)):
                rounded_to = DRAFT_TYPE if self.is_draft(stored) else UNMATCHED_TYPE
                yield replace(stored, rounded_to=rounded_to) if _is_roundable(stored) else stored
                continue
            parts = {source: upright(model, source) for source in match.sources}
            for source, values in parts.items():
                if match.columns is not None and not has_reordered_inputs(owner_of(model, source)):
                    parts[source] = values[:, match.columns]
                if match.offset:
                    parts[source] = values.float() + match.offset
            float_type = model.float_type or USUAL_FLOAT if len(stored.shape) > 1 else stored.stored_type
            yield ModelTensor(stored.name, stored.shape, parts, match.rows, float_type)


def _is_roundable(tensor: StoredTensor) -> bool:
    return tensor.stored_type in FLOAT_TYPES and may_be_quantised(tensor.name, tensor.shape)
