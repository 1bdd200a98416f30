"""Which files of a folder are images, and which split and class each belongs to."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from prunelab.data.folders import note_other_endings, note_skipped, with_utf8_names
from prunelab.data.notes import Notes, shown
from prunelab.data.splits import TEST_NAMES, TRAIN_NAMES, among, usual_name

ENDINGS = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".avif", ".jfif")
NO_SPLIT, NO_CLASS = "all", ""
NOT_CLASSES = ("images", "unknown", "unlabeled", "unlabelled")  # as the only folder of a split
Inside = list[tuple[tuple[str, ...], Path]]  # the images below a folder, each after the subfolders that lead to it
Folders = Mapping[str, Inside]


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


def images_among(files: Sequence[Path], root: Path, notes: Notes) -> list[Path]:
    note_other_endings([file for file in files if not is_image(file)], root, notes)
    return with_utf8_names(list(filter(is_image, files)), root, notes)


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


def _files(inside: Inside) -> list[Path]:
    return [file for _, file in inside]


def _subfolders(inside: Inside) -> dict[str, Inside]:
    by_name: dict[str, Inside] = {}
    for folders, file in inside:
        if folders:
            by_name.setdefault(folders[0], []).append((folders[1:], file))
    return dict(sorted(by_name.items()))


def _unwrapped(inside: Inside, classes: Container[str] = ()) -> Inside:
    """Skip the extra folder that an unpacked archive often has, as in seg_train/seg_train/CLASS or test/unknown/."""
    while len(folders := _subfolders(inside)) == 1:
        ((name, content),) = folders.items()
        is_wrapper = usual_name(name) or name.casefold() in NOT_CLASSES or all(deeper for deeper, _ in content)
        if name.casefold() in classes or not is_wrapper:
            break
        inside = content
    return inside


def _class_names(inside: Inside) -> set[str]:
    return {name.casefold() for name in _subfolders(_unwrapped(inside))}


def _class_folders(splits: Folders) -> dict[str, dict[str, Inside]]:
    """Return the class folders of each split. A split's only folder is a class if another split has it too."""
    known = {name for names in map(_class_names, splits.values()) if len(names) > 1 for name in names}
    return {split: _subfolders(_unwrapped(content, known)) for split, content in splits.items()}


def _holds_classes(inside: Inside) -> bool:
    in_folders = sum(bool(folders) for folders, _ in _unwrapped(inside))
    return len(_class_names(inside)) > 1 and 2 * in_folders > len(inside)


def _is_split_name(name: str) -> bool:
    return name.casefold() in TRAIN_NAMES + TEST_NAMES


def _named_like_splits(names: Sequence[str]) -> list[str]:
    return list(names if all(map(usual_name, names)) else filter(_is_split_name, names))


def _are_train_and_test(names: Sequence[str]) -> bool:
    return bool(among(names, TRAIN_NAMES) and among(names, TEST_NAMES))


def _split_names(folders: Folders) -> list[str]:
    """Return the folders that are splits. A name alone does not tell, since `train` may be a kind of vehicle."""
    named = [name for usual in TRAIN_NAMES + TEST_NAMES for name in among(folders, [usual])[:1]]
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


def _is_one_of_the_classes(inside: Inside, others: Folders) -> bool:
    """Return whether several folders of about its size stand beside it, each with subfolders of other names."""
    classes = _class_names(inside)
    peers = [peer for peer in others.values() if 2 * len(peer) >= len(inside) and not classes & _class_names(peer)]
    return sum(map(_holds_classes, peers)) > 1
