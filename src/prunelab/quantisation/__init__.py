"""Quantised weights, the GPTQ solver that finds them, and their packed bytes."""
