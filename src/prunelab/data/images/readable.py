"""Set aside the images that cannot be decoded, before any of them is given a role."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from prunelab.data.contents import READERS
from prunelab.data.images.loading import Split
from prunelab.data.images.pixels import fault_of, short_name
from prunelab.data.notes import NAMED_ROWS

CHECKED_AT_ONCE = 256


class Readability:
    """A check that decodes each image at most once, and only as many as a run uses. It tells `note` of failures."""

    def __init__(self, note: Callable[[str], None]) -> None:
        self._note = note
        self._is_readable: dict[int, bool] = {}  # by content

    def screened(self, split: Split, count: int) -> Split:
        """Return the split without as many faulty images as it takes for its first `count` to be readable."""
        kept, faults, start = np.ones(len(split), bool), list[str](), 0
        while start < len(split) and (needed := count - int(kept[:start].sum())) > 0:
            part = split.take(slice(start, start + min(needed, CHECKED_AT_ONCE)))
            faults += self._check(part.take([key not in self._is_readable for key in part.contents.tolist()]))
            kept[start : start + len(part)] = [self._is_readable[key] for key in part.contents.tolist()]
            start += len(part)
        if faults:
            more = f"; and {len(faults) - NAMED_ROWS:,} more" if len(faults) > NAMED_ROWS else ""
            self._note(f"Images that cannot be read are set aside: {'; '.join(faults[:NAMED_ROWS])}{more}.")
        return split.take(kept)

    def first(self, split: Split, count: int) -> Split:
        return self.screened(split, count).take(slice(count))

    def _check(self, split: Split) -> list[str]:
        cells = split.cells()
        with ThreadPoolExecutor(READERS) as pool:
            faults = list(pool.map(fault_of, cells))
        self._is_readable |= zip(split.contents.tolist(), (fault is None for fault in faults), strict=True)
        named = zip(cells, split.rows.tolist(), faults, strict=True)
        return [f"{short_name(cell, row)} ({fault})" for cell, row, fault in named if fault]
