"""Numbers that are written as words, so that `three` and `3` are the same answer."""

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


def _english_pattern() -> str:
    """Match an ordinal or a number below a million. Larger scales stay words, as they do in `1.5 million`."""
    small, tens, ordinals = COUNTING["en"].split(), TENS.replace(" ", "|"), ORDINALS.split()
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
    return PATTERNS[language].sub(lambda found: f" {_digits(found[0], language)} ", text)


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
