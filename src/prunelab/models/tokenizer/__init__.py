"""Loading a tokenizer, and cutting its vocabulary."""
