"""Which files of a folder are images, and which split and class each belongs to."""

import re
from collections.abc import Sequence
from pathlib import Path

from prunelab.data.folders import note_other_endings, note_skipped, with_utf8_names
from prunelab.data.notes import NAMED_COLUMNS, Notes, listed
from prunelab.data.splits import TEST_NAMES, TRAIN_NAMES, among, usual_name

ENDINGS = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".avif", ".jfif")
NO_SPLIT, NO_CLASS = "all", ""
Listing = dict[str, list[tuple[Path, str]]]  # by split: each image, with its class
Inside = list[tuple[tuple[str, ...], Path]]  # each image, after the folders between it and the one in hand


def images_among(files: Sequence[Path], root: Path, notes: Notes) -> list[Path]:
    note_other_endings([each for each in files if each.suffix.casefold() not in ENDINGS], root, notes)
    return with_utf8_names([each for each in files if each.suffix.casefold() in ENDINGS], root, notes)


def folder_listing(images: Sequence[Path], root: Path, notes: Notes, *, with_classes: bool) -> Listing:
    """Without `with_classes`, every image of a split has NO_CLASS."""
    everything = [(each.parts[len(root.parts) : -1], each) for each in images]
    folders, listing = _subfolders(everything), Listing()
    splits = _split_folders(folders)
    for name, inside in ({name: folders[name] for name in splits} or {NO_SPLIT: everything}).items():
        in_classes = _unwrapped(inside) if splits else inside
        classes = _subfolders(in_classes) if with_classes else {NO_CLASS: inside}
        listing[name] = [(file, label) for label, own in classes.items() for file in sorted(_files(own), key=str)]
    listing = {name: own for name, own in listing.items() if own}
    used = {file for own in listing.values() for file, _ in own}
    cause = "they lie in no class folder" if with_classes else "they lie outside the splits' folders"
    note_skipped([each for each in images if each not in used], cause, root, notes)
    if not splits and with_classes and (named := [each for each in folders if _is_split_name(each)]):
        notes.add(f"taken for classes, and not for splits, by what they hold: {listed(named, NAMED_COLUMNS)}")
    return listing


def _files(inside: Inside) -> list[Path]:
    return [file for _, file in inside]


def _subfolders(inside: Inside) -> dict[str, Inside]:
    found: dict[str, Inside] = {}
    for folders, file in inside:
        if folders:
            found.setdefault(folders[0], []).append((folders[1:], file))
    return dict(sorted(found.items()))


def _unwrapped(inside: Inside) -> Inside:
    """An unpacked archive often has one folder more: seg_train/seg_train/CLASS."""
    while len(own := _subfolders(inside)) == 1 and all(len(folders) > 1 for folders, _ in inside):
        (inside,) = own.values()
    return inside


def _is_split_name(name: str) -> bool:
    return name.casefold() in TRAIN_NAMES + TEST_NAMES


def _split_folders(folders: dict[str, Inside]) -> list[str]:
    """A name alone does not tell: `train` may be a vehicle, and `valid` may stand beside `invalid`."""
    classes = {name: {each.casefold() for each in _subfolders(_unwrapped(own))} for name, own in folders.items()}
    named = [name for name in folders if usual_name(name)]
    if nested := [name for name in named if classes[name]]:
        others = [classes[name] for name in folders if name not in named and classes[name]]
        is_like_others = not others or any(classes[nested[0]] & each for each in others)
        is_alone = len(folders) == 1 or _is_split_name(nested[0])
        if _are_train_and_test(nested) or (is_alone and is_like_others):
            return named
        if len(nested) == 1 and _are_train_and_test(named) and len(named) == len(folders):  # a contest's flat test set
            return named
        return []
    exact = [name for name in named if _is_split_name(name)]
    if len(exact) == len(folders) or (_are_train_and_test(exact) and 2 * len(exact) > len(folders)):
        return exact
    stems = {re.sub(usual_name(name) or "", "", name.casefold()) for name in named}
    return named if len(named) == len(folders) and len(stems) == 1 and _are_train_and_test(named) else []


def _are_train_and_test(names: Sequence[str]) -> bool:
    return bool(among(names, TRAIN_NAMES) and among(names, TEST_NAMES))
