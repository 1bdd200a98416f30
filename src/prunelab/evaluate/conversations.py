"""The original model's own answers and replies as rows of tokens in its chat format, to calibrate or compare on."""

from collections.abc import Callable, Sequence
from itertools import chain, islice

import torch
from torch import Tensor

from prunelab.calibration.batches import Calibration
from prunelab.data.questions.prompts import Prompt
from prunelab.data.questions.reading import Question
from prunelab.errors import InputError
from prunelab.evaluate.backend import Completion
from prunelab.evaluate.generation import short_answer_query
from prunelab.evaluate.prompts import Prompter, common_length
from prunelab.evaluate.splits import Passages, prompt_mark


class CalibrationQuestions:
    """The questions that fit a window, to be put to the original. Gold answers only set the token budget."""

    def __init__(self, passages: Passages, prompter_for: Callable[[str], Prompter], window: int) -> None:
        self.prompter_for, self.window = prompter_for, window
        self.clusters = tuple(group[0].cluster for group in passages)
        self.budget = prompter_for(passages[0][0].language).budget(list(chain(*passages)))
        self.passages = [fitting for group in passages if (fitting := list(filter(self._fits, group)))]
        if not self.passages:
            raise InputError(f"No calibration question fits a window of {window} tokens. Give a larger --window.")
        self.questions = list(chain(*self.passages))
        self.queries = [short_answer_query(prompter_for(question.language), question) for question in self.questions]

    def _fits(self, question: Question) -> bool:
        prompter = self.prompter_for(question.language)
        return prompter.lengths([prompter.text(question)])[0] + self.budget < self.window

    def calibration(self, answers: Sequence[str]) -> Calibration:
        """Return a row for each passage, shortest first, from an answer to each of `questions`."""
        remaining = iter(answers)
        rows = [self._row(group, list(islice(remaining, len(group)))) for group in self.passages]
        rows.sort(key=lambda row: len(row[0]))
        return Calibration.of_conversations(rows, self.clusters)

    def _row(self, questions: Sequence[Question], answers: Sequence[str]) -> tuple[Tensor, Tensor]:
        """Return one passage and then its questions in turn, so that answers are a fair share of the tokens."""
        prompter = self.prompter_for(questions[0].language)
        turns = list[str]()
        wording = prompter.wording
        for question, answer in zip(questions, answers, strict=True):
            turns.append(wording.question.format(question=question.question) if turns else prompter.request(question))
            turns.append(prompter.joined(wording.reply or " ", answer).lstrip() + prompter.closing)
        turns.pop()  # The row ends with the last answer, not with the end of its turn.
        prompts = [prompter.before_turn(turns, index) + wording.reply.lstrip() for index in range(1, len(turns), 2)]
        prompts.append(prompter.conversation(turns) + wording.reply)
        spans = [
            prompter.encode([prompt, prompter.joined(prompt, answer) + prompter.closing])
            for prompt, answer in zip(prompts, answers, strict=True)
        ]
        tokens = spans[-1][1][: self.window]
        is_answer = torch.zeros(len(tokens), dtype=torch.bool)
        for before, after in spans:
            # It ends one past what they share, since an answer's last token may merge with what follows it.
            is_answer[common_length([before, after]) : min(len(after), common_length([after, tokens]) + 1)] = True
        return torch.tensor(tokens), is_answer


def reply_conversations(
    prompter: Prompter, prompts: Sequence[Prompt], replies: Sequence[Completion], window: int
) -> Calibration:
    """Return a row for each prompt with its reply, in the prompts' order."""
    end_token = prompter.tokenizer.eos_token_id
    rows = []
    for prompt, reply in zip(prompts, replies, strict=True):
        text = prompter.rendered(prompt.messages)
        before, after = prompter.encode([text, text + reply.text])
        has_end = end_token is not None and (reply.ended or after == before)
        tokens = torch.tensor([*after, end_token] if has_end else after)[:window]
        rows.append((tokens, torch.arange(len(tokens)) >= max(1, common_length([before, after]))))
    return Calibration.of_conversations(rows, tuple(map(prompt_mark, prompts)))
