"""All that a probe's --data holds: questions with answers, and prompts without."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from prunelab.data.notes import Notes
from prunelab.data.questions.prompts import Prompt, holds_prompts, read_prompts
from prunelab.data.questions.reading import Question, QuestionSet, free_id, question_sets, read_questions, with_layout
from prunelab.data.questions.sources import NotCachedError, ReadSettings, parts_of, source_names
from prunelab.specs.jobs import ProbeSpec


@dataclass(frozen=True)
class ProbeData:
    questions: list[QuestionSet]  # one for each language and suite
    prompts: list[Prompt]
    notes: list[str]  # on all that was set aside, left unused or guessed
    not_cached: list[str]  # the sources that are missing from all this, since nothing was to be downloaded


@dataclass(frozen=True)
class SourceData:
    """What one --data entry holds, before its ids are made unique."""

    questions: list[Question]
    prompts: list[Prompt]
    notes: list[str]


def load_probe_data(spec: ProbeSpec) -> ProbeData:
    return load_sources(spec.data, settings_of(spec))


def settings_of(spec: ProbeSpec) -> ReadSettings:
    return ReadSettings(spec.language, spec.encoding, spec.columns, spec.answer_key, spec.suite)


def load_sources(sources: Sequence[str], settings: ReadSettings = ReadSettings()) -> ProbeData:  # noqa: B008 (frozen)
    read, not_cached = [], []
    for source, name in zip(sources, source_names(sources), strict=True):
        try:
            read.append(read_source(source, name, settings))
        except NotCachedError:
            not_cached.append(name)
    return replace(merge_sources(read), not_cached=not_cached)


def read_source(source: str, name: str, settings: ReadSettings) -> SourceData:
    notes, questions, prompts = Notes(source, name), [], []
    for part, layout in map(with_layout, parts_of(source, settings, notes)):
        if holds_prompts(part, layout, settings.suite):
            prompts += read_prompts(part, layout, settings.suite, notes)
        else:
            questions += read_questions(part, layout, settings, notes)
    return SourceData(questions, prompts, notes.sentences())


def merge_sources(sources: Sequence[SourceData]) -> ProbeData:
    prompts: dict[str, Prompt] = {}
    for prompt in (prompt for source in sources for prompt in source.prompts):
        name = free_id(prompt.id, prompts, len(prompts) + 1)
        prompts[name] = replace(prompt, id=name)
    questions = question_sets(question for source in sources for question in source.questions)
    return ProbeData(questions, list(prompts.values()), [note for source in sources for note in source.notes], [])
