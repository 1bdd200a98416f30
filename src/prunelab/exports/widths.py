from prunelab.exports.safetensors.shapes import stock_shape  # noqa: F401
