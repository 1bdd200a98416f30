"""Finding and loading a model, and one interface to every kind of model."""
