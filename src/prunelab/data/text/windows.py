"""Cut calibration and perplexity text into windows of tokens."""

import re
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from prunelab.data.hub import streamed_rows
from prunelab.data.notes import Notes
from prunelab.data.overlap import HeldOutTexts
from prunelab.data.tables.reader import refuse_bare_encoding
from prunelab.data.tables.records import Record
from prunelab.data.text.documents import ALSO_TESTED, USED_KEYS, document, file_text, text_files
from prunelab.errors import FETCH_FIRST, InputError, NotFetchedError
from prunelab.files import Json, read_json
from prunelab.progress import SILENT, Progress
from prunelab.specs.choices import BROAD_TEXT, BUILT_IN
from prunelab.specs.inputs import TaskInputs
from prunelab.specs.jobs import StudySpec

BUILT_IN_TEXT = Path(__file__).parents[1] / "builtin" / "calibration.txt"
PIECE_CHARS = 4_000_000  # This much is tokenised at a time, so WikiText-2's test split is one piece.
LINE = re.compile(r"[^\n]{1,2000}\S*\n?|\n")  # A long line is taken in parts, so that one match does not remove it all.
JUDGED_ROWS = 200  # A streamed set is refused if most of its first rows are broken.
POOL = 8  # Random windows are drawn from this many times as many.
COUNTED_TOKENS = 4_000_000
STREAMED_WINDOWS = 256  # Perplexity takes this many from an endless set, as the papers do from C4.
# (hub id, config, split for calibration, split for perplexity)
HUB_SETS = {
    "c4": ("allenai/c4", "en", "train", "validation"),
    "wikitext2": ("Salesforce/wikitext", "wikitext-2-raw-v1", "train", "test"),
}
# The parts of the broad text: the hub id, the config and the share of the windows.
BROAD_PARTS = (
    ("allenai/c4", "en", 6),
    ("codeparrot/codeparrot-clean-valid", None, 3),
    ("HuggingFaceTB/smol-smoltalk", None, 3),
    *(("allenai/c4", language, 1) for language in ("zh", "es", "ru", "ar")),
)


@dataclass(frozen=True)
class TextRequest:
    """A text that a run needs, and how many windows of it."""

    role: str
    source: str
    count: int | None
    encoding: str = "utf-8"
    seed: int | None = None
    held_out: bool = False
    config: str | None = None  # of a hub set

    def windows(
        self, tokenizer: Any, window: int, progress: Progress = SILENT, tested: HeldOutTexts | None = None
    ) -> np.ndarray:
        """Return at most `count` windows that do not overlap: drawn by `seed`, or the first ones without it.

        Records and lines that hold one of the `tested` texts are left out.
        """
        if self.source == BROAD_TEXT:
            return self._broad_windows(tokenizer, window, progress, tested)
        path = BUILT_IN_TEXT if self.source == BUILT_IN else Path(self.source)
        is_file = path.is_absolute() or (path.exists() and self.source not in HUB_SETS)
        count, notes = self.count, Notes(self.source)
        if not count:
            count = None if is_file or self.source == "wikitext2" else STREAMED_WINDOWS
        wanted = count and count * window * (1 if self.seed is None else POOL)
        if is_file:
            tokens = _tokens(self._file_pieces(path, tokenizer, notes, tested), tokenizer, wanted)
        else:
            name, config, train, test = HUB_SETS.get(self.source, (self.source, self.config, "train", "test"))
            splits = [test, "validation"] if self.held_out else [train]
            piece_chars = min(PIECE_CHARS, (count or PIECE_CHARS) * window * 4)
            with closing(streamed_rows(name, config, splits, USED_KEYS)) as rows:
                tokens = _tokens(_hub_pieces(rows, tokenizer, piece_chars, notes, tested), tokenizer, wanted)
        _refuse_if_short(len(tokens), window, notes)
        for note in notes.sentences():
            progress.note(note)
        windows = np.array(tokens[: len(tokens) // window * window]).reshape(-1, window)
        if self.seed is None:
            return windows[:count]
        return windows[np.sort(np.random.default_rng(self.seed).permutation(len(windows))[:count])]

    def _broad_windows(
        self, tokenizer: Any, window: int, progress: Progress, tested: HeldOutTexts | None
    ) -> np.ndarray:
        """Return windows of prose, code, chat and other languages, so mixed that any run of them has some of each."""
        if self.held_out:
            raise InputError(
                f"The text {BROAD_TEXT} is for calibration, and has no held-out part. Use c4 or wikitext2."
            )
        count = self.count or STREAMED_WINDOWS
        shares = np.array([share for *_, share in BROAD_PARTS])
        # Each part's windows are spread evenly over a line, and the first on that line are taken.
        places = (np.arange(count)[:, None] + 0.5) / shares
        order = places.argsort(axis=None, kind="stable")[:count]
        rows, turns = [], []
        for part, (name, config, _) in enumerate(BROAD_PARTS):
            if len(own := np.flatnonzero(order % len(shares) == part)):
                request = replace(self, source=name, config=config, count=len(own))
                try:
                    rows.append(request.windows(tokenizer, window, progress, tested))
                except NotFetchedError as error:
                    raise NotFetchedError(
                        f"The calibration text {BROAD_TEXT} comes from the hub, which did not give {name}. Give "
                        f"--calibration a text of your own. No internet here? {FETCH_FIRST}."
                    ) from error
                turns.append(own[: len(rows[-1])])
        return np.concatenate(rows)[np.concatenate(turns).argsort()]

    def _file_pieces(self, path: Path, tokenizer: Any, notes: Notes, tested: HeldOutTexts | None) -> Iterator[str]:
        """Yield the text of a file or folder in pieces, which the seed shuffles, without the tested lines."""
        encoding = "utf-8" if self.source == BUILT_IN else self.encoding
        files = text_files(path, self.held_out, notes)
        refuse_bare_encoding(files, encoding, path)
        text = "\n\n".join(file_text(file, tokenizer, encoding, notes, tested) for file in files)
        starts = list(range(0, len(text), PIECE_CHARS))
        if self.seed is not None:
            starts = np.random.default_rng(self.seed).permutation(starts).tolist()
        for start in starts:
            piece = text[start : start + PIECE_CHARS]
            lines = LINE.findall(piece) if tested else []
            if overlapping := {line for line in lines if tested and tested.found_in(line)}:
                notes.add(f"{sum(line in overlapping for line in lines):,} lines are {ALSO_TESTED}")
                piece = "".join(line for line in lines if line not in overlapping)
            yield piece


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


def _refuse_if_short(tokens: int, window: int, notes: Notes) -> None:
    if tokens < window and any(ALSO_TESTED in note for note in notes.sentences()):
        raise InputError(
            f"Without the text that the model is tested on, {notes.source} has {tokens} tokens left to calibrate on, "
            f"less than a window of {window}. Give --calibration another text, or test on fewer examples."
        )
    if tokens < window:
        raise InputError(
            f"{notes.source} has {tokens} tokens, less than a window of {window}. Give more text or a smaller --window."
        )


def _tokens(pieces: Iterable[str], tokenizer: Any, wanted: int | None) -> list[int]:
    tokens: list[int] = []
    for piece in pieces:
        tokens += tokenizer(piece, add_special_tokens=False, verbose=False)["input_ids"]
        if wanted and len(tokens) >= wanted:
            break
    return tokens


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
