"""Devices, kernels and timing."""
