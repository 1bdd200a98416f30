"""Images that a table lists, with their labels and perhaps their splits."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path

from prunelab.data.fields import (
    chosen_roles,
    file_records,
    refuse_unknown_roles,
    shown,
    texts_by_role,
    usual_roles,
)
from prunelab.data.folders import files_under
from prunelab.data.image_folders import ENDINGS, NO_CLASS, NO_SPLIT, Listing
from prunelab.data.notes import BrokenRowError, Notes, UnusableRowError
from prunelab.data.records import columns_of, plain
from prunelab.errors import InputError
from prunelab.specs.jobs import IMAGE_ROLES

USUAL_COLUMNS = {
    "image": (
        ("filename", "filepath", "imagepath", "imgpath", "imagefile", "file", "path"),
        ("image", "img", "imagename", "photo"),
        ("imageid", "id"),
    ),
    "label": (("label", "labels", "class"), ("classname", "category", "target", "species", "breed")),
    "split": (("split", "subset", "set"),),
}
REMEDY = "Name yours with --columns image=NAME,label=NAME."


def table_listing(table: Path, encoding: str, columns: Mapping[str, str], notes: Notes) -> Listing:
    """Its paths start from its own folder. A bare name, with or without its ending, is also looked for below it."""
    refuse_unknown_roles(columns, IMAGE_ROLES)
    known = {name for names in USUAL_COLUMNS["image"] for name in names} | set(map(plain, columns.values()))
    records = file_records(table, encoding, [lambda row: bool(known & set(map(plain, row)))], notes)
    if not records:
        raise InputError(f"{notes.source}: found no rows under a header such as file_name,label. {REMEDY}")
    roles, find = _roles(columns_of(records), columns, notes), _finder(table.parent, notes)
    listing, seen = Listing(), set[Path]()
    for record in records:
        with notes.reading(record.row):
            texts = texts_by_role(record, roles)
            if "label" in roles.values() and "label" not in texts:
                raise UnusableRowError("it has no label", "Give each image one.")
            if (file := find(texts.get("image", ""))) in seen:
                raise UnusableRowError("an earlier row names the same image", "Remove one.")
            seen.add(file)
            listing.setdefault(texts.get("split", NO_SPLIT).casefold(), []).append((file, texts.get("label", NO_CLASS)))
    notes.refuse_if_too_few(len(seen))
    return listing


def _roles(names: Sequence[str], chosen: Mapping[str, str], notes: Notes) -> dict[str, str]:
    roles = chosen_roles(names, chosen, notes.source)
    for role, tiers in USUAL_COLUMNS.items():
        roles |= usual_roles(names, roles, role, tiers, notes.source)
    if "image" not in roles.values():
        raise InputError(f"{notes.source} has no file names among its columns {shown(names)}. {REMEDY}")
    unused = [each for each in names if each not in roles]
    notes.unused(unused)
    if unused and "label" not in roles.values():
        notes.add("no column is taken for the label. --columns label=NAME names one")
    return roles


def _finder(folder: Path, notes: Notes) -> Callable[[str], Path]:
    @cache
    def by_name() -> dict[str, list[Path]]:
        found: dict[str, list[Path]] = {}
        for file in files_under(folder, notes):
            for name in (file.name, file.stem) if file.suffix.casefold() in ENDINGS else ():
                found.setdefault(name.casefold(), []).append(file)
        return found

    def find(name: str) -> Path:
        path = folder / name.replace("\\", "/")
        if os.path.isfile(path):  # noqa: PTH113 (never raises)
            if path.suffix.casefold() not in ENDINGS:
                raise BrokenRowError(f"{path.suffix or 'such'} files are not read", "Save the images as JPEG or PNG.")
            return path
        parts = [each.casefold() for each in Path(name.replace("\\", "/")).parent.parts]
        below = [
            file
            for file in by_name().get(path.name.casefold(), [])
            if not parts or [each.casefold() for each in file.parent.parts[-len(parts) :]] == parts
        ]
        if len(below) > 1:
            raise BrokenRowError("several images have that name", f"Give the path of {path.name} from {folder}.")
        if not below:
            raise BrokenRowError("its image is missing", f"Put {name!r} in {folder}, or mend the row.")
        return below[0]

    return find
