"""Whisper's alignment heads, the cross-attention heads that time its words, followed through cuts of blocks and heads.

The generation config names each by its block's number and its own, and both change when others are removed.
"""

from typing import Any

from prunelab.structure.heads import PRUNED_HEADS

MARK = "alignment_heads"  # on a decoder block: its alignment heads, numbered as in the uncut attention


def mark_alignment_heads(module: Any) -> None:
    """Record the alignment heads on the blocks themselves, which keep the mark when they are copied or move up."""
    for number, block in enumerate(module.get_decoder().layers):
        heads = _heads_left(block)
        named = [head for layer, head in module.generation_config.alignment_heads if layer == number]
        setattr(block, MARK, [heads[place] for place in named if place < len(heads)])


def alignment_heads(module: Any) -> list[list[int]]:
    """Return the alignment heads that are left, or else all heads of the decoder's later half, as OpenAI does."""
    blocks, marked, later = module.get_decoder().layers, [], []
    for number, block in enumerate(blocks):
        if not (heads := _heads_left(block)):
            continue
        readers = block.encoder_attn.out_proj.weight.unflatten(1, (len(heads), -1))
        for place, head in enumerate(heads):
            if not readers[:, place].any():  # --pad puts zeros where a head was
                continue
            if head in getattr(block, MARK):
                marked.append([number, place])
            if number >= len(blocks) // 2:
                later.append([number, place])
    original = module.generation_config.alignment_heads
    return original if sorted(original) == marked else marked or later


def _heads_left(block: Any) -> list[int]:
    state = getattr(block.encoder_attn.out_proj, PRUNED_HEADS, None)
    return state.kept.tolist() if state else list(range(block.encoder_attn.num_heads))
