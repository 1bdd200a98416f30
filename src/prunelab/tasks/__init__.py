"""The kinds of model: how each is loaded, what it is calibrated on, and how it is scored."""
