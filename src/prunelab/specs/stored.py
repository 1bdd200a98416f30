"""Bring the spec of a stored run up to date, so that the run opens and resumes with the settings that it had."""

from collections.abc import Mapping
from typing import Any

from prunelab.files import Json
from prunelab.specs.values import written_limit

LIMIT_KEYS = ("max_drop", "max_open_drop", "max_dissociation", "margin")


def upgraded(values: Mapping[str, Any]) -> Json:
    """Release 0.2 stored every limit on loss as a bare share. A large one needs its percent sign to be read."""
    fields = {key: _with_unit(value) if key in LIMIT_KEYS else value for key, value in values.items()}
    if isinstance(steps := fields.get("steps"), list):
        fields["steps"] = [upgraded(step) if isinstance(step, Mapping) else step for step in steps]
    return fields


def _with_unit(limit: Any) -> Any:
    if isinstance(limit, list):  # a step's table is stored as it was typed
        return [_with_unit(each) for each in limit]
    try:
        return written_limit(float(limit))
    except (TypeError, ValueError):
        return limit
