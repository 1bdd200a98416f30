"""From a probe's cells to its result, and to the rows of items.jsonl."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from prunelab.data.questions.prompts import Prompt
from prunelab.evaluate.prompt_sets import PromptSet
from prunelab.jobs.probe.cells import Probe
from prunelab.labels import UNKNOWN_LANGUAGE
from prunelab.probe.suites.questions import ItemSet, item_row
from prunelab.report.jobs.items import write_items
from prunelab.results.base import Result
from prunelab.results.probe import (
    DivergedModel,
    ItemRow,
    OriginalAnswersCell,
    ProbedModel,
    ProbeResult,
    ProbeSubject,
    PromptRow,
    PrunedAnswersCell,
    PruningSettings,
    ReplyRecord,
)
from prunelab.tasks.language import LanguageTask
from prunelab.verdicts import chat, divergence
from prunelab.verdicts.gate import gate
from prunelab.verdicts.illusion import classify, diagnose

MAX_CUT = 0.2  # A note says so if a larger share of the original's reasoning runs out of tokens.
MEANINGS = {
    "choice": "choice among options",
    "ranks": "the ranks of answers",
    "beams": "beam search",
    "samples": "sampling",
    "kl": "KL divergence",
    "same_top": "same top token",
}


def summarise(probe: Probe, cells: Sequence[Result]) -> ProbeResult:
    """Write the rows of items.jsonl, and return the result."""
    probe.context.progress.stage("Summarising the answers")
    originals = [cell for cell in cells if isinstance(cell, OriginalAnswersCell)]
    pruned = [cell for cell in cells if isinstance(cell, PrunedAnswersCell)]
    parts: list[tuple[ProbedModel | DivergedModel, Sequence[ItemRow | PromptRow]]] = [
        _on_questions(items, before, after, probe.spec.demotion_rank)
        for items, before in zip(probe.sets, originals, strict=True)
        for after in pruned
    ]
    start = 0
    for prompts in (replies.prompts for replies in probe.replies):  # A cell lists one suite's replies after another's.
        parts += [_on_prompts(prompts, after, start) for after in pruned]
        start += len(prompts.prompts)
    write_items(probe.context.run, [row for _, rows in parts for row in rows])
    results = [result for result, _ in parts]
    notes = [note for cell in pruned for note in cell.notes]
    for cell in pruned:
        missing = [MEANINGS[name] for result in results if result.label == cell.label for name in result.not_measured]
        if names := ", ".join(dict.fromkeys(missing)):
            notes.append(f"{cell.label} cannot give these, so they are left empty: {names}.")
    for result in results:
        if (
            isinstance(result, ProbedModel)
            and (result.suite == "reasoning" or result.thinking)
            and result.dense.cut > MAX_CUT
        ):
            cut = f"{result.dense.cut:.0%} of the original's outputs were cut at {result.token_budget} tokens"
            probe.context.progress.note(f"{result.data_name}: {cut}. A larger --max-new-tokens may raise its score.")
    original = probe.reference.model
    parameters = original.parameters if isinstance(original, LanguageTask) else None
    return ProbeResult(results=results, gate=gate(results, probe.spec), parameters=parameters, notes=notes)


def _subject(cell: PrunedAnswersCell, language: str, suite: str) -> ProbeSubject:
    return ProbeSubject(language=language, label=cell.label, method=cell.method, sparsity=cell.sparsity, suite=suite)


def _on_questions(
    items: ItemSet, before: OriginalAnswersCell, after: PrunedAnswersCell, demotion_rank: int
) -> tuple[ProbedModel, list[ItemRow]]:
    subject = _subject(after, items.language, items.suite)
    originals, others = before.detail[items.name], after.detail[items.name]
    if originals[0].choice is None:  # The reference's server scores no options, so there is nothing to compare with.
        others = [record.model_copy(update=dict.fromkeys(("choice", "blind", "gold"))) for record in others]
    triples = zip(items.items, originals, others, strict=True)
    rows = [item_row(subject, item, a, b, *classify(a, b, demotion_rank)) for item, a, b in triples]
    pruning = after.model_dump(include=set(PruningSettings.model_fields))
    clusters = [row.cluster for row in rows]
    thinking = chat.thinking_figures([row.dense.open for row in rows], [row.pruned.open for row in rows], clusters)
    return ProbedModel(**dict(diagnose(rows)), **dict(items.facts), **pruning, thinking=thinking), rows


def _on_prompts(prompts: PromptSet, after: PrunedAnswersCell, start: int) -> tuple[DivergedModel, list[PromptRow]]:
    subject = _subject(after, UNKNOWN_LANGUAGE, prompts.suite)
    records = after.per_example[start : start + len(prompts.prompts)]
    rows = [_prompt_row(subject, prompt, record) for prompt, record in zip(prompts.prompts, records, strict=True)]
    figures = divergence.divergence_of(rows)
    calls = chat.tool_call_figures(rows) if prompts.suite == "tools" else None
    by_source = {name: [row for row in rows if row.source == name] for name in sorted({row.source for row in rows})}
    right = {name: share for name, own in by_source.items() if (share := chat.right_answers(own))}
    result = DivergedModel(
        **dict(subject),
        **after.model_dump(include=set(PruningSettings.model_fields)),
        items=len(rows),
        left_out=prompts.left_out,
        token_budget=prompts.budget,
        divergence=figures,
        by_source=divergence.by_source(rows, figures),
        not_measured=[name for name in ("kl", "same_top") if getattr(figures, name) is None],
        verdict=chat.tool_call_verdict(calls) if calls else divergence.verdict(figures),
        right=chat.right_answers(rows),
        right_by_source=right or None,
        tool_calls=calls,
        thinking=chat.thinking_figures(
            [row.dense for row in rows], [row.pruned for row in rows], [row.id for row in rows]
        ),
    )
    return result, rows


def _prompt_row(subject: ProbeSubject, prompt: Prompt, record: ReplyRecord) -> PromptRow:
    known: dict[str, Any] = {
        "answers": list(prompt.answers) or None,
        "tools": [tool["function"]["name"] for tool in prompt.tools] or None,
    }
    return PromptRow(**dict(subject), **dict(record), **asdict(prompt) | known)
