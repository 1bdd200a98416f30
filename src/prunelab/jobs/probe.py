"""`probe`: can the pruned model still say the answers, or only pick them?"""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

from prunelab.data.questions import Question, QuestionSet, load_questions
from prunelab.errors import InputError
from prunelab.files import Json, digest, read_json, staged, write_json
from prunelab.jobs.context import Cell, Context
from prunelab.jobs.language_bench import LanguageBench
from prunelab.models.devices import halving, release_memory
from prunelab.models.language import LanguageModel, place, position_limit
from prunelab.probe.asking import Asker, Settings
from prunelab.probe.branching import BranchingReader, reader_for
from prunelab.probe.items import Item, by_passage, make_items
from prunelab.probe.prompts import Prompter, stop_tokens
from prunelab.specs.catalogue import in_language
from prunelab.specs.jobs import ProbeSpec
from prunelab.verdicts.illusion import FORMATS, classify, diagnose, gate
from prunelab.weights.matrices import find_matrices

MAX_PROMPT_TOKENS = 16_384
BATCH_QUESTIONS = {"cpu": 48, "gpu": 128}
BATCH_TOKENS_A_QUESTION = 256  # long passages make smaller batches, so that the cache stays the same size
MEMORY_REMEDY = "Use --no-recovery, shorter passages or a smaller model."


@dataclass(frozen=True)
class Exam:
    """One language's items, shortest passage first."""

    language: str
    items: list[Item]
    lengths: list[int]  # of each prompt, in the dense model's tokens
    examples: list[Question | None]
    facts: Json
    pool: list[Question]

    @property
    def fingerprint(self) -> str:
        return digest([asdict(item) for item in self.items], repr(self.examples))


def run(context: Context, spec: ProbeSpec) -> Json:
    context.progress("Reading the questions")
    sets = load_questions(spec.data, language=spec.language, encoding=spec.encoding, columns=spec.columns)
    dense = LanguageBench(context, spec, spec.model)
    other = LanguageBench(context, spec, spec.pruned, "pruned model") if spec.pruned else None
    exams = [exam for each in sets if (exam := _exam(context, spec, each, [dense, other] if other else [dense]))]
    if not exams:
        raise InputError("No question is left to ask: " + " ".join(context.notes))
    context.pin("questions", ", ".join(spec.data), digest([exam.fingerprint for exam in exams]))
    wording = {exam.language: spec.prompts_for(exam.language).model_dump() for exam in exams}
    context.record(prompts=wording, thinking="off", chat_template=bool(dense.tokenizer.chat_template))
    dense.probed_passages = {item.question.cluster for exam in exams for item in exam.items}
    probe = Probe(context, spec, exams)
    if other:
        rivals = [probe.other_cell(other)]
    else:
        dense.announce_coverage()
        rivals = [probe.pruned_cell(dense, method, sparsity) for method, sparsity in spec.sweep]
    results = context.complete([probe.dense_cell(dense, exam) for exam in exams] + rivals)
    context.progress("Weighing the answers")
    return _summarise(context, spec, exams, results[: len(exams)], results[len(exams) :])


def _exam(context: Context, spec: ProbeSpec, questions: QuestionSet, benches: Sequence[LanguageBench]) -> Exam | None:
    language, seen = (
        questions.language,
        {each for bench in benches for each in bench.record.get("calibration_passages", [])},
    )
    if overlap := sum(question.cluster in seen for question in questions.questions):
        context.note(f"{language}: {overlap} questions are left out, since their passages calibrated the pruning.")
        questions = replace(questions, questions=[each for each in questions.questions if each.cluster not in seen])
    if not questions.questions:
        return None
    items = make_items(questions, spec.limit, spec.seed)
    prompters = [Prompter(bench.tokenizer, spec.prompts_for(language)) for bench in benches]
    examples = _examples(questions.questions if spec.recovery else [], items, spec.seed)
    fits, lengths = [True] * len(items), list[int]()
    for bench, prompter in zip(benches, prompters, strict=True):
        room = min(position_limit(bench.config), MAX_PROMPT_TOKENS) - (
            spec.max_new_tokens or prompter.budget(questions.questions)
        )
        for index, (item, example) in enumerate(zip(items, examples, strict=True)):
            texts = [prompter.text(item.question, item.options), prompter.text(item.question, example=example)]
            listed, taught = prompter.lengths(texts)
            fits[index], examples[index] = fits[index] and listed < room, example if taught < room else None
            lengths.append(listed)
    if not all(fits):
        context.note(f"{language}: {fits.count(False)} questions are left out, since they are too long for the model.")
    texts = [item.question.passage or item.question.question for item in items]
    facts = {
        "too_long": fits.count(False),
        "unanswerable": questions.unanswerable,
        "token_budget": spec.max_new_tokens or prompters[0].budget(questions.questions),
        "tokens_per_character": sum(prompters[0].lengths(texts)) / sum(map(len, texts)),
    }
    order = [index for index in range(len(items)) if fits[index]]
    order.sort(key=lambda index: (len(items[index].question.passage), items[index].question.passage))
    chosen = [items[i] for i in order], [lengths[i] for i in order], [examples[i] for i in order]
    return Exam(language, *chosen, facts, questions.questions) if order else None


def _examples(questions: Sequence[Question], items: Sequence[Item], seed: int) -> list[Question | None]:
    """A short solved question for each item: from another passage, and with another answer."""
    passages = by_passage(questions, seed)[::-1][:16]  # from the far end, which a --limit does not reach
    pool = sorted((shared[0] for shared in passages), key=lambda question: len(question.passage))

    def suits(example: Question, question: Question) -> bool:
        return example.cluster != question.cluster and not set(example.answers) & set(question.answers)

    return [next((each for each in pool if suits(each, item.question)), None) for item in items]


@dataclass(frozen=True)
class Probe:
    context: Context
    spec: ProbeSpec
    exams: list[Exam]

    def _identity(self, exam: Exam) -> list[object]:
        keys = {"seed", "recovery", "beams", "samples", "top_p", "max_new_tokens", "choice_score", "batch_size"}
        wording = self.spec.prompts_for(exam.language).model_dump()
        return [exam.fingerprint, exam.facts["token_budget"], wording, self.spec.model_dump(include=keys)]

    def dense_cell(self, bench: LanguageBench, exam: Exam) -> Cell:
        def compute(checkpoints: Path) -> Json:
            return {"role": "dense", "label": "dense"} | self._sit(bench.shared(), "dense", [exam], checkpoints)

        return Cell(f"dense  {exam.language}", [bench.identity, self._identity(exam)], compute, len(exam.items))

    def _rival(self, label: str, identity: object, compute: partial[Json]) -> Cell:
        effort = sum(len(exam.items) for exam in self.exams)
        return Cell(label, [label, identity, [self._identity(exam) for exam in self.exams]], compute, effort)

    def pruned_cell(self, bench: LanguageBench, method: str, sparsity: float) -> Cell:
        def compute(label: str, checkpoints: Path) -> Json:
            model, report = bench.pruned(method, sparsity, checkpoints)
            head = {"role": "pruned", "label": label, "method": method, "sparsity": sparsity}
            pruning = {"measured_sparsity": report["sparsity"], "blocks": report["blocks"], "notes": report["notes"]}
            return head | pruning | self._sit(model, label, self.exams, checkpoints)

        label = f"{method} {sparsity:g}" if self.spec.pattern == "unstructured" else f"{method} {self.spec.pattern}"
        return self._rival(label, bench.pruning_identity(method, sparsity), partial(compute, label))

    def other_cell(self, bench: LanguageBench) -> Cell:
        def compute(label: str, checkpoints: Path) -> Json:
            model, share = bench.shared(), bench.record.get("sparsity")
            if share is None and not getattr(model.module, "is_quantized", False):
                zeros, size = find_matrices(model.module).zero_counts()
                share = zeros / size
            head = {"role": "pruned", "label": label, "method": bench.record.get("method", "given"), "sparsity": share}
            return head | {"measured_sparsity": share} | self._sit(model, label, self.exams, checkpoints)

        return self._rival(
            Path(self.spec.pruned or "").name, bench.identity, partial(compute, Path(self.spec.pruned or "").name)
        )

    def _sit(self, model: LanguageModel, label: str, exams: Sequence[Exam], checkpoints: Path) -> Json:
        """Every record of one model. Each batch is saved as it is done."""
        context, spec = self.context, self.spec
        reader = reader_for(place(model, context.device).module)
        stops, branches = frozenset(stop_tokens(model.tokenizer, model.module)), isinstance(reader, BranchingReader)
        if not branches:
            context.note(f"The cache of {type(model.module).__name__} cannot be branched, so the probe is slower.")
        usual = spec.batch_size or BATCH_QUESTIONS["cpu" if context.device.type == "cpu" else "gpu"]
        detail, tallies = {}, {}
        for exam in exams:
            prompter = Prompter(model.tokenizer, spec.prompts_for(exam.language))
            recovery: Json = (
                {"beams": spec.beams, "samples": spec.samples, "top_p": spec.top_p} if spec.recovery else {}
            )
            settings = Settings(
                spec.max_new_tokens or prompter.budget(exam.pool), spec.seed, spec.choice_score == "mean", **recovery
            )
            asker = Asker(reader, prompter, stops, settings, context.check_stop)
            work = partial(self._answer, asker, exam, label, checkpoints / f"answers-{digest(exam.language)}")
            detail[exam.language] = halving(work, usual if branches else 1, context.note, MEMORY_REMEDY)
            tallies[exam.language] = _tally(detail[exam.language])
        return {"tallies": tallies, "detail": detail}

    def _answer(self, asker: Asker, exam: Exam, label: str, folder: Path, batch_size: int) -> list[Json]:
        records: list[Json] = []
        while (start := len(records)) < len(exam.items):
            self.context.progress(f"Asking: {in_language(exam.language, label)}", start, len(exam.items))
            if not (path := folder / f"{start}.json").exists():
                part = slice(start, _batch_end(exam, start, batch_size))
                write_json(path, asker.ask(exam.items[part], exam.examples[part]))
                release_memory()  # the tree's nodes point at each other
            records += read_json(path)
            self.context.emit("tally", model=label, language=exam.language, **_tally(records))
        return records


def _batch_end(exam: Exam, start: int, size: int) -> int:
    """Where the batch ends: between two passages if it can, and before its cache grows too large."""
    boundary, rows = None, 1
    for end in range(start + 1, len(exam.items)):
        if exam.items[end].question.passage != exam.items[end - 1].question.passage:
            boundary, rows = end, rows + 1
        if end - start >= size or (boundary == end and rows * exam.lengths[end] > size * BATCH_TOKENS_A_QUESTION):
            return boundary or end
    return len(exam.items)


def _tally(records: Sequence[Json]) -> Json:
    return {"items": len(records)} | {
        name: sum(each[name]["right"] for each in records) / len(records) for name in FORMATS
    }


def _summarise(
    context: Context, spec: ProbeSpec, exams: Sequence[Exam], dense: Sequence[Json], rivals: Sequence[Json]
) -> Json:
    results = []
    with staged(context.run.path / "items.jsonl") as draft, draft.open("w", encoding="utf-8") as file:
        for exam, before in zip(exams, dense, strict=True):
            for rival in rivals:
                head = {"language": exam.language} | {key: rival[key] for key in ("label", "method", "sparsity")}
                triples = zip(exam.items, before["detail"][exam.language], rival["detail"][exam.language], strict=True)
                rows = [head | _row(*each, spec.demotion_rank) for each in triples]
                file.writelines(json.dumps(row) + "\n" for row in rows)
                pruning = {"measured_sparsity": rival["measured_sparsity"], "blocks": rival.get("blocks", [])}
                results.append(head | diagnose(rows) | exam.facts | pruning)
    notes = [note for rival in rivals for note in rival.get("notes", [])]
    return {"results": results, "gate": gate(results, spec.max_dissociation, spec.max_open_drop), "notes": notes}


def _row(item: Item, dense: Json, pruned: Json, demotion_rank: int) -> Json:
    question = item.question
    asked = {"id": question.id, "passage": question.passage, "question": question.question, "answers": question.answers}
    options = {"options": item.options, "gold": item.gold, "shortcut": item.shortcut, "cluster": question.cluster}
    return asked | options | classify(dense, pruned, demotion_rank) | {"dense": dense, "pruned": pruned}
