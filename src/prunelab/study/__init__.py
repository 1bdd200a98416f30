"""The selection plateau: searching fusion weights, racing candidates, and the mechanism behind an escape."""
