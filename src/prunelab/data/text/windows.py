"""Calibration and perplexity text, cut into windows of tokens."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from prunelab.data.folders import refuse_bare_encoding
from prunelab.data.hub import Kept, load_splits, preferred_split, reaching
from prunelab.data.notes import Notes
from prunelab.data.overlap import HeldOutTexts
from prunelab.data.tables.records import Record, ending_of, plain
from prunelab.data.text.documents import ALSO_TESTED, KEPT_KEYS, document, file_text, text_files
from prunelab.errors import InputError
from prunelab.files import Json, read_json
from prunelab.progress import SILENT, Progress
from prunelab.specs.choices import BUILT_IN
from prunelab.specs.inputs import TaskInputs
from prunelab.specs.jobs import StudySpec

BUILT_IN_TEXT = Path(__file__).parents[1] / "builtin" / "calibration.txt"
PIECE_CHARS = 4_000_000  # tokenised at a time; WikiText-2's test split is one piece
LINE = re.compile(r"[^\n]{1,2000}\S*\n?|\n")  # A long line is taken in parts, so that one match does not remove it all.
JUDGED_ROWS = 200  # A streamed set is refused if most of its first rows are broken.
POOL = 8  # random windows are drawn from this many times as many
COUNTED_TOKENS = 4_000_000
STREAMED_WINDOWS = 256  # of an endless set, for perplexity, as the papers take of C4
# (hub id, config, split for calibration, split for perplexity)
HUB_SETS = {
    "c4": ("allenai/c4", "en", "train", "validation"),
    "wikitext2": ("Salesforce/wikitext", "wikitext-2-raw-v1", "train", "test"),
}


@dataclass(frozen=True)
class TextRequest:
    """A text that a run needs, and how many windows of it."""

    role: str
    source: str
    count: int | None
    encoding: str = "utf-8"
    seed: int | None = None
    held_out: bool = False

    def windows(
        self, tokenizer: Any, window: int, progress: Progress = SILENT, tested: HeldOutTexts | None = None
    ) -> np.ndarray:
        notes = Notes(self.source, Path(self.source).name)
        read = partial(token_windows, seed=self.seed, held_out=self.held_out, encoding=self.encoding, notes=notes)
        rows = read(self.source, tokenizer, window, self.count, tested=tested)
        for note in notes.sentences():
            progress.note(note)
        return rows


def calibration_text(inputs: TaskInputs, name: str, samples: int | None = None) -> TextRequest:
    """Ask for calibration windows of the text `name`. `samples` is a step's own number of them."""
    role = "calibration text" if name == inputs.calibration else f"calibration text {name}"
    if samples:
        role += f" ({samples})"
    seed = inputs.seed if inputs.calibration_order == "random" else None
    return TextRequest(role, name, samples or inputs.calibration_samples, inputs.encoding, seed)


def counted_text(inputs: TaskInputs, name: str) -> TextRequest:
    """Ask for the text whose token counts choose a vocabulary, in windows of one token."""
    return TextRequest(f"vocabulary's text {name}", name, COUNTED_TOKENS, inputs.encoding)


def study_text(spec: StudySpec) -> TextRequest:
    """Ask for enough windows that each seed draws another proxy set."""
    held_out, calibration, proxy = spec.window_counts
    return TextRequest("text", spec.data, held_out + calibration + POOL * proxy, spec.encoding, seed=0)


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
    tested: HeldOutTexts | None = None,
) -> np.ndarray:
    """Return at most `count` windows that do not overlap: drawn by `seed`, or the first ones without it.

    Records and lines that hold one of the `tested` texts are left out.
    """
    path = BUILT_IN_TEXT if source == BUILT_IN else Path(source)
    is_file = path.is_absolute() or (path.exists() and source not in HUB_SETS)
    if not count:
        count = None if is_file or source == "wikitext2" else STREAMED_WINDOWS
    wanted = count and count * window * (1 if seed is None else POOL)
    notes = notes or Notes(source, path.name)
    if is_file:
        encoding = "utf-8" if source == BUILT_IN else encoding
        files = text_files(path, held_out, notes)
        refuse_bare_encoding([file for file in files if ending_of(file) != ".parquet"], encoding, path)
        text = "\n\n".join(file_text(file, tokenizer, encoding, notes, tested) for file in files)
        pieces = [text[start : start + PIECE_CHARS] for start in range(0, len(text), PIECE_CHARS)]
        if seed is not None:
            pieces = [pieces[index] for index in np.random.default_rng(seed).permutation(len(pieces))]
        tokens = _tokens(_without_tested_lines(pieces, tested, notes), tokenizer, wanted)
    else:
        piece_chars = min(PIECE_CHARS, (count or PIECE_CHARS) * window * 4)

        def tokens_of(rows: Iterable[Json]) -> list[int]:
            inner = Notes(source, notes.name)  # Cached rows may run out, and are then read again from the hub.
            tokens = _tokens(_hub_pieces(rows, tokenizer, piece_chars, inner, tested), tokenizer, wanted)
            notes.include(inner)
            return tokens

        tokens = _from_hub(source, held_out, tokens_of)
    if len(tokens) < window and any(ALSO_TESTED in note for note in notes.sentences()):
        raise InputError(
            f"Without the text that the model is tested on, {source} has {len(tokens)} tokens left to calibrate on, "
            f"less than a window of {window}. Give --calibration another text, or test on fewer examples."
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


def _without_tested_lines(pieces: Iterable[str], tested: HeldOutTexts | None, notes: Notes) -> Iterator[str]:
    for piece in pieces:
        lines = LINE.findall(piece) if tested else []
        if overlapping := {line for line in lines if tested and tested.found_in(line)}:
            notes.add(f"{sum(line in overlapping for line in lines):,} lines are {ALSO_TESTED}")
            piece = "".join(line for line in lines if line not in overlapping)
        yield piece


def _from_hub(source: str, held_out: bool, tokens_of: Callable[[Iterable[Json]], list[int]]) -> list[int]:
    """Stream and tokenise a hub set. Its rows are cached, and serve any seed or tokenizer that needs no more."""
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
    """Yield the rows of a split. Add each to `read` too, and None at the end of the split."""
    splits = load_splits(name, config, streaming=True)
    for row in splits[preferred_split(splits, usual)]:
        read.append({key: value for key, value in row.items() if plain(key) in KEPT_KEYS})
        yield row
    read.append(None)


def _replayed(rows: list[Json | None]) -> Iterator[Json]:
    yield from (row for row in rows if row is not None)
    if rows[-1] is not None:
        raise EOFError


def _hub_pieces(
    rows: Iterable[Json], tokenizer: Any, piece_chars: int, notes: Notes, tested: HeldOutTexts | None
) -> Iterator[str]:
    documents, size, number = list[str](), 0, 0
    for number, row in enumerate(rows, 1):
        if (text := document(Record(f"row {number}", list(row.items())), tokenizer, notes, tested)) is not None:
            documents.append(text)
            size += len(text)
        if number == JUDGED_ROWS:
            notes.refuse_if_too_few(number - notes.unusable_rows)
        if size >= piece_chars:
            yield "\n\n".join(documents)
            documents, size = [""], 0
    notes.refuse_if_too_few(number - notes.unusable_rows)
    yield "\n\n".join(documents)


def general_texts() -> dict[str, list[str]]:
    """Return the passages of each kind of text: prose, code and other languages. Nothing is calibrated on them."""
    return read_json(BUILT_IN_TEXT.with_name("general.json"))
