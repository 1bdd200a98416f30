"""Writing a model in a runtime's format, and proving that it opens there."""
