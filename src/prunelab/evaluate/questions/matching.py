"""Match an output with an answer, in any script and with numbers as words: containment, exact match and F1."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import regex

from prunelab.labels import UNKNOWN_LANGUAGE

# These count from zero. A dash stands for a word that is also an article or another common word, such as Spanish "una".
COUNTING = {
    "en": "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen",
    "de": "null eins zwei drei vier fünf sechs sieben acht neun zehn elf zwölf",
    "es": "cero uno dos tres cuatro cinco seis siete ocho nueve diez once doce",
    "fr": "zéro - deux trois quatre cinq six sept huit neuf dix onze douze",
    "it": "zero - due tre quattro cinque sei sette otto nove dieci undici dodici",
    "ru": "ноль один два три четыре пять шесть семь восемь девять десять одиннадцать двенадцать",
    "sw": "sifuri moja mbili tatu nne tano sita saba nane tisa kumi",
}
TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
ORDINALS = (
    "first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth thirteenth fourteenth "
    "fifteenth sixteenth seventeenth eighteenth nineteenth twentieth"
)
VALUES = {
    language: {word: value for value, word in enumerate(words.split()) if word != "-"}
    for language, words in COUNTING.items()
}
VALUES["en"] |= {word: 10 * value for value, word in enumerate(TENS.split(), 2)}
ORDINAL_VALUES = {word: value for value, word in enumerate(ORDINALS.split(), 1)}
# These scripts put no spaces between words, or (Hangul) before particles, so each letter with its marks is a unit.
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}\p{Hangul}"
UNIT = regex.compile(
    rf"(?V1)[[{UNSPACED}]&&\p{{L}}]\p{{M}}*"
    rf"|⁻?(?:[[\p{{L}}\p{{N}}]--[[{UNSPACED}]&&\p{{L}}]]\p{{M}}*|(?<=\d)[.,:⁄](?=\d))+"
    r"|[\p{Sm}\p{So}]"
)
# A dash is a minus only where nothing stands before it that it could join: not in 1990-1995, 5% -10% or COVID-19.
MINUS = regex.compile(
    r"(?<=^|[\s(\[{=<>≈~:;,/*\"'“‘«„$€£¥]|[\p{Han}\p{Hiragana}])(?<![\d%°]\s+|\d\p{Han}{1,2}\s*)[-‐−–]\p{Sc}?(?=\.?\d)"
)
# A fraction has two numbers only, and no year first, so that a date or a season still gives its year.
FRACTION = regex.compile(r"(?<![\d/])(?!(?:1\d|20)\d\d/)(\d+) ?/ ?(?!(?:19|20)(?!00)\d\d\b)(\d+)(?![\d/])")
ARTICLES = ("a", "an", "the")
Units = tuple[str, ...]


def _english_pattern() -> str:
    """Match an ordinal or a number below a million. Larger scales stay words, as they do in `1.5 million`."""
    small = COUNTING["en"].split()
    tens = TENS.replace(" ", "|")
    ordinals = ORDINALS.split()
    below_100 = rf"(?:(?:{tens})(?:[ -](?:{'|'.join(small[1:10])})\b)?|{'|'.join(small)})\b"
    below_1000 = rf"(?:(?:a|{below_100})[ -]hundred\b(?:(?: and)?[ -]{below_100})?|{below_100})"
    thousands = rf"(?:a|{below_1000})[ -]thousand\b(?:(?: and)? {below_1000})?"
    ordinal = rf"(?:{tens})-(?:{'|'.join(ordinals[:9])})|{'|'.join(ordinals)}"
    return f"{ordinal}|{thousands}|{below_1000}"


PATTERNS = {
    language: regex.compile(rf"(?i)\b(?:{_english_pattern() if language == 'en' else '|'.join(values)})\b")
    for language, values in VALUES.items()
}


def _known_as(language: str) -> str:
    return "en" if language == UNKNOWN_LANGUAGE else language


def find_number_words(text: str, language: str) -> list[regex.Match[str]]:
    pattern = PATTERNS.get(_known_as(language))
    return list(pattern.finditer(text)) if pattern else []


def counting_words(language: str) -> list[str]:
    """Return the words for two to twelve, or as many of them as are known."""
    return COUNTING[_known_as(language)].split()[2:13]


def in_digits(text: str, language: str) -> str:
    """Return the text with its number words as digits: `twenty-one` as `21`, and `third` as `3rd`."""
    language = _known_as(language)
    if language not in PATTERNS:
        return text
    # The spaces keep "one,two" from becoming one number.
    return PATTERNS[language].sub(lambda match: f" {_digits(match[0], language)} ", text)


def _digits(phrase: str, language: str) -> str:
    # Matching ignores case by Unicode's rules, under which a Turkish İ or ı is an i.
    words = regex.split("[ -]", regex.sub("[İı]", "i", phrase).casefold())
    total = 0
    for word in words:
        if word == "hundred":
            total += 99 * (total % 1000)
        elif word == "thousand":
            total *= 1000
        elif word != "and":
            total += (VALUES[language] | ORDINAL_VALUES | {"a": 1})[word]
    return ordinal(total) if words[-1] in ORDINAL_VALUES else str(total)


def ordinal(number: int) -> str:
    """Return an English ordinal in digits, such as `22nd`."""
    endings = {} if 11 <= number % 100 <= 13 else {1: "st", 2: "nd", 3: "rd"}
    return f"{number}{endings.get(number % 10, 'th')}"


@lru_cache(maxsize=1 << 14)
def units(text: str, language: str = "en", *, keep_articles: bool = False) -> Units:
    """Return a text's words with case, width, punctuation, digit script and number words folded. Accents stay."""
    folded = regex.sub(r"\p{Cf}", "", unicodedata.normalize("NFKC", text)).casefold()
    folded = folded.replace("i\u0307", "i").replace("ı", "i")  # These are Turkish İ and ı, whichever rule lowered them.
    folded = regex.sub(r"\p{Nd}", lambda digit: str(unicodedata.decimal(digit[0], digit[0])), folded)
    folded = regex.sub(r"(?<=\d),(?=\d{3}\b)", "", folded)
    words = UNIT.findall(in_digits(_with_whole_numbers(folded), language)) or folded.split()
    if not keep_articles and language in ("en", UNKNOWN_LANGUAGE) and any(word not in ARTICLES for word in words):
        words = [word for index, word in enumerate(words) if _stays(word, index, words)]
    return tuple(words)


def _with_whole_numbers(text: str) -> str:
    """Rewrite signs and fraction bars as ⁻ and ⁄, which `UNIT` keeps inside a number."""
    text = regex.sub(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", text).replace("⁄", "/")
    text = FRACTION.sub(r"\1⁄\2", MINUS.sub("⁻", text))
    return regex.sub(r"(?<=^|[\s(⁻$])\.(?=\d)", "0.", text)


def contains(text: str, answer: str, language: str = "en") -> bool:
    return bool(_matches(text, answer, language))


def gold_and_distractor(
    text: str, answers: Sequence[str], distractors: Sequence[str], language: str
) -> tuple[bool, bool]:
    """Return whether a text holds a gold answer, and whether a distractor. "I and II" does not also hold "I"."""
    golds = [match for answer in answers for match in _matches(text, answer, language)]
    wrongs = [match for distractor in distractors for match in _matches(text, distractor, language)]

    def stands(matches: list[Occurrence], others: list[Occurrence]) -> bool:
        return any(not any(other.covers(match) for other in others) for match in matches)

    return stands(golds, wrongs), stands(wrongs, golds)


@dataclass(frozen=True)
class Occurrence:
    start: int
    end: int
    verbatim: int  # The option's length, or 0 unless the text has it letter for letter. It tells `Aa` from `AA`.

    def covers(self, other: "Occurrence") -> bool:
        if (self.start, self.end) == (other.start, other.end):
            return self.verbatim > other.verbatim
        return self.start <= other.start and other.end <= self.end


def _matches(text: str, answer: str, language: str) -> list[Occurrence]:
    """Find an answer in a text. Positions count the articles too, so that those of all options can be compared."""
    # Articles are kept in the text when the answer ends in one, or it could never be found.
    ends_in_article = units(answer, language)[-1:] in [(article,) for article in ARTICLES]
    whole, part = (units(side, language, keep_articles=ends_in_article) for side in (text, answer))
    starts = [start for start in range(len(whole) - len(part) + 1) if part and whole[start : start + len(part)] == part]
    if not starts:
        return []
    all_units = units(text, language, keep_articles=True)
    positions = [
        index for index, unit in enumerate(all_units) if len(whole) == len(all_units) or _stays(unit, index, all_units)
    ]
    verbatim = len(answer) if answer in text else 0
    return [Occurrence(positions[start], positions[start + len(part) - 1], verbatim) for start in starts]


def _stays(unit: str, index: int, all_units: Sequence[str]) -> bool:
    # The A of "vitamin A" is no article.
    return unit not in ARTICLES or index == len(all_units) - 1


def overlaps(first: str, second: str, language: str) -> bool:
    return contains(first, second, language) or contains(second, first, language)


def exact_match(text: str, answers: Sequence[str], language: str) -> bool:
    return any(units(text, language) == units(answer, language) for answer in answers)


def f1(text: str, answers: Sequence[str], language: str) -> float:
    output = Counter(units(text, language))
    golds = [Counter(units(answer, language)) for answer in answers]
    return max(2 * (output & gold).total() / max(1, output.total() + gold.total()) for gold in golds)
