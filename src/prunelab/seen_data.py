"""What a model was trained and calibrated on, kept on the machine that made it.

A later run needs these hashes to leave seen data out of its test. In an export they would let anyone who receives it
confirm that a given prompt or data set was used, so the export holds only the id of its run.
"""

import os
from pathlib import Path

import platformdirs

from prunelab.files import Json, cache_dir, digest, json_object_in, write_json

PRIVATE_KEYS = ("training", "calibration_passages")  # These are keys of an export's record.
MARK = "seen_data_is_private"


def _path(record: Json) -> Path:
    # A cache may be emptied at any time, unless the user chose its place, as they must for the nodes of a cluster.
    home = cache_dir() if os.environ.get("PRUNELAB_CACHE") else platformdirs.user_data_path("prunelab")
    return home / "seen" / f"{digest(record.get('run'))}.json"


def without_seen_data(record: Json) -> Json:
    """Save the record's private keys on this machine, and return the rest, which may be shared."""
    shared = {key: value for key, value in record.items() if key not in PRIVATE_KEYS}
    if private := {key: record[key] for key in PRIVATE_KEYS if record.get(key)}:
        write_json(_path(record), private)
        shared[MARK] = True
    return shared


def with_seen_data(record: Json) -> Json:
    """Return an export's record with the private keys that this machine has for it."""
    return record | json_object_in(_path(record)) if record.get(MARK) else record


def lacks_seen_data(record: Json) -> bool:
    """Return whether the model has seen data of which this machine has no record."""
    return bool(record.get(MARK)) and not json_object_in(_path(record))
