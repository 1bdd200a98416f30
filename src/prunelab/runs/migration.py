"""Bring what an earlier release stored up to date, so that its runs open and resume as they were."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from prunelab.files import Json, read_json
from prunelab.runs.events import EventReader
from prunelab.specs.values import written_limit

LIMIT_KEYS = ("max_drop", "max_open_drop", "max_dissociation", "margin")


def upgraded_spec(values: Json) -> Json:
    """Give large limits on loss their percent sign, which release 0.2 did not store."""
    fields = {key: _with_unit(value) if key in LIMIT_KEYS else value for key, value in values.items()}
    if isinstance(steps := fields.get("steps"), list):
        fields["steps"] = [upgraded_spec(step) if isinstance(step, dict) else step for step in steps]
    return fields


def _with_unit(limit: Any) -> Any:
    if isinstance(limit, list):  # A step's table is stored as it was typed.
        return list(map(_with_unit, limit))
    with suppress(TypeError, ValueError):
        return written_limit(float(limit))
    return limit


def adopt_cell(run_folder: Path, label: str, key: str) -> None:
    """Rename what the first release saved for the cell with this label to the cell's present key."""
    if read_json(run_folder / "attempts/0001/request.json").get("environment"):  # The first release recorded none.
        return
    for event in EventReader(run_folder / "events").read():
        if (event["event"] == "cell_started" or event["event"] == "cell") and event["label"] == label:
            for name in ("cells/{}.json", "checkpoints/{}"):
                if not (new := run_folder / name.format(key)).exists():
                    with suppress(FileNotFoundError):
                        (run_folder / name.format(event["key"])).rename(new)
