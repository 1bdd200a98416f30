"""Recordings, with transcripts or without, from a folder or a table of files. Only those that are used are decoded."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np

from prunelab.data.audio.transcripts import (
    ENDINGS,
    ROLES,
    Transcripts,
    folder_transcripts,
    split_tables,
    table_transcripts,
)
from prunelab.data.contents import content_fingerprint, file_hashes, is_by_name_and_size
from prunelab.data.folders import files_under, note_skipped
from prunelab.data.notes import NAMED_ROWS, Notes, listed
from prunelab.data.splits import TEST_NAMES, TRAIN_NAMES, chosen_splits
from prunelab.data.tables.fields import RECORD_ENDINGS, refuse_unknown_roles
from prunelab.data.tables.records import ending_of
from prunelab.errors import InputError
from prunelab.files import digest

MAX_FILES = 500_000
MAX_SECONDS = 3600
# Whole names only, since train_station/ is no split. The endings are LibriSpeech's.
SPLIT_FOLDER = re.compile(rf"({'|'.join(TRAIN_NAMES + TEST_NAMES)})(-(clean|other)(-\d+)?)?", re.IGNORECASE)
NO_SPLIT = "what is outside the splits"


@dataclass(frozen=True)
class Recording:
    path: Path
    transcript: str | None
    content: int = 0  # a hash of the file's bytes
    labels = ()  # a recording has no class to stratify by

    def samples(self, rate: int) -> np.ndarray:
        """Mono float32, at `rate` samples a second."""
        from scipy.signal import resample_poly

        mono, own_rate = self.decoded()
        return resample_poly(mono, rate, own_rate).astype(np.float32, copy=False)

    def decoded(self) -> tuple[np.ndarray, int]:
        """Return the mean of its channels, and its sampling rate."""
        with self._opened() as sound:
            if sound.frames > MAX_SECONDS * sound.samplerate:
                raise InputError(f"{self.path} is longer than the limit of {MAX_SECONDS:,} seconds. Split it.")
            mono, own_rate = sound.read(dtype="float32", always_2d=True).mean(axis=1), sound.samplerate
        if not len(mono) or not np.isfinite(mono).all():
            raise InputError(f"{self.path} holds no samples, or some that are not finite. Remove or replace it.")
        return mono, own_rate

    @cached_property
    def seconds(self) -> float:
        with self._opened() as sound:
            return sound.frames / sound.samplerate

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        import soundfile

        try:
            with soundfile.SoundFile(os.fsencode(self.path)) as sound:
                yield sound
        except soundfile.LibsndfileError as error:
            cause = error.error_string.rstrip(".") if self.path.exists() else "it is gone"
            raise InputError(f"Cannot read {self.path}: {cause}. Remove it, or save it again as WAV.") from error


@dataclass(frozen=True)
class AudioData:
    name: str
    train: list[Recording]  # empty if the source has no split of its own for training
    test: list[Recording]  # everything, if it has no splits
    fingerprint: str
    notes: list[str]


def load_audio(
    source: str, encoding: str = "utf-8", columns: Mapping[str, str] = {}, pinned: str | None = None
) -> AudioData:
    """Read a folder, or a table that lists files. Within a split, all recordings have a transcript or none.

    `pinned` is the fingerprint that a run began with. A run from release 0.2 keeps its form, by names and sizes.
    """
    refuse_unknown_roles(columns, list(ROLES))
    path = Path(os.path.normpath(Path(source).absolute()))
    notes, root = Notes(source, path.resolve().name), path if path.is_dir() else path.parent
    read: Callable[[str], Transcripts]
    if path.is_dir() and not is_by_name_and_size(pinned) and (tables := split_tables(root, encoding, columns)):
        names = list(tables)

        @cache
        def read(split: str) -> Transcripts:
            own = Notes(str(tables[split]), f"{notes.name}/{split}")
            found = table_transcripts(tables[split], encoding, columns, own)
            notes.include(own)
            return found

    else:
        splits = _by_split(_transcripts(path, encoding, columns, notes), root, notes)
        names, read = list(splits), splits.__getitem__
    used = chosen_splits(names, lambda split: any(read(split).values()), notes)
    train, test = ([] if split is None else _recordings(read(split), split, root, notes) for split in used)
    if not test:
        raise InputError(" ".join([f"{source} has no recording that can be read to test on.", *notes.sentences()]))
    if is_by_name_and_size(pinned):
        names_and_sizes = (
            [(os.path.relpath(each.path, root), each.path.stat().st_size, each.transcript) for each in split]
            for split in (train, test)
        )
        return AudioData(source, train, test, digest(*names_and_sizes), notes.sentences())
    contents = ([(each.content, each.transcript) for each in split] for split in (train, test))
    return AudioData(source, train, test, content_fingerprint(*contents), notes.sentences())


def first_readable(recordings: Sequence[Recording], count: int, note: Callable[[str], None]) -> list[Recording]:
    """Return the first `count` recordings that decode to their end, and tell `note` of those that are passed over."""
    readable, damaged = list[Recording](), list[str]()
    for each in recordings:
        if len(readable) == count:
            break
        try:
            each.decoded()
            readable.append(each)
        except InputError:
            damaged.append(each.path.name)
    if damaged:
        note(f"Recordings that are damaged or empty are set aside: {listed(damaged, 2 * NAMED_ROWS)}.")
    if recordings and count and not readable:
        raise InputError(f"{listed(damaged, NAMED_ROWS)} cannot be decoded. Save the recordings again as WAV.")
    return readable


def _transcripts(path: Path, encoding: str, columns: Mapping[str, str], notes: Notes) -> Transcripts:
    if path.is_dir():
        return folder_transcripts(path, _files(path, notes), encoding, columns, notes)
    if path.is_file() and ending_of(path) in RECORD_ENDINGS:
        return table_transcripts(path, encoding, columns, notes)
    cause = "is no folder or table" if path.exists() else "does not exist"
    raise InputError(
        f"{notes.source} {cause}. Give a folder of {', '.join(ENDINGS)} files, or a table that lists them."
    )


def _files(root: Path, notes: Notes) -> list[Path]:
    """Each once, though a link may lead to its folder again."""
    files, first = files_under(root, notes, MAX_FILES), dict[Path, Path]()
    folders = {first.setdefault(each.resolve(), each) for each in dict.fromkeys(file.parent for file in files)}
    note_skipped([each for each in files if each.parent not in folders], "they are read by another path", root, notes)
    return [each for each in files if each.parent in folders]


def _by_split(found: Transcripts, root: Path, notes: Notes) -> dict[str, Transcripts]:
    splits: dict[str, Transcripts] = {}
    for file, transcript in found.items():
        folders = file.parent.relative_to(root).parts if file.is_relative_to(root) else ()
        splits.setdefault(next(filter(SPLIT_FOLDER.fullmatch, folders), NO_SPLIT), {})[file] = transcript
    if NO_SPLIT in splits and len(splits) > 1:
        note_skipped(list(splits.pop(NO_SPLIT)), "they lie outside the splits' folders", root, notes)
    return splits


def _recordings(found: Transcripts, split: str, root: Path, notes: Notes) -> list[Recording]:
    if not any(found.values()):
        notes.add(f"no transcripts were found{'' if split == NO_SPLIT else f' for {split}'}")
    else:
        note_skipped([file for file, said in found.items() if not said], "they have no transcript", root, notes)
        found = {file: said for file, said in found.items() if said}
    recordings = list(map(Recording, found, found.values(), file_hashes(list(found)).tolist()))
    unopened = {each.path for each in recordings if not _opens(each)}
    note_skipped(sorted(unopened), "they cannot be read as sound", root, notes)
    return [each for each in recordings if each.path not in unopened]


def _opens(recording: Recording) -> bool:
    try:
        return recording.seconds > 0
    except InputError:
        return False
