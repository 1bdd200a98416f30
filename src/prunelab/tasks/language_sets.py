"""A language model's evaluation sets: by open generation on questions, or by agreement with the original's replies."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from pathlib import Path

import numpy as np

from prunelab.calibration.batches import Calibration
from prunelab.data.questions.prompts import Prompt
from prunelab.errors import InputError
from prunelab.evaluate import splits
from prunelab.evaluate.backend import Completion, Decoding
from prunelab.evaluate.conversations import CalibrationQuestions, reply_conversations
from prunelab.evaluate.generation import chat_query, short_answer_query
from prunelab.evaluate.metrics import Score, agreement_score, agreement_warning, labels_can_show_loss, paired_score
from prunelab.evaluate.prompts import REASONING_BUDGET, Prompter
from prunelab.evaluate.questions.grading import grade_reasoning, grade_short_answer, is_looping
from prunelab.evaluate.questions.items import items_of
from prunelab.evaluate.reference import ReferenceOutputs, ReplyAgreement
from prunelab.evaluate.sets import Assessment, EvaluationSet
from prunelab.evaluate.splits import QUESTIONS_PER_PASSAGE, Asked, Passages, split_groups
from prunelab.evaluate.worst_examples import clipped, worst_examples
from prunelab.files import Json, digest
from prunelab.models.base import Model
from prunelab.models.kinds.language import LanguageModel
from prunelab.results.prune import HarmedExample, Measurement
from prunelab.specs.choices import OWN_ANSWERS
from prunelab.specs.recipes import Recipe
from prunelab.stats import rate
from prunelab.tasks.own_answers import ORIGINAL_STAGE, AnsweringTask

ACCURACY = "open answers right"
SAME_TOKEN = "same next token"
WRONG_ANSWERS = "The model may not know these answers, or the file's answers may be wrong."
BATCH_SIZE = 48
KL_PASSAGES, KL_PROMPTS = 20, 32  # A quick KL divergence reads this many.


def language_evaluation_sets(task: AnsweringTask, max_drop: float | None) -> tuple[EvaluationSet, EvaluationSet]:
    """Return the development set and the held-out set. The task is told of both, and calibrates on neither."""
    inputs, data = task.inputs, task.question_data
    # Where --calibration names a file of these questions or prompts, some must stay out of the test too.
    files = {Path(source).resolve() for source in inputs.calibration_questions if Path(source).exists()}
    calibrates = inputs.calibration == OWN_ANSWERS or Path(inputs.calibration).resolve() in files
    if not data.questions:
        singles = [[prompt] for prompt in _testable(task, task.prompts, "prompts")]
        parts = split_groups(singles, inputs.test_size, inputs.development_size, calibrates=calibrates)
        held_out, development = (list(chain(*part)) for part in parts)
        task.hold_out(prompts=held_out + development)
        share = len(task.prompts) / len({prompt.content for prompt in data.prompts})
        return PromptEvaluation(task, development, share), PromptEvaluation(task, held_out, share)
    for text in data.notes:
        task.note(text)
    if unused := len(data.prompts):
        task.note(f"The data has questions with answers, so its {unused:,} prompts without answers are not used.")
    questions = splits.all_questions(data)
    task.pin_questions("questions", digest(repr(questions)))
    lengths = task.prompter.lengths([task.prompter.text(question) for question in questions])
    room = task.window - task.prompter.budget(questions)
    fitting = [question for question, length in zip(questions, lengths, strict=True) if length < room]
    if too_long := len(questions) - len(fitting):
        task.note(f"{too_long:,} questions are left out, since they are too long for the model.")
    passages = splits.shuffled_passages(_testable(task, fitting, "questions"), inputs.seed)
    tested, tried = split_groups(passages, inputs.test_size, inputs.development_size, calibrates=calibrates)
    task.hold_out(list(chain(*tested, *tried)))
    share = len(fitting) / len(questions)
    return QuestionEvaluation(task, tried, max_drop, share), QuestionEvaluation(task, tested, max_drop, share)


def _testable(task: AnsweringTask, items: Sequence[Asked], noun: str) -> list[Asked]:
    """Return the distinct questions or prompts that calibrated no earlier pruning of this model."""
    marks = set(task.record.get("calibration_passages", []))
    unique = splits.without_repeats(items, noun, task.note)
    unseen = [item for item in unique if not splits.was_calibrated_on(item, marks)]
    if unique and not unseen:
        raise InputError(f"All {len(unique):,} {noun} calibrated an earlier pruning of this model. Test on others.")
    if seen := len(unique) - len(unseen):
        task.note(f"{seen:,} {noun} are left out of the test, since they calibrated an earlier pruning of this model.")
    return unseen


def _same_token_score(replies: ReplyAgreement) -> Score:
    """Score by the share of the original's tokens that the model would have written too, in each reply."""
    has_tokens = replies.lengths > 0
    if not has_tokens.any():
        raise InputError("The original gives an empty reply to every example, so there is nothing to compare.")
    lengths = replies.lengths[has_tokens]
    return agreement_score(SAME_TOKEN, replies.same_counts[has_tokens] / lengths, weights=lengths)


def _with_agreement(figures: Measurement, others: Json, same_top: float = 1.0, kl: float = 0.0) -> Measurement:
    """Return the figures with these added. The defaults are the original's agreement with itself."""
    return figures.model_copy(update={"agreement": same_top, "agreement_of": SAME_TOKEN, "kl": kl} | others)


class PromptEvaluation(EvaluationSet):
    noun = "prompts"

    def __init__(self, task: AnsweringTask, prompts: list[Prompt], usable_share: float) -> None:
        self.task, self.test_split, self.usable_share = task, prompts, usable_share
        self._original_replies = task.original_replies(prompts)
        self._reference = task.reference_outputs(self._conversations(len(prompts)))

    def _conversations(self, count: int) -> Calibration:
        task = self.task
        return reply_conversations(task.prompter, self.test_split[:count], self._original_replies[:count], task.window)

    def test_inputs(self) -> Calibration:
        return self._conversations(KL_PROMPTS)

    def score(self, model: Model) -> Score:
        return _same_token_score(self._reference.teacher_force(model))

    def compare(self, original: Measurement, pruned: Model, recipe: Recipe) -> Assessment:
        assert isinstance(pruned, LanguageModel)
        outcome = self.task.compare(original, pruned, recipe)
        forced = self._reference.teacher_force(pruned)
        score = _same_token_score(forced)
        before, after = self._original_replies, self.task.replies_by(pruned, self.test_split)
        differs = np.array([old != new for old, new in zip(before, after, strict=True)])
        # A reply that differs has suffered, even where its KL divergence rounds to 0.
        losses = np.where(differs, np.maximum(forced.kl_sums / np.maximum(forced.lengths, 1), 1e-30), 0)

        def describe(index: int) -> HarmedExample:
            request = clipped(self.test_split[index].messages[-1]["content"])
            return HarmedExample(example=request, dense=clipped(before[index].text), pruned=clipped(after[index].text))

        def looping(replies: Sequence[Completion]) -> Json:
            return {"looping": float(np.mean([not reply.ended and is_looping(reply.text) for reply in replies]))}

        return Assessment(
            _with_agreement(outcome.dense, looping(before)),
            _with_agreement(outcome.pruned, looping(after), forced.same_top, forced.kl),
            score,
            worst_examples(self.noun, losses, describe),
            self.test_size,
        )


class QuestionEvaluation(EvaluationSet):
    noun = "questions"

    def __init__(self, task: AnsweringTask, passages: Passages, max_drop: float | None, usable_share: float) -> None:
        self.task, self.passages, self.usable_share = task, passages, usable_share
        chosen = set(chain(*passages))
        self._items_by_set = []
        for pool in task.question_data.questions:
            members = sorted(chosen.intersection(pool.questions), key=lambda q: (len(q.passage), q.passage, q.id))
            self._items_by_set.append((pool, items_of(members, pool, task.inputs.seed)))
        self.test_split = [item for _, items in self._items_by_set for item in items]
        self.questions = [item.question for item in self.test_split]
        identity = [task.identity, "open answers", repr(self.test_split)]
        self._original_answers = task.remembered_outputs(
            "answers", identity, lambda: self._answers(task.cached(), ORIGINAL_STAGE)
        )
        self._original_correct = self._correct(self._original_answers)
        self._knows_answers = labels_can_show_loss(float(self._original_correct.mean()), max_drop)

    def _answers(self, model: LanguageModel, stage: str | None = None) -> list[Completion]:
        backend = self.task.backend(model)
        prompter = Prompter(model.tokenizer)
        answers: list[Completion] = []
        for pool, items in self._items_by_set:
            questions = [item.question for item in items]
            if pool.suite == "reasoning":
                decoding = Decoding(min(REASONING_BUDGET, self.task.window // 2), free=True)
                queries = [chat_query(prompter, asked.id, prompter.reasoning_messages(asked)) for asked in questions]
            else:
                decoding = Decoding(prompter.budget(pool.questions))
                queries = [short_answer_query(prompter, question) for question in questions]
            answers += self.task.generate(backend, queries, decoding, stage, "Use shorter passages.", BATCH_SIZE)
        return answers

    def _correct(self, answers: Sequence[Completion]) -> np.ndarray:
        correct = []
        for item, answer in zip(self.test_split, answers, strict=True):
            grade = grade_reasoning if item.question.suite == "reasoning" else grade_short_answer
            correct.append(grade(item, answer).right)
        return np.array(correct)

    def test_inputs(self) -> Calibration:
        return self._conversations(self.passages[:KL_PASSAGES])

    def _conversations(self, passages: Passages) -> Calibration:
        firsts = [group[:QUESTIONS_PER_PASSAGE] for group in passages]
        asked = CalibrationQuestions(firsts, lambda _: self.task.prompter, self.task.window)
        answers = dict(zip(self.questions, self._original_answers, strict=True))
        return asked.calibration([answers[question].text for question in asked.questions])

    @cached_property
    def _reference(self) -> ReferenceOutputs:
        # Every passage is read only if the score rests on agreement.
        examples = self.test_inputs() if self._knows_answers else self._conversations(self.passages)
        return self.task.reference_outputs(examples)

    def _score_on_answers(self, correct: np.ndarray) -> Score:
        clusters = [question.cluster for question in self.questions]
        return paired_score(ACCURACY, self._original_correct, correct, clusters)

    def _score_by_agreement(self, forced: ReplyAgreement) -> Score:
        warning = agreement_warning(ACCURACY, float(self._original_correct.mean()), WRONG_ANSWERS)
        return replace(_same_token_score(forced), warnings=[warning])

    def score(self, model: Model) -> Score:
        assert isinstance(model, LanguageModel)
        if self._knows_answers:
            return self._score_on_answers(self._correct(self._answers(model)))
        return self._score_by_agreement(self._reference.teacher_force(model))

    def compare(self, original: Measurement, pruned: Model, recipe: Recipe) -> Assessment:
        assert isinstance(pruned, LanguageModel)
        outcome = self.task.compare(original, pruned, recipe)
        forced = self._reference.teacher_force(pruned)
        answers = self._answers(pruned, "Asking the smaller model")
        before, after = self._original_correct, self._correct(answers)

        def describe(index: int) -> HarmedExample:
            question = self.questions[index]
            old, new = clipped(self._original_answers[index].text), clipped(answers[index].text)
            return HarmedExample(example=clipped(question.question), gold=question.answers[0], dense=old, pruned=new)

        def accuracy(correct: np.ndarray) -> Json:
            return {"accuracy": float(correct.mean()), "rate": rate(int(correct.sum()), len(correct))}

        return Assessment(
            _with_agreement(outcome.dense, accuracy(before)),
            _with_agreement(outcome.pruned, accuracy(after), forced.same_top, forced.kl),
            self._score_on_answers(after) if self._knows_answers else self._score_by_agreement(forced),
            worst_examples(self.noun, (before & ~after).astype(int), describe),
            self.test_size,
        )
