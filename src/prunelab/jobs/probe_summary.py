"""From a probe's finished cells to its rows in items.jsonl and its result."""

from collections.abc import Sequence
from dataclasses import asdict

from prunelab.jobs.probe_cells import Probe
from prunelab.labels import UNKNOWN_LANGUAGE
from prunelab.probe.suites.prompt_sets import PromptSet
from prunelab.probe.suites.sets import ItemSet, item_row
from prunelab.report.jobs.items import write_items
from prunelab.results.probe import (
    DenseAnswersCell,
    DivergedModel,
    ItemRow,
    ProbedModel,
    ProbeResult,
    PromptRow,
    PrunedAnswersCell,
    PruningSettings,
    Subject,
)
from prunelab.verdicts import divergence
from prunelab.verdicts.gate import gate
from prunelab.verdicts.illusion import classify, diagnose

MOST_CUT = 0.2
MEANINGS = {
    "choice": "choice among options",
    "ranks": "the ranks of answers",
    "beams": "beam search",
    "samples": "sampling",
    "kl": "KL divergence",
    "same_top": "same top token",
}


def summary(probe: Probe, dense: Sequence[DenseAnswersCell], pruned: Sequence[PrunedAnswersCell]) -> ProbeResult:
    parts: list[tuple[ProbedModel | DivergedModel, Sequence[ItemRow | PromptRow]]] = [
        _on_questions(items, before, after, probe.spec.demotion_rank)
        for items, before in zip(probe.sets, dense, strict=True)
        for after in pruned
    ]
    if probe.replies:
        parts += [_on_prompts(probe.replies.prompts, after) for after in pruned]
    write_items(probe.context.run, [row for _, rows in parts for row in rows])
    results, notes = [result for result, _ in parts], [note for each in pruned for note in each.notes]
    for label in (each.label for each in pruned):
        if names := dict.fromkeys(name for each in results if each.label == label for name in each.not_measured):
            notes.append(f"{label} cannot give these, so they are left empty: {', '.join(MEANINGS[n] for n in names)}.")
    for each in results:
        if isinstance(each, ProbedModel) and each.suite == "reasoning" and each.dense.cut > MOST_CUT:
            cut = f"{each.dense.cut:.0%} of the dense model's outputs were cut at {each.token_budget} tokens"
            probe.context.progress.note(f"{each.data_name}: {cut}. A larger --max-new-tokens may raise its score.")
    return ProbeResult(results=results, gate=gate(results, probe.spec), parameters=probe.dense.parameters, notes=notes)


def _subject(cell: PrunedAnswersCell, language: str, suite: str) -> Subject:
    return Subject(language=language, label=cell.label, method=cell.method, sparsity=cell.sparsity, suite=suite)


def _on_questions(
    items: ItemSet, before: DenseAnswersCell, after: PrunedAnswersCell, demotion_rank: int
) -> tuple[ProbedModel, list[ItemRow]]:
    subject = _subject(after, items.language, items.suite)
    triples = zip(items.items, before.detail[items.name], after.detail[items.name], strict=True)
    rows = [item_row(subject, item, a, b, *classify(a, b, demotion_rank)) for item, a, b in triples]
    pruning = after.model_dump(include=set(PruningSettings.model_fields))
    return ProbedModel(**dict(diagnose(rows)), **dict(items.facts), **pruning), rows


def _on_prompts(prompts: PromptSet, after: PrunedAnswersCell) -> tuple[DivergedModel, list[PromptRow]]:
    subject = _subject(after, UNKNOWN_LANGUAGE, "prompts")
    rows = [
        PromptRow(**dict(subject), **dict(record), **asdict(prompt))
        for prompt, record in zip(prompts.prompts, after.per_example, strict=True)
    ]
    figures = divergence.divergence_of(rows)
    result = DivergedModel(
        **dict(subject),
        **after.model_dump(include=set(PruningSettings.model_fields)),
        items=len(rows),
        left_out=prompts.left_out,
        token_budget=prompts.budget,
        divergence=figures,
        by_source=divergence.by_source(rows, figures),
        not_measured=[name for name in ("kl", "same_top") if getattr(figures, name) is None],
        verdict=divergence.verdict(figures),
    )
    return result, rows
