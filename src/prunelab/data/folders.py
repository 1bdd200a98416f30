"""List the files under a user's folder, with a note on each kind that is passed over."""

import os
from collections.abc import Callable, Iterator, Sequence
from itertools import filterfalse
from pathlib import Path

from prunelab.data.notes import NAMED_ROWS, Notes, listed
from prunelab.errors import InputError
from prunelab.files import is_utf8

SYSTEM_FILES = ("thumbs.db", "desktop.ini")


def is_hidden(name: str) -> bool:
    return name.startswith((".", "__MACOSX", "@eaDir")) or name.casefold() in SYSTEM_FILES


def files_under(root: Path, notes: Notes, limit: int | None = None) -> list[Path]:
    """Return the files at any depth and through links, with each folder's own files before its subfolders'."""
    files, dangling, unopened = list[Path](), list[Path](), list[Path]()
    for entry in _entries(root, (root.resolve(),), unopened):
        if entry.is_symlink() and not os.path.exists(entry):  # noqa: PTH110
            dangling.append(Path(entry))
        else:
            files.append(Path(entry))
        if limit and len(files) > limit:
            raise InputError(f"{root} holds more files than the limit of {limit:,}. Give a part of it.")
    note_skipped(dangling, "they are links to nothing", root, notes)
    if unopened:
        notes.add(f"folders that are skipped, since they cannot be opened: {relative_names(unopened, root)}")
    return files


def _entries(folder: Path, above: tuple[Path, ...], unopened: list[Path]) -> Iterator[os.DirEntry[str]]:
    """Yield all that is no folder. Add to `unopened` each subfolder that cannot be opened, such as lost+found."""
    try:
        with os.scandir(folder) as listing:
            entries = sorted((entry for entry in listing if not is_hidden(entry.name)), key=lambda entry: entry.name)
    except OSError as error:
        if len(above) == 1:
            raise InputError(f"Cannot read {folder}: {error.strerror}.") from error
        unopened.append(folder)
        return
    yield from filterfalse(_is_folder, entries)
    for inner in map(Path, filter(_is_folder, entries)):
        real = inner.resolve()
        if not any(parent.is_relative_to(real) for parent in above):  # a link may lead in a circle
            yield from _entries(inner, (*above, real), unopened)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    # An entry's own is_dir() raises on a link to itself.
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # noqa: PTH112


def readable_files(files: Sequence[Path], is_readable: Callable[[Path], bool], root: Path, notes: Notes) -> list[Path]:
    """Return the files of a readable kind whose names are UTF-8, and add notes on the others."""
    by_ending: dict[str, list[Path]] = {}
    for file in filterfalse(is_readable, files):
        by_ending.setdefault(file.suffix.casefold(), []).append(file)
    for ending, group in sorted(by_ending.items(), key=lambda item: -len(item[1]))[:NAMED_ROWS]:
        are = "files are" if len(group) > 1 else "file is"
        notes.add(f"{len(group):,} {ending or 'other'} {are} not read: {relative_names(group, root)}")
        del by_ending[ending]
    note_skipped([file for group in by_ending.values() for file in group], "they are of yet other kinds", root, notes)
    readable = list(filter(is_readable, files))
    note_skipped([file for file in readable if not is_utf8(str(file))], "their names are not UTF-8", root, notes)
    return [file for file in readable if is_utf8(str(file))]


def note_skipped(files: Sequence[Path], cause: str, root: Path, notes: Notes) -> None:
    if files:
        notes.add(f"files that are skipped, since {cause}: {relative_names(files, root)}")


def relative_names(files: Sequence[Path], root: Path) -> str:
    names = [os.fsencode(os.path.relpath(file, root)).decode(errors="backslashreplace") for file in files]
    return listed(names, 2 * NAMED_ROWS)
