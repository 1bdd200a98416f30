"""Calibration on the dense model's own answers, in its chat format."""

from collections.abc import Callable, Container, Sequence
from itertools import chain, islice

import torch
from torch import Tensor

from prunelab.calibration.batches import Calibration
from prunelab.data.questions.probe import ProbeData, load_sources
from prunelab.data.questions.reading import Question
from prunelab.data.questions.sources import ReadSettings
from prunelab.errors import InputError
from prunelab.probe.backends.base import Backend, Decoding, Query
from prunelab.probe.prompts import Prompter, common_length
from prunelab.probe.suites.items import by_passage
from prunelab.progress import Progress
from prunelab.specs.jobs import ProbeSpec, PruneSpec, ReadingSettings, TextSettings

QUESTIONS_A_PASSAGE = 6
Passages = list[list[Question]]


def question_sources(spec: PruneSpec | ProbeSpec) -> list[str]:
    return spec.calibration_questions or ([spec.data] if isinstance(spec.data, str) else spec.data or [])


def asked_in(sources: list[str], settings: ReadingSettings) -> ProbeData:
    return load_sources(sources, ReadSettings(None, settings.encoding, settings.columns, settings.answer_key))


def calibration_passages(
    data: ProbeData,
    settings: TextSettings,
    seed: int,
    probed: Container[str],
    note: Callable[[str], None] = lambda text: None,
) -> Passages:
    """The questions of --calibration-samples passages, none of which is probed. `note` gets the reader's notes."""
    if not data.questions:
        raise InputError(
            "The model's own answers need questions. Give --calibration-questions, such as xquad:en or a file."
        )
    for text in data.notes:
        note(text)
    for name in dict.fromkeys(prompt.source for prompt in data.prompts):
        note(f"{name}: its prompts do not calibrate the pruning, which takes questions with answers.")
    free = [question for each in data.questions for question in each.questions if question.cluster not in probed]
    # From the far end of the order that a probe's --limit samples from, so that a later probe loses few questions.
    passages = [shared[:QUESTIONS_A_PASSAGE] for shared in by_passage(free, seed)[-settings.calibration_samples :]]
    if not passages:
        raise InputError(
            "Every passage is probed, so none is left to calibrate on. Give --limit or --calibration-questions."
        )
    return passages


class CalibrationQuestions:
    """Those that fit a window, to be put to the dense model. Gold answers only set the output budget."""

    def __init__(self, passages: Passages, prompter_for: Callable[[str], Prompter], window: int) -> None:
        self.prompter_for, self.window = prompter_for, window
        self.clusters = tuple(shared[0].cluster for shared in passages)
        self.budget = prompter_for(passages[0][0].language).budget(list(chain(*passages)))
        self.passages = [fitting for shared in passages if (fitting := list(filter(self._fits, shared)))]
        if not self.passages:
            raise InputError(f"No calibration question fits a window of {window} tokens. Give a larger --window.")
        self.questions = list(chain(*self.passages))
        self.prompts = [prompter_for(each.language).text(each) for each in self.questions]

    def _fits(self, question: Question) -> bool:
        prompter = self.prompter_for(question.language)
        return prompter.lengths([prompter.text(question)])[0] + self.budget < self.window

    def answers_of(self, backend: Backend, batch_size: int, progress: Progress) -> list[str]:
        queries = [Query(each.id, each.passage, text) for each, text in zip(self.questions, self.prompts, strict=True)]
        prompter, said = self.prompter_for(self.questions[0].language), list[str]()
        while part := queries[len(said) : len(said) + batch_size]:
            progress.stage("Asking the dense model", len(said), len(queries))
            said += [reply.greedy.text for reply in backend.answer(part, prompter, Decoding(self.budget))]
        return said

    def calibration(self, answers: Sequence[str]) -> Calibration:
        said = iter(answers)
        rows = [
            _conversation(self.prompter_for(shared[0].language), shared, list(islice(said, len(shared))), self.window)
            for shared in self.passages
        ]
        rows.sort(key=lambda row: len(row[0]))
        return Calibration.of_conversations(rows, self.clusters)


def _conversation(
    prompter: Prompter, questions: Sequence[Question], said: Sequence[str], limit: int
) -> tuple[Tensor, Tensor]:
    """One passage and then its questions in turn, so that answers are a fair share of the tokens."""
    reply, turns = prompter.wording.reply, list[str]()
    for question, answer in zip(questions, said, strict=True):
        turns.append(
            prompter.wording.question.format(question=question.question) if turns else prompter.request(question)
        )
        turns.append(prompter.joined(reply or " ", answer).lstrip() + prompter.closing)
    turns.pop()  # the row ends with the last answer, not with the end of its turn
    prompts = [prompter.before_turn(turns, place) + reply.lstrip() for place in range(1, len(turns), 2)]
    prompts.append(prompter.conversation(turns) + reply)
    spans = [
        prompter.encode([prompt, prompter.joined(prompt, answer) + prompter.closing])
        for prompt, answer in zip(prompts, said, strict=True)
    ]
    tokens = spans[-1][1][:limit]
    is_answer = torch.zeros(len(tokens), dtype=torch.bool)
    for before, after in spans:
        # One past what they share, since an answer's last token may merge with what follows it.
        is_answer[common_length([before, after]) : min(len(after), common_length([after, tokens]) + 1)] = True
    return torch.tensor(tokens), is_answer
