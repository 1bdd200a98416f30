"""Collect garbage when no key is waiting for it.

Textual makes thousands of short-lived strips a frame. Python's own collections of the older ones take up to 100 ms.
"""

import gc
import time

YOUNG_OBJECTS = 2000  # Collecting this many takes about a millisecond.
NEVER = 2**30
QUIET_SECONDS = 3
YOUNG_COLLECTIONS = 100  # before the older objects are worth a look


def collect_only_young() -> None:
    gc.freeze()
    gc.set_threshold(YOUNG_OBJECTS, NEVER, NEVER)


def collect_if_quiet(last_key: float) -> None:
    if gc.get_count()[1] > YOUNG_COLLECTIONS and time.monotonic() > last_key + QUIET_SECONDS:
        gc.collect()
