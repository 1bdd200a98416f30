"""Find a source's image files, and the split and class of each, by its folders or by a table that lists them."""

import os
import unicodedata
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from prunelab.data.folders import files_under, note_skipped, readable_files, relative_names
from prunelab.data.notes import BrokenRowError, Notes, UnusableRowError, shown
from prunelab.data.splits import TEST_NAMES, TRAIN_NAMES, splits_named, usual_name
from prunelab.data.tables.class_labels import NEVER_CLASSES, label_of, usual_spellings
from prunelab.data.tables.reader import RECORD_ENDINGS, listed_files, refuse_bare_encoding
from prunelab.data.tables.records import cells_in, columns_of, ending_of, refuse_unknown_roles, texts_by_role
from prunelab.errors import InputError
from prunelab.specs.settings import IMAGE_ROLES

ENDINGS = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".avif", ".jfif")
NO_SPLIT, NO_CLASS = "all", ""
NOT_CLASSES = ("images", "unknown", "unlabeled", "unlabelled")  # These are no class if they are a split's only folder.
NestedImages = list[tuple[tuple[str, ...], Path]]  # Each image comes after the subfolders that lead to it.
Folders = Mapping[str, NestedImages]
USUAL_COLUMNS = {
    "image": (
        ("filename", "filepath", "imagepath", "imgpath", "imagefile", "file", "path"),
        ("image", "img", "imagename", "photo"),
        ("imageid", "id"),
    ),
    "label": (("label", "labels", "class"), ("classname", "category", "target", "species", "breed")),
    "split": (("split", "subset", "set"),),
}


@dataclass(frozen=True)
class ImageListing:
    splits: dict[str, list[tuple[Path, str]]]  # each image, with its class
    is_from_table: bool = False
    found_in: str | None = None  # where its labels were found, if the user may not have meant them as labels

    @property
    def files(self) -> list[Path]:
        return [file for images in self.splits.values() for file, _ in images]

    @property
    def has_classes(self) -> bool:
        return len({label.casefold() for images in self.splits.values() for _, label in images}) > 1


def is_image(file: Path) -> bool:
    return file.suffix.casefold() in ENDINGS


def folder_listing(images: Sequence[Path], root: Path, notes: Notes, *, with_classes: bool) -> ImageListing:
    """Sort images into splits and classes by their folders. Without `with_classes`, every image has NO_CLASS."""
    everything = [(file.parts[len(root.parts) : -1], file) for file in images]
    folders = _subfolders(everything)
    splits = sorted(_split_names(folders))
    parts = {usual_name(name) or name: folders[name] for name in splits} or {NO_SPLIT: everything}
    if not with_classes:
        classes = {split: {NO_CLASS: inside} for split, inside in parts.items()}
    else:
        classes = _class_folders(parts) if splits else {NO_SPLIT: folders}
    mistakable = [] if splits else _named_like_splits(list(folders))
    is_wrapped = any(list(classes[split]) != list(_subfolders(parts[split])) for split in parts if classes[split])
    labelled = {
        split: [(file, label) for label, inside in by_class.items() for file in sorted(_files(inside), key=str)]
        for split, by_class in classes.items()
        if any(by_class.values())
    }
    is_doubtful = with_classes and (mistakable or is_wrapped)
    listing = ImageListing(labelled, found_in=f"the folders of {notes.name}" if is_doubtful else None)

    in_splits = {file for inside in parts.values() for file in _files(inside)}
    if outside := [f"{inner[0]}/" if inner else file.name for inner, file in everything if file not in in_splits]:
        cause = f"they lie outside what is taken for the splits ({', '.join(splits)})"
        notes.add(f"{len(outside):,} of its images are skipped, since {cause}: {shown(list(dict.fromkeys(outside)))}")
    note_skipped(sorted(in_splits - set(listing.files)), "they lie in no class folder", root, notes)
    if with_classes and mistakable:
        notes.add(f"taken for classes, and not for splits, by what they hold: {shown(mistakable)}")
    if len(splits) == 1 and len(folders) > 1:
        notes.add(f"if {splits[0]} is a class and not a split, give its folder another name")
    if not splits and len(folders) == 1 and _holds_classes(*folders.values()):
        notes.add(f"to have the folders inside {next(iter(folders))} read as classes or splits, give it as --data")
    return listing


def _files(inside: NestedImages) -> list[Path]:
    return [file for _, file in inside]


def _subfolders(inside: NestedImages) -> dict[str, NestedImages]:
    by_name: dict[str, NestedImages] = {}
    for folders, file in inside:
        if folders:
            by_name.setdefault(folders[0], []).append((folders[1:], file))
    return dict(sorted(by_name.items()))


def _unwrapped(inside: NestedImages, classes: Container[str] = ()) -> NestedImages:
    """Skip the extra folder that an unpacked archive often has, as in seg_train/seg_train/CLASS or test/unknown/."""
    while len(folders := _subfolders(inside)) == 1:
        ((name, content),) = folders.items()
        is_wrapper = usual_name(name) or name.casefold() in NOT_CLASSES or all(deeper for deeper, _ in content)
        if name.casefold() in classes or not is_wrapper:
            break
        inside = content
    return inside


def _class_names(inside: NestedImages) -> set[str]:
    return {name.casefold() for name in _subfolders(_unwrapped(inside))}


def _class_folders(splits: Folders) -> dict[str, dict[str, NestedImages]]:
    """Return the class folders of each split. A split's only folder is a class if another split has it too."""
    known = {name for names in map(_class_names, splits.values()) if len(names) > 1 for name in names}
    return {split: _subfolders(_unwrapped(content, known)) for split, content in splits.items()}


def _holds_classes(inside: NestedImages) -> bool:
    in_folders = sum(bool(folders) for folders, _ in _unwrapped(inside))
    return len(_class_names(inside)) > 1 and 2 * in_folders > len(inside)


def _is_split_name(name: str) -> bool:
    return name.casefold() in TRAIN_NAMES + TEST_NAMES


def _named_like_splits(names: Sequence[str]) -> list[str]:
    return list(names if all(map(usual_name, names)) else filter(_is_split_name, names))


def _are_train_and_test(names: Sequence[str]) -> bool:
    return bool(splits_named(names, TRAIN_NAMES) and splits_named(names, TEST_NAMES))


def _split_names(folders: Folders) -> list[str]:
    """Return the folders that are splits. A name alone does not tell, since `train` may be a kind of vehicle."""
    named = [name for usual in TRAIN_NAMES + TEST_NAMES for name in splits_named(folders, [usual])[:1]]
    exact = list(filter(_is_split_name, named))
    nested = [name for name in named if _holds_classes(folders[name])]
    if _are_train_and_test(exact):
        has_folders = any(_class_names(folders[name]) for name in exact)
        return exact if has_folders or 2 * len(exact) >= len(folders) else []
    stems = {name.casefold().replace(usual_name(name) or "", "") for name in named}
    if len(exact) == len(folders) or (len(stems) == 1 and _are_train_and_test(named)):
        return named
    others = {name: content for name, content in folders.items() if name not in named}
    # As in training_data/ and test_images/, but not in bullet_train/ and test_tube/.
    all_begin_so = not others and all(name.casefold().startswith(TRAIN_NAMES + TEST_NAMES) for name in named)
    may_lack_exact_name = len(folders) == 1 or (all_begin_so and _are_train_and_test(named))
    main = next((name for name in nested if name in exact or may_lack_exact_name), None)
    # `valid` beside `invalid` is a class.
    if main is None or "invalid" in map(str.casefold, others) or _is_one_of_the_classes(folders[main], others):
        return []
    classes = _class_names(folders[main])
    return [name for name in named if name in exact or classes & _class_names(folders[name])]


def _is_one_of_the_classes(inside: NestedImages, others: Folders) -> bool:
    """Return whether several folders of about its size stand beside it, each with subfolders of other names."""
    classes = _class_names(inside)
    peers = [peer for peer in others.values() if 2 * len(peer) >= len(inside) and not classes & _class_names(peer)]
    return sum(map(_holds_classes, peers)) > 1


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
    find = _finder(table.parent, notes)
    rows = dict[Path, tuple[str, str, str]]()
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
    names = list(set(tops.values()))
    return tops if all(map(_is_split_name, names)) and _are_train_and_test(names) else {}


def listing_inside(
    folder: Path, files: Sequence[Path], encoding: str, columns: Mapping[str, str], notes: Notes
) -> ImageListing | None:
    """Return the images of the one table in the folder that gives them classes, or of one table for each split.

    The user may keep any table there, so one that cannot be read is refused only if --columns asks for it.
    """
    listings = dict[Path, ImageListing]()
    inner_notes = dict[Path, Notes]()
    errors = list[InputError]()
    for table in (file for file in files if _may_list_images(file.relative_to(folder))):
        inner_notes[table] = Notes(str(table), f"{notes.name}/{relative_names([table], folder)}")
        try:
            if (listing := table_listing(table, encoding, columns, inner_notes[table])).has_classes:
                listings[table] = listing
        except InputError as error:
            errors.append(error)
    refuse_bare_encoding(listings, encoding, folder)
    whole = _joined(listings, folder)
    names = relative_names(list(listings), folder)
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
    unused = readable_files([file for file in files if os.path.normpath(file) not in used], is_image, folder, notes)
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
        images = list(filter(is_image, files_under(folder, notes)))  # Files of other kinds need no note.
        for file in readable_files(images, is_image, folder, notes):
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
