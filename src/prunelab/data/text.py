"""Calibration and perplexity text, cut into windows of tokens."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from prunelab.data.documents import KEPT_KEYS, document, file_text, text_files
from prunelab.data.hub import Kept, reaching
from prunelab.data.notes import Notes
from prunelab.data.records import plain
from prunelab.errors import InputError
from prunelab.files import Json
from prunelab.progress import SILENT, Progress
from prunelab.specs.catalogue import BUILT_IN
from prunelab.specs.jobs import ProbeSpec, PruneSpec, StudySpec

BUILT_IN_TEXT = Path(__file__).parent / "builtin" / "calibration.txt"
PIECE_CHARS = 4_000_000  # tokenised at a time; WikiText-2's test split is one piece
POOL = 8  # random windows are drawn from this many times as many
COUNTED_TOKENS = 4_000_000
STREAMED_WINDOWS = 256  # of an endless set, for perplexity, as the papers take of C4
# (hub id, config, split for calibration, split for perplexity)
HUB_SETS = {
    "c4": ("allenai/c4", "en", "train", "validation"),
    "wikitext2": ("Salesforce/wikitext", "wikitext-2-raw-v1", "train", "test"),
}


@dataclass(frozen=True)
class WantedText:
    """What a spec reads of one text."""

    role: str
    source: str
    count: int | None
    encoding: str
    seed: int | None = None
    held_out: bool = False

    def windows(self, tokenizer: Any, window: int, progress: Progress = SILENT) -> np.ndarray:
        notes = Notes(self.source, Path(self.source).name)
        drawn = partial(token_windows, seed=self.seed, held_out=self.held_out, encoding=self.encoding, notes=notes)
        rows = drawn(self.source, tokenizer, window, self.count)
        for note in notes.sentences():
            progress.note(note)
        return rows


def calibration_text(spec: PruneSpec | ProbeSpec, name: str, samples: int | None = None) -> WantedText:
    """`samples` is a step's own number of windows."""
    role = "calibration text" if name == spec.calibration else f"calibration text {name}"
    role += f" ({samples})" if samples else ""
    seed = spec.seed if spec.calibration_order == "random" else None
    return WantedText(role, name, samples or spec.calibration_samples, spec.encoding, seed)


def counted_text(spec: PruneSpec | ProbeSpec, name: str) -> WantedText:
    """To choose a vocabulary by, in windows of one token."""
    return WantedText(f"vocabulary's text {name}", name, COUNTED_TOKENS, spec.encoding)


def study_text(spec: StudySpec) -> WantedText:
    """Enough for each seed to draw another proxy set."""
    held_out, calibration, proxy = spec.window_counts
    return WantedText("text", spec.data, held_out + calibration + POOL * proxy, spec.encoding, seed=0)


def perplexity_text(spec: PruneSpec | ProbeSpec) -> WantedText | None:
    if not isinstance(spec, PruneSpec) or not spec.perplexity:
        return None
    return WantedText("perplexity text", spec.perplexity, spec.perplexity_windows, spec.encoding, held_out=True)


def token_windows(
    source: str,
    tokenizer: Any,
    window: int,
    count: int | None,
    *,
    seed: int | None = None,
    held_out: bool = False,
    encoding: str = "utf-8",
    notes: Notes | None = None,
) -> np.ndarray:
    """At most `count` windows that do not overlap: drawn by `seed`, or the first ones without it."""
    path = BUILT_IN_TEXT if source == BUILT_IN else Path(source)
    is_file = path.is_absolute() or (path.exists() and source not in HUB_SETS)
    count = count or (None if is_file or source == "wikitext2" else STREAMED_WINDOWS)
    wanted = count and count * window * (1 if seed is None else POOL)
    if is_file:
        notes, encoding = notes or Notes(source, path.name), "utf-8" if source == BUILT_IN else encoding
        text = "\n\n".join(file_text(each, tokenizer, encoding, notes) for each in text_files(path, held_out, notes))
        tokens = _tokens(_text_pieces(text, seed), tokenizer, wanted)
    else:
        piece_chars = min(PIECE_CHARS, (count or PIECE_CHARS) * window * 4)
        tokens = _from_hub(
            source, held_out, lambda rows: _tokens(_pieces(rows, tokenizer, source, piece_chars), tokenizer, wanted)
        )
    if len(tokens) < window:
        raise InputError(
            f"{source} has {len(tokens)} tokens, less than a window of {window}. Give more text or a smaller --window."
        )
    windows = np.array(tokens[: len(tokens) // window * window]).reshape(-1, window)
    if seed is None:
        return windows[:count]
    return windows[np.sort(np.random.default_rng(seed).permutation(len(windows))[:count])]


def _tokens(pieces: Iterable[str], tokenizer: Any, wanted: int | None) -> list[int]:
    tokens: list[int] = []
    for piece in pieces:
        tokens += tokenizer(piece, add_special_tokens=False, verbose=False)["input_ids"]
        if wanted and len(tokens) >= wanted:
            break
    return tokens


def _text_pieces(text: str, seed: int | None) -> list[str]:
    pieces = [text[start : start + PIECE_CHARS] for start in range(0, len(text), PIECE_CHARS)]
    return pieces if seed is None else [pieces[index] for index in np.random.default_rng(seed).permutation(len(pieces))]


def _from_hub(source: str, held_out: bool, tokens_of: Callable[[Iterable[Json]], list[int]]) -> list[int]:
    """The rows that were read are kept, so that they serve any seed or tokenizer that needs no more of them."""
    name, config, calibration_split, test_split = HUB_SETS.get(source, (source, None, "train", "test"))
    usual = [test_split, "validation"] if held_out else [calibration_split]
    kept = Kept(name, ["text", config, usual])
    if rows := kept.read():
        with suppress(EOFError):
            return tokens_of(_replayed(rows))
    rows = []
    with reaching(name):
        tokens = tokens_of(_streamed(name, config, usual, rows))
    kept.write(rows)
    return tokens


def _streamed(name: str, config: str | None, usual: list[str], read: list[Json | None]) -> Iterator[Json]:
    """Each row is also added to `read`, and None at the end of the split."""
    import datasets

    splits = datasets.load_dataset(name, config, streaming=True)
    for row in splits[next(each for each in [*usual, *splits] if each in splits)]:
        read.append({key: each for key, each in row.items() if plain(key) in KEPT_KEYS})
        yield row
    read.append(None)


def _replayed(rows: list[Json | None]) -> Iterator[Json]:
    yield from (row for row in rows if row is not None)
    if rows[-1] is not None:
        raise EOFError


def _pieces(rows: Iterable[Json], tokenizer: Any, name: str, piece_chars: int) -> Iterator[str]:
    documents, size = [], 0
    for number, row in enumerate(rows, 1):
        documents.append(document(row, tokenizer, f"{name}, row {number}"))
        if (size := size + len(documents[-1])) >= piece_chars:
            yield "\n\n".join(documents)
            documents, size = [""], 0
    yield "\n\n".join(documents)
