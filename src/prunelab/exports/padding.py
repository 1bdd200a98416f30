from prunelab.exports.safetensors.shapes import pad  # noqa: F401
