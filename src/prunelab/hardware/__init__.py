"""Devices, kernels, offloading to disk, and timing."""
