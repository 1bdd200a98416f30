"""Reading a tokenizer's JSON, and cutting its vocabulary."""
