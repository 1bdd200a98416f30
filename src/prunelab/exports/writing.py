"""Writing a model into a draft folder, and checking it there."""

from collections.abc import Sequence
from pathlib import Path
from pkgutil import resolve_name

import torch

from prunelab.exports.base import Export, RuntimeSetup
from prunelab.exports.side_files import copy_side_files, remove_local_paths
from prunelab.files import RECORD, Json, write_json
from prunelab.formats import FORMATS
from prunelab.models.base import Model
from prunelab.results.prune import RuntimeCheck
from prunelab.seen_data import without_seen_data
from prunelab.specs.jobs import FORMAT


def export_for(format_name: str) -> Export:
    entry = FORMATS[format_name]
    return resolve_name(entry.implementation)(entry)


@torch.no_grad()
def export(
    model: Model,
    formats: Sequence[str],
    draft: Path,
    dtype: torch.dtype,
    record: Json,
    setup: RuntimeSetup | None = None,
    file_name: str | None = None,
) -> RuntimeCheck:
    """Write a model on the host in each format, with the `record` of what prunelab did. Return the last one's check."""
    record = without_seen_data(record)
    for writer in map(export_for, formats):
        path = draft / (file_name or writer.format.file_name)
        writer.write(model, path, dtype, record)
        remove_local_paths(draft)
        check = writer.verify(model, path, setup or RuntimeSetup())
    if FORMATS[formats[0]].ending and model.source:  # A folder has all of its source's side files already.
        copy_side_files(model.source, draft, licences_only=True)
    if not (draft / RECORD).exists():
        write_json(draft / RECORD, record | {"export": formats[0], "format": FORMAT})
    return check
