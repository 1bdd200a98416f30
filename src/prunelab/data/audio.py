"""Recordings, with transcripts or without, from a folder or a table of files. Only those that are used are decoded."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from prunelab.data.fields import RECORD_ENDINGS, refuse_unknown_roles
from prunelab.data.folders import files_under, note_skipped
from prunelab.data.notes import Notes
from prunelab.data.records import ending_of
from prunelab.data.splits import TEST_NAMES, TRAIN_NAMES, chosen_splits
from prunelab.data.transcripts import ENDINGS, ROLES, Transcripts, folder_transcripts, table_transcripts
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
    labels = ()  # a recording has no class to stratify by

    @property
    def content(self) -> Path:
        return self.path

    def samples(self, rate: int) -> np.ndarray:
        """Mono float32, at `rate` samples a second."""
        from scipy.signal import resample_poly

        with self._opened() as sound:
            if sound.frames > MAX_SECONDS * sound.samplerate:
                raise InputError(f"{self.path} is longer than the limit of {MAX_SECONDS:,} seconds. Split it.")
            mono, own_rate = sound.read(dtype="float32", always_2d=True).mean(axis=1), sound.samplerate
        if not len(mono) or not np.isfinite(mono).all():
            raise InputError(f"{self.path} holds no samples, or some that are not finite. Remove or replace it.")
        return resample_poly(mono, rate, own_rate).astype(np.float32, copy=False)

    @property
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


def load_audio(source: str, encoding: str = "utf-8", columns: Mapping[str, str] = {}) -> AudioData:
    """`source` is a folder, or a table that lists files. Within a split, all recordings have a transcript or none."""
    refuse_unknown_roles(columns, list(ROLES))
    path = Path(os.path.normpath(Path(source).absolute()))
    notes, root = Notes(source, path.resolve().name), path if path.is_dir() else path.parent
    if path.is_dir():
        found = folder_transcripts(root, _files(root, notes), encoding, columns, notes)
    elif path.is_file() and ending_of(path) in RECORD_ENDINGS:
        found = table_transcripts(path, encoding, columns, notes)
    else:
        cause = "is no folder or table" if path.exists() else "does not exist"
        raise InputError(f"{source} {cause}. Give a folder of {', '.join(ENDINGS)} files, or a table that lists them.")
    splits = _by_split(found, root, notes)
    used = chosen_splits(list(splits), lambda split: any(splits[split].values()), notes)
    train, test = ([] if split is None else _recordings(splits[split], split, root, notes) for split in used)
    contents = (
        [(os.path.relpath(each.path, root), each.path.stat().st_size, each.transcript) for each in split]
        for split in (train, test)
    )
    return AudioData(source, train, test, digest(*contents), notes.sentences())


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
        return [Recording(file, None) for file in found]
    note_skipped([file for file, transcript in found.items() if not transcript], "they have no transcript", root, notes)
    return [Recording(file, transcript) for file, transcript in found.items() if transcript]
