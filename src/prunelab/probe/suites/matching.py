"""Whether an output says an answer, in any script."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

import regex

# Scripts that put no spaces between words, or (Hangul) none before particles: each letter with its marks is a unit.
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}\p{Hangul}"
UNIT = regex.compile(
    rf"(?V1)[[{UNSPACED}]&&\p{{L}}]\p{{M}}*"
    rf"|(?:[[\p{{L}}\p{{N}}]--[[{UNSPACED}]&&\p{{L}}]]\p{{M}}*|(?<=\d)[.,](?=\d))+"
    r"|[\p{Sm}\p{So}]"
)
ARTICLES = ("a", "an", "the")
Units = tuple[str, ...]


@lru_cache(maxsize=1 << 14)
def units(text: str, language: str = "en") -> Units:
    """The words of a text with case, width, punctuation and digit script folded. Combining marks stay."""
    folded = regex.sub(r"\p{Cf}", "", unicodedata.normalize("NFKC", text)).casefold()
    folded = folded.replace("i\u0307", "i").replace("ı", "i")  # Turkish İ and ı, whichever rule lowered them
    folded = regex.sub(r"\p{Nd}", lambda digit: str(unicodedata.decimal(digit[0], digit[0])), folded)
    folded = regex.sub(r"(?<=\d),(?=\d{3}\b)", "", folded)
    found = UNIT.findall(folded) or folded.split()
    if language in ("en", "und") and any(word not in ARTICLES for word in found):
        # The A of "vitamin A" is no article.
        found = [word for place, word in enumerate(found, 1) if word not in ARTICLES or place == len(found)]
    return tuple(found)


def contains(text: str, answer: str, language: str = "en") -> bool:
    # Articles are kept in the text when the answer ends in one, or it could never be found.
    language = "" if units(answer, language)[-1:] in [(each,) for each in ARTICLES] else language
    whole, part = units(text, language), units(answer, language)
    return bool(part) and any(whole[start : start + len(part)] == part for start in range(len(whole) - len(part) + 1))


def says_any(text: str, answers: Sequence[str], language: str) -> bool:
    return any(contains(text, answer, language) for answer in answers)


def overlaps(first: str, second: str, language: str) -> bool:
    return contains(first, second, language) or contains(second, first, language)


def exact_match(text: str, answers: Sequence[str], language: str) -> bool:
    return any(units(text, language) == units(answer, language) for answer in answers)


def f1(text: str, answers: Sequence[str], language: str) -> float:
    said = Counter(units(text, language))
    golds = [Counter(units(answer, language)) for answer in answers]
    return max(2 * (said & gold).total() / max(1, said.total() + gold.total()) for gold in golds)
