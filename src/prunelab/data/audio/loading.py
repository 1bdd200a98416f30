"""Load recordings, with or without transcripts, from a folder or a table. Only those that are used are decoded."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from prunelab.data.audio import transcripts
from prunelab.data.audio.transcripts import Transcripts
from prunelab.data.contents import content_fingerprint, file_hashes, is_by_name_and_size
from prunelab.data.folders import files_under, note_skipped
from prunelab.data.notes import NAMED_ROWS, Notes, listed
from prunelab.data.splits import TEST_NAMES, TRAIN_NAMES, SplitData, chosen_splits
from prunelab.data.tables.reader import RECORD_ENDINGS
from prunelab.data.tables.records import ending_of, refuse_unknown_roles
from prunelab.errors import InputError
from prunelab.files import digest

MAX_FILES = 500_000
MAX_SECONDS = 3600
# Only whole names count, since train_station/ is no split. The endings are LibriSpeech's.
SPLIT_FOLDER = re.compile(rf"({'|'.join(TRAIN_NAMES + TEST_NAMES)})(-(clean|other)(-\d+)?)?", re.IGNORECASE)
OUTSIDE_SPLITS = "what is outside the splits"


@dataclass(frozen=True)
class Recording:
    path: Path
    transcript: str | None
    content: int = 0  # a hash of the file's bytes
    labels = ()  # a recording has no class to stratify by

    def samples(self, rate: int) -> np.ndarray:
        """Return the sound as mono float32, at `rate` samples a second."""
        from scipy.signal import resample_poly

        mono, stored_rate = self.decoded()
        return resample_poly(mono, rate, stored_rate).astype(np.float32, copy=False)

    def decoded(self) -> tuple[np.ndarray, int]:
        """Return the mean of its channels, and its sampling rate."""
        with self._opened() as sound:
            if sound.frames > MAX_SECONDS * sound.samplerate:
                raise InputError(f"{self.path} is longer than the limit of {MAX_SECONDS:,} seconds. Split it.")
            mono = sound.read(dtype="float32", always_2d=True).mean(axis=1)
            rate = sound.samplerate
        if not len(mono) or not np.isfinite(mono).all():
            raise InputError(f"{self.path} holds no samples, or some that are not finite. Remove or replace it.")
        return mono, rate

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


def load_audio(
    source: str, encoding: str = "utf-8", columns: Mapping[str, str] = {}, pinned: str | None = None
) -> SplitData[Recording]:
    """Read a folder, or a table that lists files. Within a split, all recordings have a transcript or none.

    `pinned` is the fingerprint that a run began with. A run from release 0.2 keeps its form, by names and sizes.
    """
    refuse_unknown_roles(columns, list(transcripts.ROLES))
    path = Path(os.path.normpath(Path(source).absolute()))
    notes = Notes(source, path.resolve().name)
    root = path if path.is_dir() else path.parent
    by_name_and_size = is_by_name_and_size(pinned)
    tables = transcripts.split_tables(root, encoding, columns) if path.is_dir() and not by_name_and_size else {}
    splits = {} if tables else _by_split(_transcripts(path, encoding, columns, notes), root, notes)

    def read(split: str) -> Transcripts:
        if split not in splits:  # A split's table is read only if it is used.
            splits[split] = transcripts.inner_table(tables[split], root, encoding, columns, notes)
        return splits[split]

    used = chosen_splits(list(tables or splits), lambda split: any(read(split).values()), notes)
    train, test = ([] if split is None else _recordings(read(split), split, root, notes) for split in used)
    if not test:
        raise notes.refusal(f"{source} has no recording that can be read to test on.")

    def identity(recording: Recording) -> tuple[Any, ...]:
        if by_name_and_size:
            return os.path.relpath(recording.path, root), recording.path.stat().st_size, recording.transcript
        return recording.content, recording.transcript

    fingerprint = digest if by_name_and_size else content_fingerprint
    identities = [list(map(identity, split)) for split in (train, test)]
    return SplitData(train, test, fingerprint(*identities), notes.sentences())


def first_readable(recordings: Sequence[Recording], count: int, note: Callable[[str], None]) -> list[Recording]:
    """Return the first `count` recordings that decode to their end, and tell `note` of those that are passed over."""
    readable, damaged = list[Recording](), list[str]()
    for recording in recordings:
        if len(readable) == count:
            break
        try:
            recording.decoded()
            readable.append(recording)
        except InputError:
            damaged.append(recording.path.name)
    if damaged:
        note(f"Recordings that are damaged or empty are set aside: {listed(damaged, 2 * NAMED_ROWS)}.")
    if recordings and count and not readable:
        raise InputError(f"{listed(damaged, NAMED_ROWS)} cannot be decoded. Save the recordings again as WAV.")
    return readable


def _transcripts(path: Path, encoding: str, columns: Mapping[str, str], notes: Notes) -> Transcripts:
    if path.is_dir():
        return transcripts.folder_transcripts(path, _files(path, notes), encoding, columns, notes)
    if path.is_file() and ending_of(path) in RECORD_ENDINGS:
        return transcripts.table_transcripts(path, encoding, columns, notes)
    cause = "is no folder or table" if path.exists() else "does not exist"
    endings = ", ".join(transcripts.ENDINGS)
    raise InputError(f"{notes.source} {cause}. Give a folder of {endings} files, or a table that lists them.")


def _files(root: Path, notes: Notes) -> list[Path]:
    """Return each file once, though a link may lead to its folder again."""
    files = files_under(root, notes, MAX_FILES)
    first = dict[Path, Path]()
    folders = {first.setdefault(folder.resolve(), folder) for folder in dict.fromkeys(file.parent for file in files)}
    note_skipped([file for file in files if file.parent not in folders], "they are read by another path", root, notes)
    return [file for file in files if file.parent in folders]


def _by_split(texts: Transcripts, root: Path, notes: Notes) -> dict[str, Transcripts]:
    splits: dict[str, Transcripts] = {}
    for file, transcript in texts.items():
        folders = file.parent.relative_to(root).parts if file.is_relative_to(root) else ()
        splits.setdefault(next(filter(SPLIT_FOLDER.fullmatch, folders), OUTSIDE_SPLITS), {})[file] = transcript
    if OUTSIDE_SPLITS in splits and len(splits) > 1:
        note_skipped(list(splits.pop(OUTSIDE_SPLITS)), "they lie outside the splits' folders", root, notes)
    return splits


def _recordings(texts: Transcripts, split: str, root: Path, notes: Notes) -> list[Recording]:
    if not any(texts.values()):
        notes.add("no transcripts were found" + ("" if split == OUTSIDE_SPLITS else f" for {split}"))
    else:
        note_skipped([file for file, text in texts.items() if not text], "they have no transcript", root, notes)
        texts = {file: text for file, text in texts.items() if text}
    recordings = []
    for recording in map(Recording, texts, texts.values(), file_hashes(list(texts)).tolist()):
        with suppress(InputError):
            if recording.seconds > 0:
                recordings.append(recording)
    unopened = texts.keys() - {recording.path for recording in recordings}
    note_skipped(sorted(unopened), "they cannot be read as sound", root, notes)
    return recordings
