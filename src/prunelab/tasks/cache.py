"""What a worker keeps between runs: one model, and the last few things made from it."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from prunelab.hardware.devices import release_memory

T = TypeVar("T")


class WorkerCache:
    def __init__(self) -> None:
        self._items: dict[str, tuple[Hashable, Any]] = {}
        self.given: Any = None  # a caller's model in memory, which stands for the spec's

    def get(self, slot: str, key: Hashable, make: Callable[[], T]) -> T:
        """Return what is in the slot if it has this key. Otherwise make it, once the old one has left memory."""
        if slot in self._items and self._items[slot][0] != key:
            del self._items[slot]
            if slot == "model":
                self.clear()
        if slot not in self._items:
            self._items[slot] = (key, make())
        return self._items[slot][1]

    def forget(self, slot: str) -> None:
        """Empty the slot, for a caller that will change what was in it."""
        del self._items[slot]

    def clear(self) -> None:
        self._items.clear()
        release_memory()
