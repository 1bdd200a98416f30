"""Images that a table lists, with their labels and perhaps their splits."""

import os
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from prunelab.data.folders import files_under, note_skipped, refuse_bare_encoding, relative_names, with_utf8_names
from prunelab.data.images.image_folders import NO_CLASS, NO_SPLIT, ImageListing, images_among, is_image
from prunelab.data.notes import BrokenRowError, Notes, UnusableRowError
from prunelab.data.splits import TEST_NAMES, TRAIN_NAMES, usual_name
from prunelab.data.tables.class_labels import NEVER_CLASSES, label_of, usual_spellings
from prunelab.data.tables.reader import RECORD_ENDINGS, is_text_table, listed_files
from prunelab.data.tables.records import cells_in, columns_of, ending_of, refuse_unknown_roles, texts_by_role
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


def table_listing(table: Path, encoding: str, columns: Mapping[str, str], notes: Notes) -> ImageListing:
    """Return the images that a table lists. Its paths start from its own folder."""
    refuse_unknown_roles(columns, IMAGE_ROLES)
    records, roles = listed_files(table, encoding, USUAL_COLUMNS, columns, notes)
    for column in [column for column, role in roles.items() if role == "split"]:
        # A column called `set` may also hold a collection's name or a fold's number.
        if not any(map(usual_name, set(map(str, cells_in(records, [column]))))):
            del roles[column]
    unused = [column for column in columns_of(records) if column not in roles]
    notes.unused(unused)
    if unused and "label" not in roles.values():
        notes.add("no column is taken for the label. --columns label=NAME names one")
    find, rows = _finder(table.parent, notes), dict[Path, tuple[str, str, str]]()
    for record in records:
        with notes.reading(record.location):
            texts = texts_by_role(record, roles)
            if empty := [role for role in roles.values() if role not in texts]:
                raise UnusableRowError(f"it has no {empty[0]}", "Fill it in, or remove the row.")
            if texts.get("label", "").casefold() in NEVER_CLASSES:
                raise UnusableRowError(f"the label {texts['label']!r} stands for none", "Give it a class.")
            if (file := find(texts["image"])) in rows:
                raise UnusableRowError("an earlier row names the same image", "Remove one.")
            split = texts.get("split", NO_SPLIT)
            rows[file] = record.location, usual_name(split) or split.casefold(), label_of(texts.get("label", NO_CLASS))
    notes.refuse_if_too_few(len(rows), "lists no images. Add a row for each, or give another table.")
    spellings = usual_spellings(label for _, _, label in rows.values())
    by_folder = {} if "split" in roles.values() else _splits_by_folder(list(rows), table.parent)
    splits: dict[str, list[tuple[Path, str]]] = {}
    for file, (row, split, label) in rows.items():
        if spellings[label].casefold() != label.casefold():  # case is ignored later, as it is in the names of folders
            notes.add(f"the label {label[:60]!r} is read as {spellings[label][:60]!r}", row)
            label = spellings[label]
        splits.setdefault(by_folder.get(file, split), []).append((file, label))
    return ImageListing(splits, is_from_table=True)


def _splits_by_folder(files: Sequence[Path], root: Path) -> dict[Path, str]:
    """Return each image's split, if every image lies in a split's folder and both train/ and test/ have some."""
    tops = {file: Path(os.path.relpath(file, root)).parts[0].casefold() for file in files}
    names = set(tops.values())
    is_split = names <= {*TRAIN_NAMES, *TEST_NAMES} and names & {*TRAIN_NAMES} and names & {*TEST_NAMES}
    return tops if is_split else {}


def listing_inside(
    folder: Path, files: Sequence[Path], encoding: str, columns: Mapping[str, str], notes: Notes
) -> ImageListing | None:
    """Return the images of the one table in the folder that gives them classes, or of one table for each split.

    The user may keep any table there, so one that cannot be read is refused only if --columns asks for it.
    """
    listings, inner_notes, errors = dict[Path, ImageListing](), dict[Path, Notes](), list[InputError]()
    for table in (file for file in files if _may_list_images(file.relative_to(folder))):
        inner_notes[table] = Notes(str(table), f"{notes.name}/{relative_names([table], folder)}")
        try:
            if (listing := table_listing(table, encoding, columns, inner_notes[table])).has_classes:
                listings[table] = listing
        except InputError as error:
            errors.append(error)
    refuse_bare_encoding(list(filter(is_text_table, listings)), encoding, folder)
    whole, names = _joined(listings, folder), relative_names(list(listings), folder)
    if whole is None:
        if listings:
            notes.add(f"each of {names} could give the classes, so none is read. Give one as --data")
        elif errors and columns:
            raise errors[0]
        elif errors:
            notes.add("no table in it gives the images classes. To learn why, give the table as --data")
        return None
    notes.add(f"the images and their classes are taken from {names}")
    for table in listings:
        notes.include(inner_notes[table])
    used = set(map(os.path.normpath, (*whole.files, *listings)))
    unused = images_among([file for file in files if os.path.normpath(file) not in used], folder, notes)
    note_skipped(unused, "no row with a label names them", folder, notes)
    return replace(whole, found_in=None if columns else names)


def _may_list_images(inside: Path) -> bool:
    """Return whether this is a table at the top of the folder, or one like the hub's train/metadata.csv."""
    *folders, name = inside.parts
    is_of_split = len(folders) == 1 and usual_name(folders[0]) and name.casefold().startswith("metadata.")
    return ending_of(inside) in RECORD_ENDINGS and bool(not folders or is_of_split)


def _joined(listings: Mapping[Path, ImageListing], folder: Path) -> ImageListing | None:
    """Join the tables' listings, if their names are those of different splits and no image is in two."""
    if len(listings) < 2:
        return next(iter(listings.values()), None)
    splits = {
        split: listing.splits[NO_SPLIT]
        for table, listing in listings.items()
        if (split := usual_name(str(table.relative_to(folder)))) and list(listing.splits) == [NO_SPLIT]
    }
    whole = ImageListing(splits, is_from_table=True)
    return whole if len(splits) == len(listings) and len(set(whole.files)) == len(whole.files) else None


def _finder(folder: Path, notes: Notes) -> Callable[[str], Path]:
    """Return a function that finds a row's image. A bare name, with or without its ending, is also sought below."""

    @cache
    def by_name() -> dict[str, list[Path]]:
        files: dict[str, list[Path]] = {}
        for file in with_utf8_names(list(filter(is_image, files_under(folder, notes))), folder, notes):
            for name in (file.name, file.stem):
                files.setdefault(_folded(name), []).append(file)
        return files

    def find(name: str) -> Path:
        written = Path(name.replace("\\", "/"))
        path = folder / written
        if os.path.isfile(path):  # noqa: PTH113 (never raises)
            if not is_image(path):
                raise BrokenRowError(f"{path.suffix or 'such'} files are not read", "Save the images as JPEG or PNG.")
            return path
        parts = list(map(_folded, written.parent.parts))
        below = by_name().get(_folded(written.name), [])
        if parts:
            below = [file for file in below if list(map(_folded, file.parent.parts[-len(parts) :])) == parts]
        if len(below) > 1:
            raise BrokenRowError("several images have that name", f"Give the path of {written.name} from {folder}.")
        if not below:
            raise BrokenRowError("its image is missing", f"Put {name[:200]!r} in {folder}, or mend the row.")
        return below[0]

    return find


def _folded(name: str) -> str:
    # A Mac writes the accents in file names as characters of their own.
    return unicodedata.normalize("NFC", name.casefold())
