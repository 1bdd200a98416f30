"""A model's shape where its config cannot express it: as an export records it, and giving it to a model again."""

import torch

from prunelab.files import Json
from prunelab.models.base import Model
from prunelab.structure.cuts import Cut, apply_cuts, install, resizing
from prunelab.structure.head_sizes import require_projections
from prunelab.structure.tokens import merger_of, set_merging


def shape_of(model: Model) -> Json:
    merger = merger_of(model.image_blocks)
    shape = {
        "channels": [group.width for group in model.resizable],
        "heads": [group.heads.kept.tolist() for group in model.heads] if model.cut_heads else [],
        "head_sizes": [group.layout.size for group in model.heads] if model.narrow_heads else [],
        "merging": {"counts": merger.counts, "prefix": merger.prefix} if merger else {},
    }
    return {key: value for key, value in shape.items() if value}


def restore_shape(model: Model, record: Json) -> None:
    """Give the recorded shape to a model that has its config's shapes, with zeros for what was removed."""
    if (sizes := record.get("head_sizes")) and model.device.type != "meta":  # Finding heads takes values.
        for group, size in zip(model.heads, sizes, strict=True):
            if size != group.layout.size:
                install(require_projections(group, model.traced_pass).resized(size))
        model.forget_structure()
    # Groups go by their order, since transformers renames modules. A record's `widths` alone are of plain channels.
    groups = model.resizable if "channels" in record else [group for group in model.groups if group.is_plain]
    widths = record.get("channels", record.get("widths"))
    heads = model.heads if record.get("heads") and model.device.type != "meta" else []
    if widths:
        apply_cuts(groups, resizing(groups, widths))
    kept_heads = record.get("heads", [])[: len(heads)]
    apply_cuts(heads, [Cut(torch.tensor(kept, dtype=torch.long)) for kept in kept_heads])
    if merging := record.get("merging"):
        set_merging(model.image_blocks, merging["counts"], merging["prefix"])
