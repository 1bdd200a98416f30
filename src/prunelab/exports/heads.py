from prunelab.exports.safetensors.shapes import expresses_head_size, head_edits  # noqa: F401
