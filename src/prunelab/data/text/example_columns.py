"""Which columns hold an example's text, its second text and its gold, from their names."""

from collections.abc import Mapping, Sequence

from prunelab.data.tables.fields import Tiers, ambiguous, chosen_roles, shown, usual_roles
from prunelab.data.tables.records import plain
from prunelab.data.tables.separated import IsHeader
from prunelab.errors import InputError
from prunelab.specs.tasks import Gold

ROLES = ("text", "second", "gold")
PAIRS = (
    *((stem + a, stem + b) for stem in ("sentence", "sent", "text", "question") for a, b in ("12", "ab")),
    ("premise", "hypothesis"),
    ("text", "textpair"),
    ("1string", "2string"),  # MRPC
    ("anchor", "positive"),
    *(("query", second) for second in ("passage", "document", "positive")),
    *(("question", second) for second in ("sentence", "passage", "context")),
)
TEXTS = ("text", "texts", "sentence", "sentences", "review", "reviewtext", "input", "inputtext", "article", "document")
OTHER_TEXTS = ("tweet", "comment", "commenttext", "content", "body", "message", "utterance", "dialogue", "passage")
ASKED = ("question", "query", "prompt")
SOURCES = ("source", "sourcetext", "src")  # beside a label, these rather say where a text is from
TARGETS = ("target", "targettext", "tgt", "output", "summary", "translation", "highlights")
TEXT_NAMES: dict[Gold, Tiers] = {
    "label": (TEXTS, OTHER_TEXTS + ASKED, SOURCES),
    "score": (TEXTS, OTHER_TEXTS + ASKED, SOURCES),
    "target": (TEXTS + SOURCES, OTHER_TEXTS + ASKED),
}
GOLD_NAMES: dict[Gold, Tiers] = {
    "label": (
        ("label", "labels", "gold", "goldlabel", "class", "sentiment", "category"),
        ("labeltext", "target", "intent", "topic", "emotion", "polarity", "isduplicate"),
        ("tags", "emotions", "categories", "topics", "quality"),  # the last is MRPC's
    ),
    "score": (
        ("score", "scores", "gold", "similarity", "similarityscore", "relatedness", "relatednessscore"),
        ("label", "labels", "rating", "relevance", "target"),
    ),
    "target": ((*TARGETS, "gold"), ("reference", "answer", "response", "completion", "abstract")),
}


def header_tests(gold: Gold, chosen: Mapping[str, str]) -> list[IsHeader]:
    """A header with two known names, which no title has; and one with any."""
    texts = {name for names in (*TEXT_NAMES[gold], *PAIRS) for name in names} | set(map(plain, chosen.values()))
    known = texts | {name for names in GOLD_NAMES[gold] for name in names}
    return [lambda row: len(known & set(map(plain, row))) > 1, lambda row: bool(texts & set(map(plain, row)))]


def roles_of(columns: Sequence[str], gold: Gold, chosen: Mapping[str, str], source: str) -> dict[str, str]:
    """The role of each column that has one. `chosen` is what --columns says."""
    roles = chosen_roles(columns, chosen, source)
    if not chosen.keys() & {"text", "second"}:
        roles |= _pair([each for each in columns if each not in roles], source)
    firsts = [[first for first, _ in PAIRS]] if "second" in chosen else []
    roles |= usual_roles(columns, roles, "text", [*TEXT_NAMES[gold], *firsts], source)
    if "text" not in roles.values():
        raise InputError(f"{source} has no text among its columns {shown(columns)}. Name it with --columns text=NAME.")
    return roles | usual_roles(columns, roles, "gold", GOLD_NAMES[gold], source)


def _pair(columns: Sequence[str], source: str) -> dict[str, str]:
    names = set(map(plain, columns))
    pairs = [pair for pair in PAIRS if set(pair) <= names]
    if not pairs:
        return {}
    possible = {name for pair in pairs for name in pair} | set(TEXTS) & names
    if len(possible) > 2:
        error = ambiguous(source, [each for each in columns if plain(each) in possible], "text")
        raise InputError(f"{error} For pairs, add second=NAME.")
    return {each: ROLES[pairs[0].index(plain(each))] for each in columns if plain(each) in possible}
