"""Calibration data for method `auto`, or `--calibration answers`: the dense model's own answers, in its chat format."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from prunelab.data.questions import Question, load_questions
from prunelab.errors import InputError
from prunelab.files import Json, digest
from prunelab.jobs.context import Cell, Context
from prunelab.models.devices import halving
from prunelab.models.language import place, window_for
from prunelab.probe.asking import Asker, Settings
from prunelab.probe.branching import reader_for
from prunelab.probe.items import by_passage
from prunelab.probe.prompts import Prompter, common_length, stop_tokens
from prunelab.specs.jobs import ProbeSpec, Prompts, PruneSpec

if TYPE_CHECKING:
    from prunelab.jobs.language_bench import LanguageBench

QUESTIONS_A_PASSAGE = 6
ANSWER_WEIGHT = 4.0  # of a position that predicts an answer's token, against any other
PROXY_ROWS = 8


@dataclass(frozen=True)
class OwnAnswers:
    """A conversation a row, shortest first, padded on the right."""

    tokens: Tensor
    lengths: Tensor
    is_answer: Tensor

    def batches(self, size: int, answer_weight: float = ANSWER_WEIGHT) -> tuple[list[Tensor], list[Tensor]]:
        """Tokens, and a weight for each position."""
        weights = 1 + (answer_weight - 1) * self.is_answer.roll(-1, 1)
        weights = weights * (torch.arange(self.tokens.shape[1]) < self.lengths[:, None])
        ends = [int(part.max()) for part in self.lengths.split(size)]
        tokens, weighted = (
            [part[:, :end] for part, end in zip(each.split(size), ends, strict=True)] for each in (self.tokens, weights)
        )
        return tokens, weighted

    def proxy(self) -> tuple[list[Tensor], list[Tensor]]:
        """The shortest conversations, and where their answers are."""
        rows = list(enumerate(self.lengths[:PROXY_ROWS].tolist()))
        tokens, answers = ([each[row : row + 1, :end] for row, end in rows] for each in (self.tokens, self.is_answer))
        return tokens, answers


def calibration_questions(context: Context, spec: PruneSpec | ProbeSpec, probed: set[str]) -> list[list[Question]]:
    """The questions of --calibration-samples passages, none of which is probed."""
    sources = spec.calibration_questions or ([spec.data] if isinstance(spec.data, str) else spec.data)
    if not sources:
        raise InputError(
            "Method auto calibrates on questions. Give --calibration-questions, such as xquad:en or a file."
        )
    sets = load_questions(sources, encoding=spec.encoding, columns=spec.columns)
    free = [question for each in sets for question in each.questions if question.cluster not in probed]
    # From the far end of the order that a probe's --limit samples from, so that a later probe loses few questions.
    passages = [shared[:QUESTIONS_A_PASSAGE] for shared in by_passage(free, spec.seed)[-spec.calibration_samples :]]
    if not passages:
        raise InputError(
            "Every passage is probed, so none is left for method auto. Give --limit or --calibration-questions."
        )
    context.pin("calibration questions", ", ".join(sources), digest(repr(passages)))
    return passages


def answer_calibration(context: Context, bench: "LanguageBench", passages: Sequence[Sequence[Question]]) -> OwnAnswers:
    """Gold answers only set the output budget."""
    spec = bench.spec
    limit = window_for(bench.config, spec.window)

    def prompter_for(question: Question) -> Prompter:
        return Prompter(
            bench.tokenizer, spec.prompts_for(question.language) if isinstance(spec, ProbeSpec) else Prompts()
        )

    budget = prompter_for(passages[0][0]).budget(list(chain(*passages)))
    fitting = [
        [q for q in shared if prompter_for(q).lengths([prompter_for(q).text(q)])[0] + budget < limit]
        for shared in passages
    ]
    if not (fitting := [shared for shared in fitting if shared]):
        raise InputError(f"No calibration question fits a window of {limit} tokens. Give a larger --window.")
    questions = list(chain(*fitting))

    def answer_all(size: int) -> list[str]:
        module, prompter = place(bench.shared(), context.device).module, prompter_for(questions[0])
        asker = Asker(reader_for(module), prompter, frozenset(stop_tokens(bench.tokenizer, module)), Settings(budget))
        said: list[str] = []
        while part := questions[len(said) : len(said) + size]:
            context.progress("Asking the dense model", len(said), len(questions))
            said += [
                prompter.decode(each.tokens) for each in asker.answers(part, [prompter_for(q).text(q) for q in part])
            ]
        return said

    def compute(checkpoints: Path) -> Json:
        return {"role": "answers", "detail": halving(answer_all, 64, context.note, "Use a smaller --window.")}

    identity = [bench.identity, "answers", budget, [prompter_for(each).text(each) for each in questions]]
    said = iter(context.complete([Cell("the dense model's answers", identity, compute)])[0]["detail"])
    rows = [
        _conversation(prompter_for(shared[0]), shared, list(islice(said, len(shared))), limit) for shared in fitting
    ]
    rows.sort(key=lambda row: len(row[0]))
    tokens, is_answer = (pad_sequence([row[part] for row in rows], batch_first=True) for part in (0, 1))
    return OwnAnswers(tokens, torch.tensor([len(row[0]) for row in rows]), is_answer)


def _conversation(
    prompter: Prompter, questions: Sequence[Question], said: Sequence[str], limit: int
) -> tuple[Tensor, Tensor]:
    """One passage and then its questions in turn, so that answers are a fair share of the tokens."""
    turns: list[str] = []
    spans = []
    for question, answer in zip(questions, said, strict=True):
        turns.append(
            prompter.wording.question.format(question=question.question) if turns else prompter.request(question)
        )
        prompt = prompter.conversation(turns) + prompter.wording.reply
        before, after = prompter.encode([prompt, prompter.joined(prompt, answer) + prompter.closing])
        spans.append((common_length([before, after]), after))
        turns.append(prompter.joined(prompter.wording.reply or " ", answer).lstrip() + prompter.closing)
    tokens = spans[-1][1][:limit]
    is_answer = torch.zeros(len(tokens), dtype=torch.bool)
    for start, so_far in spans:
        # A template that rewrites earlier turns moves their answers, which are then left unmarked.
        is_answer[start : min(len(so_far), common_length([so_far, tokens]) + 1)] = (
            common_length([so_far, tokens]) >= start
        )
    return torch.tensor(tokens), is_answer
