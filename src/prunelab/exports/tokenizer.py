from prunelab.exports.safetensors.tokenizer import named_ids, renumbered, stale_files, write_tokenizer  # noqa: F401
