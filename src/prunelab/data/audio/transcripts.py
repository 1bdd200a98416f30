"""Find the recordings that a folder or a table holds, and the transcript of each."""

import os
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from unicodedata import normalize

from prunelab.data.folders import is_hidden, note_skipped, relative_names
from prunelab.data.notes import BrokenRowError, Notes, UnusableRowError
from prunelab.data.splits import usual_name
from prunelab.data.tables.reader import RECORD_ENDINGS, listed_files, refuse_bare_encoding
from prunelab.data.tables.records import Record, columns_of, ending_of, texts_by_role
from prunelab.errors import InputError
from prunelab.files import read_text

ENDINGS = (".wav", ".flac", ".ogg", ".mp3")
MAX_TRANSCRIPT_MIB = 16
# `text` and `gold` are what --columns calls these roles for other data.
ROLES = {"audio": "audio", "transcript": "transcript", "text": "transcript", "gold": "transcript"}
FILE_NAMES = (("filename",), ("audio", "audiopath", "audiofile", "audiofilepath", "file", "filepath", "path", "wav"))
TRANSCRIPT_NAMES = (("transcription", "transcript", "text", "sentence"), ("normalizedtext", "rawtranscription"))
Transcripts = dict[Path, str | None]


def table_transcripts(table: Path, encoding: str, columns: Mapping[str, str], notes: Notes) -> Transcripts:
    """Return the recordings that a table lists, in its order. Its paths start from its own folder."""
    records, roles = _roles(table, encoding, columns, notes)
    notes.unused(columns_of(records), roles)
    transcripts: Transcripts = {}
    for record in records:
        with notes.reading(record.location):
            texts = texts_by_role(record, roles)
            if (file := _listed_file(table.parent, texts.get("audio"))) in transcripts:
                raise UnusableRowError("an earlier row names the same file", "Remove one.")
            transcripts[file] = texts.get("transcript")
    notes.refuse_if_too_few(len(transcripts), "lists no recordings. Add a row for each, or give another table.")
    return transcripts


def inner_table(table: Path, root: Path, encoding: str, columns: Mapping[str, str], notes: Notes) -> Transcripts:
    """Read a table inside the folder `root`, and add its notes to the folder's under the table's name."""
    inner = Notes(str(table), f"{notes.name}/{table.relative_to(root)}")
    transcripts = table_transcripts(table, encoding, columns, inner)
    notes.include(inner)
    return transcripts


def split_tables(root: Path, encoding: str, columns: Mapping[str, str]) -> dict[str, Path]:
    """Return the tables of recordings that are named after a split, as Common Voice's train.tsv and test.tsv are."""

    def lists_recordings(table: Path) -> bool:
        try:
            return "audio" in _roles(table, encoding, columns, Notes(str(table)))[1].values()
        except InputError:  # any other table may lie beside the recordings, and is then named as skipped
            return False

    tables = [file for file in sorted(root.iterdir()) if ending_of(file) in RECORD_ENDINGS and not is_hidden(file.name)]
    if any(map(_is_metadata, tables)):
        return {}
    splits = {table.name: table for table in tables if usual_name(table.name) and lists_recordings(table)}
    refuse_bare_encoding(splits.values(), encoding, root)
    return splits


def _roles(table: Path, encoding: str, columns: Mapping[str, str], notes: Notes) -> tuple[list[Record], dict[str, str]]:
    chosen = {ROLES[role]: name for role, name in columns.items()}
    return listed_files(table, encoding, {"audio": FILE_NAMES, "transcript": TRANSCRIPT_NAMES}, chosen, notes)


def _is_metadata(file: Path) -> bool:
    return file.name.casefold().startswith("metadata.") and ending_of(file) in RECORD_ENDINGS


def _listed_file(folder: Path, name: str | None) -> Path:
    if not name:
        raise UnusableRowError("the file name is empty", "Fill it in, or remove the row.")
    if not name.casefold().endswith(ENDINGS):
        raise BrokenRowError(f"the file is none of {', '.join(ENDINGS)}", f"Convert {name[:200]}, or add its ending.")
    spellings = (name, normalize("NFC", name), normalize("NFD", name))  # a Mac writes accents apart from their letters
    for start, spelt in product((folder, folder / "clips"), spellings):  # clips/ is Common Voice's
        file = Path(os.path.normpath(start / spelt.replace("\\", "/")))
        if _has_content(file):
            return file
    raise BrokenRowError("the file is missing or empty", f"Put {name[:200]} in {folder}, or mend the row.")


def _has_content(file: Path) -> bool:
    return os.path.isfile(file) and file.stat().st_size > 0  # noqa: PTH113 (Path.is_file raises on too long a name)


def folder_transcripts(
    root: Path, files: Sequence[Path], encoding: str, columns: Mapping[str, str], notes: Notes
) -> Transcripts:
    """Return a folder's recordings, with transcripts from metadata tables, LibriSpeech's lists or NAME.txt."""
    tables = list(filter(_is_metadata, files))
    if columns and not tables:
        raise InputError(f"--columns is given, but {notes.source} holds no metadata.csv. Give the table itself.")
    transcripts: Transcripts = {}
    for table in tables:
        for file, transcript in inner_table(table, root, encoding, columns, notes).items():
            if transcripts.setdefault(file, transcript) != transcript:
                raise InputError(f"{table} and another table differ on {file.name}. Remove one, or give one itself.")
    sounds = [file for file in files if file.suffix.casefold() in ENDINGS and _has_content(file)]
    transcripts |= {file: None for file in sounds if file not in transcripts}
    texts = {(file.parent, file.name.casefold()): file for file in files if file.suffix.casefold() == ".txt"}
    lists = [file for (_, name), file in texts.items() if name.endswith(".trans.txt")]
    in_lists = {(file.parent, name): text for file in lists for name, text in _librispeech_texts(file, encoding)}
    used = {*tables, *lists, *transcripts}
    for file in [file for file, transcript in transcripts.items() if not transcript]:
        keys = [(file.parent, f"{name}.txt".casefold()) for name in (file.stem, file.name)]
        beside = texts.get(keys[0]) or texts.get(keys[1])
        transcripts[file] = in_lists.get((file.parent, file.stem))
        if beside and not transcripts[file]:
            transcripts[file] = " ".join(read_text(beside, MAX_TRANSCRIPT_MIB, encoding).split()) or None
            used.add(beside)
    refuse_bare_encoding(sorted(used - transcripts.keys()), encoding, root)
    skipped = [file for file in files if file not in used]
    if not transcripts:
        held = f", only {relative_names(skipped, root)}" if skipped else ""
        raise InputError(f"{notes.source} holds no recordings ({', '.join(ENDINGS)}){held}.")
    note_skipped(skipped, "they are empty, or no recording or transcript of one", root, notes)
    return transcripts


def _librispeech_texts(file: Path, encoding: str) -> list[tuple[str, str]]:
    lines = (line.split() for line in read_text(file, MAX_TRANSCRIPT_MIB, encoding).split("\n"))
    return [(words[0], " ".join(words[1:])) for words in lines if len(words) > 1]
