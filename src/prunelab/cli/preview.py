"""What a probe's --dry-run shows of its data: the first items of each source, as they were read."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from prunelab.data.questions.probe import ProbeData, SourceData, merged, read_source, settings_of
from prunelab.data.questions.reading import Question
from prunelab.data.questions.sources import NotCachedError, source_names
from prunelab.files import Json
from prunelab.labels import UNKNOWN_LANGUAGE
from prunelab.probe.suites.items import items_of
from prunelab.report.text import printable
from prunelab.specs.jobs import ProbeSpec

SHOWN = 3  # items of a source
PASSAGE_CHARS = 160
TEXT_CHARS = 400
SHOWN_ANSWERS = 5


@dataclass
class Preview:
    counts: list[Json] = field(default_factory=list)  # for each source, suite and language
    items: list[Json] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def preview(spec: ProbeSpec) -> Preview:
    """Data that the run would refuse is refused here too. Nothing is downloaded."""
    shown, settings, sources = Preview(), replace(settings_of(spec), download=False), dict[str, SourceData]()
    for source, name in zip(spec.data, source_names(spec.data), strict=True):
        try:
            sources[name] = read_source(source, name, settings)
        except NotCachedError:
            shown.notes.append(f"{name}: not shown, since it is not cached and a dry run downloads nothing.")
    data = merged(list(sources.values()))
    shown.notes += data.notes
    for name in sources:
        _add_questions(shown, name, data, spec.seed)
        if prompts := [each for each in data.prompts if each.source == name]:
            facts = {"source": name, "suite": "prompts", "language": None}
            shown.counts.append(facts | {"count": len(prompts)})
            shown.items += [facts | {"id": each.id, "messages": list(each.messages)} for each in prompts[:SHOWN]]
    return shown


def _add_questions(shown: Preview, name: str, data: ProbeData, seed: int) -> None:
    for questions in data.questions:
        if not (own := [each for each in questions.questions if each.source == name]):
            continue
        facts = {"source": name, "suite": questions.suite, "language": questions.language}
        shown.counts.append(facts | {"count": len(own)})
        first = own[:SHOWN]
        offered = [item.options for item in items_of(first, questions, seed)]
        shown.items += [facts | _item(*each) for each in zip(first, offered, strict=True)]


def _item(question: Question, offered: tuple[str, ...]) -> Json:
    """A question's own options keep the file's order, so that they can be checked against it."""
    is_own = bool(set(question.options) - set(question.answers))
    own = [*([] if question.answers[0] in question.options else question.answers[:1]), *question.options]
    return {
        "id": question.id,
        "question": question.question,
        "answers": list(question.answers),
        "options": own if is_own else list(offered),
        "options_drawn": not is_own,
        "passage": _start(question.passage, PASSAGE_CHARS),
    }


def as_comments(shown: Preview) -> str:
    """So that the spec above them stays valid TOML."""
    return "\n".join("# " + printable(line).replace("\n", " ") if line else "#" for line in _lines(shown))


def _lines(shown: Preview) -> Iterator[str]:
    for group in shown.counts:
        count, language = group["count"], group["language"]
        noun = ("prompt" if group["suite"] == "prompts" else "question") + "s" * (count != 1)
        said = "not stated" if language == UNKNOWN_LANGUAGE else language
        yield ""
        yield f"{group['source']}: {count:,} {noun}, suite {group['suite']}" + (f", language {said}" if said else "")
        for item in shown.items:
            if all(item[key] == group[key] for key in ("source", "suite", "language")):
                yield f"  id {_start(item['id'], PASSAGE_CHARS)}"
                yield from (f"    {label + ':':<11}{text}" for label, text in _fields(item))
    if shown.notes:
        yield ""
    yield from (f"Note: {note}" for note in shown.notes)


def _fields(item: Json) -> Iterator[tuple[str, str]]:
    if "messages" in item:
        yield from ((each["role"], _quoted(each["content"])) for each in item["messages"])
        return
    if item["passage"]:
        yield "passage", _quoted(item["passage"])
    yield "question", _quoted(item["question"])
    more = len(item["answers"]) - SHOWN_ANSWERS
    yield "gold", ", ".join(map(_quoted, item["answers"][:SHOWN_ANSWERS])) + (f" and {more} more" if more > 0 else "")
    if item["options"]:
        yield (
            "options",
            ", ".join(map(_quoted, item["options"])) + " (the wrong ones are drawn)" * item["options_drawn"],
        )


def _start(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[:limit] + "…"


def _quoted(text: str) -> str:
    return json.dumps(_start(text, TEXT_CHARS), ensure_ascii=False)
