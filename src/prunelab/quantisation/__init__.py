"""Quantised weights, and the GPTQ solver that finds them."""
