"""The maths of pruning: tensors in, tensors out."""
