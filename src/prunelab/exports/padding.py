"""`--pad`: zeros in place of what a config cannot do without."""

import torch

from prunelab.exports.heads import head_edits
from prunelab.exports.widths import stock_shape
from prunelab.models.base import Model
from prunelab.solvers.masks import rounded
from prunelab.structure.cuts import apply_cuts, install, resizing
from prunelab.structure.head_sizes import FULL_SIZE, found_again


def pad(model: Model, dtype: torch.dtype) -> list[str]:
    """Add heads and channels of zeros up to what the config can express. Returns a note if any were needed."""
    notes = []
    if (edits := head_edits(model)) is None:
        notes.append(
            "--pad put zeros in place of what the heads lost, so pruning them saves nothing. "
            "The figures count those zeros."
        )
        for group in model.cut_heads:
            install(group.restored())
        if narrow := model.narrow_heads:
            for group in narrow:
                projections, full = found_again(group, model.traced_pass), getattr(group.consumer, FULL_SIZE)
                install([(layer, name, rounded(each, dtype)) for layer, name, each in projections.scaled_for(full)])
                install(projections.resized(full))
            model.changed |= model.tensor_names([module for group in narrow for module in group.modules])
            model.forget_structure()
    own = [group.width for group in model.resizable]
    if (stock := stock_shape(model, edits).widths or own) != own:
        apply_cuts(model.resizable, resizing(model.resizable, stock))
        added = sum(stock) - sum(own)
        notes.append(f"--pad added {added:,} channels of zeros to the {sum(own):,} kept. The figures count them.")
    return notes
