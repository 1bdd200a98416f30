"""A small model-written sample of general text, which shows what a model lost outside the user's own data."""

from pathlib import Path

from prunelab.files import read_json


def general_texts() -> dict[str, list[str]]:
    """Return the passages of each kind of text: prose, code and other languages. Nothing is calibrated on them."""
    return read_json(Path(__file__).parent / "builtin" / "general.json")
