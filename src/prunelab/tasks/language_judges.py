"""A language model is judged by what it says: its open answers, or how it strays from the dense model's replies."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import TypeVar

import numpy as np

from prunelab.calibration import replies
from prunelab.calibration.answers import QUESTIONS_A_PASSAGE, CalibrationQuestions
from prunelab.calibration.batches import Calibration
from prunelab.data.questions.prompts import Prompt
from prunelab.data.questions.reading import Question, QuestionSet
from prunelab.errors import InputError
from prunelab.evaluate.scores import Score, agreement_score, judged_by_agreement, labels_can_show_loss, paired_score
from prunelab.files import Json, digest
from prunelab.hardware.devices import retry_on_oom
from prunelab.models.base import Model
from prunelab.models.kinds.language import LanguageModel
from prunelab.probe.backends.base import Completion, Decoding, Query
from prunelab.probe.prompts import Prompter
from prunelab.probe.suites import reasoning
from prunelab.probe.suites.items import Item, by_passage, items_of
from prunelab.probe.suites.replies import loops
from prunelab.probe.suites.sets import REASONING_BUDGET
from prunelab.probe.suites.short_answers import mark_open
from prunelab.results.harm import Harm, Harmed
from prunelab.results.prune import Figures, Measurement, OwnAnswers
from prunelab.specs.probing import Prompts
from prunelab.specs.recipes import Recipe
from prunelab.specs.shrinking import Sizes
from prunelab.stats import rate
from prunelab.tasks.distance import Distance
from prunelab.tasks.harm import clipped, most_harmed
from prunelab.tasks.judges import Assessment, Judge
from prunelab.tasks.language import LanguageTask

WRONG_ANSWERS = "The model may not know these answers, or the file's answers may be wrong."
QUESTIONS_A_BATCH = 48
TESTED_SHARE = 0.6  # of the examples that do not calibrate, at most
READ_PASSAGES, READ_PROMPTS = 20, 32  # for the distance
FULL_AGREEMENT: Json = {"agreement": 1.0, "agreement_of": "same next token", "kl": 0.0}  # the dense model's own
T = TypeVar("T")
Passages = Sequence[Sequence[Question]]


def language_judges(
    task: LanguageTask, sizes: Sizes, max_drop: float | None, *, calibrates: bool
) -> tuple[Judge, Judge]:
    """On development examples and on held-out ones. The task is told of both, and calibrates on neither."""
    data, seed = task.asked, task.spec.seed
    calibrates = calibrates or task.calibration_is_its_data
    if not data.questions:
        held_out, development = _divided([[each] for each in task.testable(task.prompts)], sizes, calibrates)
        task.hold_out(prompts=list(chain(*held_out, *development)))
        share = len(task.prompts) / len({each.content for each in data.prompts})
        return PromptJudge(task, list(chain(*development)), share), PromptJudge(task, list(chain(*held_out)), share)
    unused = f"The data has questions with answers, so its {len(data.prompts):,} prompts without answers are not used."
    for text in data.notes + [unused] * bool(data.prompts):
        task.workspace.progress.note(text)
    questions = [question for each in data.questions for question in each.questions]
    task.workspace.pin("questions", str(task.spec.data), digest(repr(questions)))
    lengths, room = task.prompter.lengths(list(map(task.prompter.text, questions))), task.prompter.budget(questions)
    fitting = [each for each, length in zip(questions, lengths, strict=True) if length + room < task.window]
    if long := len(questions) - len(fitting):
        task.workspace.progress.note(f"{long:,} questions are left out, since they are too long for the model.")
    tested, tried = _divided(by_passage(task.testable(fitting), seed), sizes, calibrates)
    task.hold_out(list(chain(*tested, *tried)))
    share = len(fitting) / len(questions)
    return QuestionJudge(task, tried, max_drop, share), QuestionJudge(task, tested, max_drop, share)


def _divided(units: list[list[T]], wanted: Sizes, calibrates: bool) -> tuple[list[list[T]], list[list[T]]]:
    """Whole passages or prompts, from the near end. Half of them stay, if they are to calibrate."""
    if len(units) < 2 + calibrates:
        raise InputError(
            f"The data has {len(units)} usable prompts or passages. It takes some to guide the search, others to test "
            f"it{', and more to calibrate on' * calibrates}. Give more."
        )
    room, sizes = max(2, len(units) // 2) if calibrates else len(units), list(map(len, units))

    def enough(start: int, examples: int, most: int) -> int:
        return start + max(1, min(most, 1 + int(np.searchsorted(np.cumsum(sizes[start:]), examples))))

    tested = enough(0, wanted.test, min(room - 1, round(TESTED_SHARE * room)))  # whatever the budget
    return units[:tested], units[tested : enough(tested, wanted.development, room - tested)]


def _same_token_score(same: np.ndarray, sizes: np.ndarray) -> Score:
    """Score by the share of the original's tokens that the model would have written too, in each reply."""
    spoken = sizes > 0
    if not spoken.any():
        raise InputError("The original gives an empty reply to every example, so there is nothing to compare.")
    return agreement_score("same next token", same[spoken] / sizes[spoken], weights=sizes[spoken])


def _with(figures: Figures, found: Json) -> Figures:
    return figures.model_copy(update=found)


def _agreement(sums: np.ndarray, same: np.ndarray, sizes: np.ndarray) -> Json:
    """Fields of `Figures`, from what `Distance.along_replies` gives."""
    total = max(1, sizes.sum())
    return FULL_AGREEMENT | {"agreement": float(same.sum() / total), "kl": float(sums.sum() / total)}


class PromptJudge(Judge):
    noun = "prompts"

    def __init__(self, task: LanguageTask, prompts: list[Prompt], usable_share: float) -> None:
        self.task, self.prompts, self.usable_share = task, prompts, usable_share
        self.said = task.dense_replies(prompts)
        self.distance = Distance(task, self._conversations(len(prompts)), task.workspace.progress.quietly())

    @property
    def size(self) -> int:
        return len(self.prompts)

    def _conversations(self, count: int) -> Calibration:
        return replies.conversations(self.task.prompter, self.prompts[:count], self.said[:count], self.task.window)

    def inputs(self) -> Calibration:
        return self._conversations(READ_PROMPTS)

    def score(self, model: Model) -> Score:
        _, same, sizes = self.distance.along_replies(model)
        return _same_token_score(same, sizes)

    def assess(self, dense: Measurement, model: Model, recipe: Recipe) -> Assessment:
        assert isinstance(model, LanguageModel)
        outcome, (sums, same, sizes) = self.task.compare(dense, model, recipe), self.distance.along_replies(model)
        score, own = _same_token_score(same, sizes), self.task.replies_by(model, self.prompts)
        found, differs = _agreement(sums, same, sizes), np.array([a != b for a, b in zip(self.said, own, strict=True)])
        # A reply that differs has suffered, even where its KL divergence rounds to 0.
        harm = np.where(differs, np.maximum(sums / np.maximum(sizes, 1), 1e-30), 0)
        harmed = [
            Harmed(
                example=clipped(self.prompts[place].messages[-1]["content"]),
                dense=clipped(self.said[place].text),
                pruned=clipped(own[place].text),
            )
            for place in most_harmed(harm)
        ]
        before, after = (
            {"looping": float(np.mean([not each.ended and loops(each.text) for each in side]))}
            for side in (self.said, own)
        )
        return Assessment(
            score,
            _with(outcome.dense, FULL_AGREEMENT | before),
            _with(outcome.pruned, found | after),
            Harm(noun=self.noun, examples=harmed, total=int(differs.sum())),
        )


class QuestionJudge(Judge):
    noun = "questions"

    def __init__(self, task: LanguageTask, passages: Passages, max_drop: float | None, usable_share: float) -> None:
        self.usable_share = usable_share
        self.task, self.passages, self._by_set = task, passages, list[tuple[QuestionSet, list[Item]]]()
        chosen = set(chain(*passages))
        for each in task.asked.questions:
            own = sorted(chosen.intersection(each.questions), key=lambda one: (len(one.passage), one.passage, one.id))
            self._by_set.append((each, items_of(own, each, task.spec.seed)))
        self.items = [item for _, items in self._by_set for item in items]
        identity = [task.identity, "open answers", repr(self.items)]

        def compute() -> OwnAnswers:
            said = self._answers(task.cached(), "Asking the dense model")
            return OwnAnswers(detail=[each.text for each in said], ended=[each.ended for each in said])

        found = task.workspace.remembered("the dense model's answers", identity, OwnAnswers, compute)
        self.said = list(map(Completion, found.detail, found.ended or []))
        self._dense_right = self._right(self.said)
        self._knows_answers = labels_can_show_loss(float(self._dense_right.mean()), max_drop)

    @property
    def size(self) -> int:
        return len(self.items)

    def _answers(self, model: LanguageModel, stage: str | None = None) -> list[Completion]:
        task, prompter, progress = self.task, Prompter(model.tokenizer, Prompts()), self.task.workspace.progress

        def attempt(size: int) -> list[Completion]:
            backend, said = task.answering(model), list[Completion]()
            for pool, items in self._by_set:
                if pool.suite == "reasoning":
                    decoding = Decoding(min(REASONING_BUDGET, task.window // 2), free=True)
                    texts = {each: prompter.rendered(prompter.reasoning_messages(each.question)) for each in items}
                    queries = [Query(each.question.id, each.question.id, texts[each]) for each in items]
                else:
                    decoding = Decoding(prompter.budget(pool.questions))
                    asked = [each.question for each in items]
                    queries = [Query(each.id, each.passage, prompter.text(each)) for each in asked]
                for start in range(0, len(queries), size):
                    progress.stage(stage, len(said), self.size) if stage else progress.check_stop()
                    answered = backend.answer(queries[start : start + size], prompter, decoding, progress.check_stop)
                    said += [reply.greedy for reply in answered]
            return said

        return retry_on_oom(attempt, QUESTIONS_A_BATCH, progress.note, "Use shorter passages.")

    def _right(self, said: Sequence[Completion]) -> np.ndarray:
        marks = (reasoning.mark if item.question.suite == "reasoning" else mark_open for item in self.items)
        return np.array([mark(item, each).right for mark, item, each in zip(marks, self.items, said, strict=True)])

    def inputs(self) -> Calibration:
        return self._conversations(self.passages[:READ_PASSAGES])

    def _conversations(self, passages: Passages) -> Calibration:
        firsts = [list(shared[:QUESTIONS_A_PASSAGE]) for shared in passages]
        asked = CalibrationQuestions(firsts, lambda _: self.task.prompter, self.task.window)
        said = {item.question: each.text for item, each in zip(self.items, self.said, strict=True)}
        return asked.calibration([said[each] for each in asked.questions])

    @cached_property
    def _distance(self) -> Distance:
        """It reads every passage only if the score rests on it."""
        examples = self.inputs() if self._knows_answers else self._conversations(self.passages)
        return Distance(self.task, examples, self.task.workspace.progress.quietly())

    def _score_on_answers(self, said: Sequence[Completion]) -> Score:
        passages = [item.question.cluster for item in self.items]
        return paired_score("open answers right", self._dense_right, self._right(said), passages)

    def _score_by_agreement(self, same: np.ndarray, sizes: np.ndarray) -> Score:
        warning = judged_by_agreement("open answers right", float(self._dense_right.mean()), WRONG_ANSWERS)
        return replace(_same_token_score(same, sizes), warnings=[warning])

    def score(self, model: Model) -> Score:
        assert isinstance(model, LanguageModel)
        if self._knows_answers:
            return self._score_on_answers(self._answers(model))
        return self._score_by_agreement(*self._distance.along_replies(model)[1:])

    def assess(self, dense: Measurement, model: Model, recipe: Recipe) -> Assessment:
        assert isinstance(model, LanguageModel)
        outcome = self.task.compare(dense, model, recipe)
        sums, same, sizes = self._distance.along_replies(model)
        found = _agreement(sums, same, sizes)
        said = self._answers(model, "Asking the smaller model")
        before, after = self._dense_right, self._right(said)
        harmed = [
            Harmed(
                example=clipped(self.items[place].question.question),
                gold=self.items[place].question.answers[0],
                dense=clipped(self.said[place].text),
                pruned=clipped(said[place].text),
            )
            for place in most_harmed((before & ~after).astype(int))
        ]
        right = [{"accuracy": float(each.mean()), "rate": rate(int(each.sum()), len(each))} for each in (before, after)]
        return Assessment(
            self._score_on_answers(said) if self._knows_answers else self._score_by_agreement(same, sizes),
            _with(outcome.dense, FULL_AGREEMENT | right[0]),
            _with(outcome.pruned, found | right[1]),
            Harm(noun=self.noun, examples=harmed, total=int((before & ~after).sum())),
        )
