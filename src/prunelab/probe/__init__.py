"""Asking a language model the same question in several formats."""
