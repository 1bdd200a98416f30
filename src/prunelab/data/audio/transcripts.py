"""Which recordings a folder or a table holds, and what is said in each."""

import os
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from unicodedata import normalize

from prunelab.data.folders import is_hidden, note_skipped, refuse_bare_encoding, relative_names
from prunelab.data.notes import BrokenRowError, Notes, UnusableRowError
from prunelab.data.splits import usual_name
from prunelab.data.tables.fields import RECORD_ENDINGS, is_text_table, listed_files, texts_by_role
from prunelab.data.tables.records import Record, columns_of, ending_of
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
    """In the table's order. Its paths start from its own folder."""
    records, roles = _roles(table, encoding, columns, notes)
    notes.unused([each for each in columns_of(records) if each not in roles])
    found: Transcripts = {}
    for record in records:
        with notes.reading(record.row):
            texts = texts_by_role(record, roles)
            if (file := _listed_file(table.parent, texts.get("audio"))) in found:
                raise UnusableRowError("an earlier row names the same file", "Remove one.")
            found[file] = texts.get("transcript")
    notes.refuse_if_too_few(len(found))
    if not found:
        raise InputError(f"{notes.source} lists no recordings. Add a row for each, or give another table.")
    return found


def split_tables(root: Path, encoding: str, columns: Mapping[str, str]) -> dict[str, Path]:
    """Return the tables of recordings that are named after a split, as Common Voice's train.tsv and test.tsv are."""

    def lists_recordings(table: Path) -> bool:
        try:
            return "audio" in _roles(table, encoding, columns, Notes(str(table), table.name))[1].values()
        except InputError:  # any other table may lie beside the recordings, and is then named as skipped
            return False

    tables = [each for each in sorted(root.iterdir()) if ending_of(each) in RECORD_ENDINGS and not is_hidden(each.name)]
    if any(map(_is_metadata, tables)):
        return {}
    found = {each.name: each for each in tables if usual_name(each.name) and lists_recordings(each)}
    refuse_bare_encoding(list(filter(is_text_table, found.values())), encoding, root)
    return found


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
        if _has_content(file := Path(os.path.normpath(start / spelt.replace("\\", "/")))):
            return file
    raise BrokenRowError("the file is missing or empty", f"Put {name[:200]} in {folder}, or mend the row.")


def _has_content(file: Path) -> bool:
    try:
        return file.is_file() and file.stat().st_size > 0
    except OSError:  # such as a name that is too long
        return False


def folder_transcripts(
    root: Path, files: Sequence[Path], encoding: str, columns: Mapping[str, str], notes: Notes
) -> Transcripts:
    """From metadata tables, or else LibriSpeech's lists, or else NAME.txt."""
    tables = list(filter(_is_metadata, files))
    if columns and not tables:
        raise InputError(f"--columns is given, but {notes.source} holds no metadata.csv. Give the table itself.")
    found: Transcripts = {}
    for table in tables:
        own = Notes(str(table), f"{notes.name}/{table.relative_to(root)}")
        for file, transcript in table_transcripts(table, encoding, columns, own).items():
            if found.setdefault(file, transcript) != transcript:
                raise InputError(f"{table} and another table differ on {file.name}. Remove one, or give one itself.")
        notes.include(own)
    sounds = [each for each in files if each.suffix.casefold() in ENDINGS and _has_content(each)]
    found |= {each: None for each in sounds if each not in found}
    texts = {(each.parent, each.name.casefold()): each for each in files if each.suffix.casefold() == ".txt"}
    lists = [each for (_, name), each in texts.items() if name.endswith(".trans.txt")]
    said = {(each.parent, name): text for each in lists for name, text in _listed_texts(each, encoding)}
    used = {*tables, *lists, *found}
    for file in [each for each, transcript in found.items() if not transcript]:
        names = (f"{file.stem}.txt", f"{file.name}.txt")
        beside = next((texts[key] for name in names if (key := (file.parent, name.casefold())) in texts), None)
        found[file] = said.get((file.parent, file.stem))
        if beside and not found[file]:
            found[file] = " ".join(read_text(beside, MAX_TRANSCRIPT_MIB, encoding).split()) or None
            used.add(beside)
    refuse_bare_encoding(sorted(filter(is_text_table, used - found.keys())), encoding, root)
    skipped = [each for each in files if each not in used]
    if not found:
        held = f", only {relative_names(skipped, root)}" if skipped else ""
        raise InputError(f"{notes.source} holds no recordings ({', '.join(ENDINGS)}){held}.")
    note_skipped(skipped, "they are empty, or no recording or transcript of one", root, notes)
    return found


def _listed_texts(file: Path, encoding: str) -> list[tuple[str, str]]:
    lines = (line.split() for line in read_text(file, MAX_TRANSCRIPT_MIB, encoding).split("\n"))
    return [(words[0], " ".join(words[1:])) for words in lines if len(words) > 1]
