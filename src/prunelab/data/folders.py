"""The files under a user's folder, and a note on each kind that is passed over."""

import codecs
import os
from collections.abc import Iterator, Sequence
from itertools import filterfalse
from pathlib import Path

from prunelab.data.notes import NAMED_ROWS, Notes, listed
from prunelab.errors import InputError
from prunelab.files import encoding_of, is_utf8

SYSTEM_FILES = ("thumbs.db", "desktop.ini")


def is_hidden(name: str) -> bool:
    return name.startswith((".", "__MACOSX", "@eaDir")) or name.casefold() in SYSTEM_FILES


def files_under(root: Path, notes: Notes, limit: int | None = None) -> list[Path]:
    """Return the files at any depth and through links, with each folder's own files before its subfolders'."""
    files, dangling, closed = list[Path](), list[Path](), list[Path]()
    for entry in _entries(root, (root.resolve(),), closed):
        if entry.is_symlink() and not os.path.exists(entry):  # noqa: PTH110
            dangling.append(Path(entry))
        else:
            files.append(Path(entry))
        if limit and len(files) > limit:
            raise InputError(f"{root} holds more files than the limit of {limit:,}. Give a part of it.")
    note_skipped(dangling, "they are links to nothing", root, notes)
    if closed:
        notes.add(f"folders that are skipped, since they cannot be opened: {relative_names(closed, root)}")
    return files


def _entries(folder: Path, above: tuple[Path, ...], closed: list[Path]) -> Iterator[os.DirEntry[str]]:
    """Yield all that is no folder. Add to `closed` each subfolder that cannot be opened, such as lost+found."""
    try:
        with os.scandir(folder) as listing:
            entries = sorted((entry for entry in listing if not is_hidden(entry.name)), key=lambda entry: entry.name)
    except OSError as error:
        if len(above) == 1:
            raise InputError(f"Cannot read {folder}: {error.strerror}.") from error
        closed.append(folder)
        return
    yield from filterfalse(_is_folder, entries)
    for inner in map(Path, filter(_is_folder, entries)):
        real = inner.resolve()
        if not any(parent.is_relative_to(real) for parent in above):  # a link may lead in a circle
            yield from _entries(inner, (*above, real), closed)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    # An entry's own is_dir() raises on a link to itself.
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # noqa: PTH112


def with_utf8_names(files: Sequence[Path], root: Path, notes: Notes) -> list[Path]:
    note_skipped([file for file in files if not is_utf8(str(file))], "their names are not UTF-8", root, notes)
    return [file for file in files if is_utf8(str(file))]


def refuse_bare_encoding(files: Sequence[Path], encoding: str, root: Path) -> None:
    """Refuse an --encoding that names no file and would apply to several, since a wrong one garbles text silently."""
    named = ",".join(part for part in encoding.split(",") if "=" in part)
    reached = [file for file in files if encoding_of(file, f"{named},?") == "?"]
    bare = encoding_of(reached[0], encoding) if len(reached) > 1 else "utf-8"
    if codecs.lookup(bare).name not in ("utf-8", "utf-8-sig"):
        raise InputError(
            f"--encoding {bare} would apply to {len(reached):,} files in {root}. Name those that are not UTF-8, as in "
            f"--encoding {reached[0].name}={bare}, or all of them with --encoding {root.resolve().name}={bare}."
        )


def note_skipped(files: Sequence[Path], cause: str, root: Path, notes: Notes) -> None:
    if files:
        notes.add(f"files that are skipped, since {cause}: {relative_names(files, root)}")


def note_other_endings(files: Sequence[Path], root: Path, notes: Notes) -> None:
    by_ending: dict[str, list[Path]] = {}
    for file in files:
        by_ending.setdefault(file.suffix.casefold(), []).append(file)
    for ending, group in sorted(by_ending.items(), key=lambda item: -len(item[1]))[:NAMED_ROWS]:
        are = "files are" if len(group) > 1 else "file is"
        notes.add(f"{len(group):,} {ending or 'other'} {are} not read: {relative_names(group, root)}")
        del by_ending[ending]
    note_skipped([file for group in by_ending.values() for file in group], "they are of yet other kinds", root, notes)


def relative_names(files: Sequence[Path], root: Path) -> str:
    names = [os.fsencode(os.path.relpath(file, root)).decode(errors="backslashreplace") for file in files]
    return listed(names, 2 * NAMED_ROWS)
