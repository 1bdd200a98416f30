"""Readers of images, questions and text."""
