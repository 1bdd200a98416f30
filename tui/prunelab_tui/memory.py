"""The bench as it was left, kept in the runs folder for each user."""

import os
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from prunelab.files import write_json


class Memory(BaseModel):
    folder: str  # The typed paths start from this.
    kind: str
    jobs: dict[str, dict[str, Any]]  # the form of each kind of job
    subject: dict[str, Any] = {}
    tab: str = "bench"
    theme: str = "textual-dark"
    runs: list[str] = []  # the ids of those in view, the latest last
    offered: str | None = None  # the attempt whose resuming was offered last


def memory_file(root: Path) -> Path:
    return root / f"bench-{os.getuid()}.json"


def recall(root: Path) -> Memory | None:
    """Return the saved state, if there is any. Raise ValueError if its file is damaged."""
    try:
        return Memory.model_validate_json(memory_file(root).read_bytes())
    except OSError:
        return None


def keep(root: Path, memory: Memory) -> None:
    write_json(memory_file(root), memory.model_dump(mode="json"))
