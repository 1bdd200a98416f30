"""Load all that a probe's --data holds: questions with answers, and prompts without."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from prunelab.data.hub import NotCachedError
from prunelab.data.notes import Notes
from prunelab.data.questions.general import general_prompts
from prunelab.data.questions.prompts import Prompt, holds_prompts, read_prompts
from prunelab.data.questions.reading import QuestionSet, free_id, question_sets, read_questions, with_layout
from prunelab.data.questions.sources import ReadSettings, parts_of, source_names
from prunelab.specs.choices import GENERAL_PROMPTS
from prunelab.specs.jobs import ProbeSpec


@dataclass(frozen=True)
class ProbeData:
    questions: list[QuestionSet]  # one for each language and suite
    prompts: list[Prompt]
    notes: list[str]  # on all that was set aside, left unused or guessed
    not_cached: list[str]  # the sources that are missing from all this, since nothing was to be downloaded
    tool_prompts: list[Prompt] = field(default_factory=list)  # These offer tools, and `prompts` do not.


def load_probe_data(spec: ProbeSpec) -> ProbeData:
    return load_sources(spec.data, settings_of(spec))


def settings_of(spec: ProbeSpec) -> ReadSettings:
    return ReadSettings(spec.language, spec.encoding, spec.columns, spec.answer_key, spec.suite)


def load_sources(sources: Sequence[str], settings: ReadSettings = ReadSettings()) -> ProbeData:  # noqa: B008 (frozen)
    """Read the --data entries, and make the ids of their questions and prompts unique."""
    questions, sentences, not_cached = [], [], []
    prompts: list[Prompt] = []
    for source, name in zip(sources, source_names(sources), strict=True) if settings.suite != "context" else ():
        if source == GENERAL_PROMPTS:
            prompts += general_prompts()
            continue
        notes = Notes(source, name)
        try:
            parts = parts_of(source, settings, notes)
        except NotCachedError:
            not_cached.append(name)
            continue
        for part, layout in map(with_layout, parts):
            if holds_prompts(part, layout, settings.suite):
                prompts += read_prompts(part, layout, settings.suite, notes)
            else:
                questions += read_questions(part, layout, settings, notes)
        sentences += notes.sentences()
    plain = _with_unique_ids(prompt for prompt in prompts if not prompt.tools and settings.suite != "tools")
    with_tools = _with_unique_ids(prompt for prompt in prompts if prompt.tools and settings.suite != "prompts")
    return ProbeData(question_sets(questions), plain, sentences, not_cached, with_tools)


def _with_unique_ids(prompts: Iterable[Prompt]) -> list[Prompt]:
    by_id: dict[str, Prompt] = {}
    for prompt in prompts:
        unique = free_id(prompt.id, by_id)
        by_id[unique] = replace(prompt, id=unique)
    return list(by_id.values())
