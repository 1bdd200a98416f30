"""Find, by content, what a test shares with calibration or training data."""

import hashlib
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from prunelab.errors import InputError

T = TypeVar("T")
Phrase = tuple[str, ...]

# Thai, Lao, Burmese, Khmer, Japanese and Chinese are written without spaces, so each character counts as a word.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
WORD = re.compile(rf"[{UNSPACED}]|[^\W{UNSPACED}]+")
PHRASE_WORDS = 10  # Unrelated texts rarely share so many words in a row.
SHORTEST_PHRASE = 4  # Fewer words occur anywhere, so such a text must fill a line to count.
RUN_TOKENS = 24
SEEN_SHARE, SEEN_SHARE_WITH_REPEATS = 0.1, 0.9


def normalised(text: str) -> str:
    """Return the text without its differences in case, spacing and Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def distinct(items: Iterable[T], content: Callable[[T], Hashable]) -> list[T]:
    """Return the first item with each content, in the given order."""
    first: dict[Hashable, T] = {}
    for item in items:
        first.setdefault(content(item), item)
    return list(first.values())


def copies_notes(noun: str, repeats: int, trained_on: int = 0, left: int = 0) -> list[str]:
    """Return notes that count the copies that were left out, or refuse if nothing is `left` to test on."""
    if trained_on and not left:
        raise InputError(
            f"All {trained_on:,} test {noun} are copies of training {noun}, so none is left that the model has not "
            f"seen. Give a test split of other {noun}."
        )
    notes = []
    if repeats:
        notes.append(f"{repeats:,} of the {noun} repeat another one, and are left out.")
    if trained_on:
        notes.append(f"{trained_on:,} of the test {noun} are also training {noun}, and are left out of the test.")
    return notes


class HeldOutTexts:
    """The passages, questions or prompts of a test, indexed so that they can be found inside other text.

    A text is found by any run of ten words that is its own. Runs that several of the texts share, such as a
    standing instruction, identify none of them.
    """

    def __init__(self, texts: Iterable[str]) -> None:
        spellings: dict[Phrase, set[str]] = defaultdict(set)
        for text in texts:
            if words := _words(text):
                spellings[words].add(text)
        self._short = {words: written for words, written in spellings.items() if len(words) < SHORTEST_PHRASE}
        longer = [words for words in spellings if words not in self._short]
        phrases = {words: set(_ngrams(words, PHRASE_WORDS)) or {words} for words in longer}
        uses = Counter(phrase for runs in phrases.values() for phrase in runs)
        self._by_start: dict[Phrase, list[tuple[Phrase, set[str]]]] = {}
        for words, runs in phrases.items():
            for phrase in [run for run in runs if uses[run] == 1] or [words]:
                self._by_start.setdefault(phrase[:SHORTEST_PHRASE], []).append((phrase, spellings[words]))

    def found_in(self, text: str) -> set[str]:
        """Return the held-out texts that occur in `text`, whole or in part, spelt as they were given."""
        words = _words(text)
        occurring = set[str]()
        for index, start in enumerate(_ngrams(words, SHORTEST_PHRASE)):
            for phrase, spellings in self._by_start.get(start, ()):
                if words[index : index + len(phrase)] == phrase:
                    occurring |= spellings
        if self._short:
            occurring.update(*(self._short.get(_words(line), ()) for line in text.split("\n")))
        return occurring


def phrase_marks(text: str) -> set[str]:
    """Return hashes of the text's runs of four words, by which an export remembers its calibration text."""
    runs = set(map(" ".join, _ngrams(_words(text), SHORTEST_PHRASE)))
    return {hashlib.blake2s(run.encode(errors="replace"), digest_size=6).hexdigest() for run in runs}


def is_marked(text: str, marks: Container[str]) -> bool:
    """Return whether all of the text occurred in the text that `phrase_marks` gave these marks for."""
    needed = phrase_marks(text)
    return bool(needed) and all(mark in marks for mark in needed)


def _words(text: str) -> Phrase:
    return tuple(WORD.findall(normalised(text)))


def _ngrams(words: Phrase, length: int) -> Iterator[Phrase]:
    return zip(*(words[skip:] for skip in range(length)), strict=False)


def seen_windows(windows: np.ndarray, calibration: Sequence[np.ndarray]) -> np.ndarray:
    """Return a mask of the test windows whose tokens also occur in the calibration rows, at any offset.

    A tenth of a window is enough. Text that the test itself repeats, such as a system prompt, counts only when
    nearly the whole window was seen.
    """
    length = min(RUN_TOKENS, windows.shape[1])
    known = [_run_hashes(row, length) for row in calibration if len(row) >= length]
    if not known:
        return np.zeros(len(windows), bool)
    runs = np.stack([_run_hashes(row, length) for row in windows])
    is_known = np.isin(runs, np.concatenate(known))
    _, kinds, counts = np.unique(runs, return_inverse=True, return_counts=True)
    is_repeated = counts[kinds].reshape(runs.shape) > 1
    return ((is_known & ~is_repeated).mean(1) > SEEN_SHARE) | (is_known.mean(1) > SEEN_SHARE_WITH_REPEATS)


def _run_hashes(tokens: np.ndarray, length: int) -> np.ndarray:
    """Return a hash of every run of `length` tokens."""
    weights = np.random.default_rng(0).integers(1 << 63, size=length, dtype=np.uint64)
    return sliding_window_view(tokens.astype(np.uint64), length) @ weights
