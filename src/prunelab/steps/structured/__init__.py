"""Structured pruning: removing channels, heads, blocks and experts, and refitting what read them."""
