"""Finding a model's blocks, channels, heads, experts and tokens, and cutting them out."""
