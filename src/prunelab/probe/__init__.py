"""Asking a language model the same question in several formats, in this process or through a server."""
