"""Calibration data on its way through a model: batches, the block loop, and the statistics gathered there."""
