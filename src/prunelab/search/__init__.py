"""Optimizers in ask/tell form."""
