"""Putting a batch of items to one model in every format, and marking what it says."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch

from prunelab.data.questions import Question
from prunelab.files import Json, seed_from
from prunelab.probe import matching
from prunelab.probe.decoding import Beams, Path, decode
from prunelab.probe.items import Item
from prunelab.probe.prompts import Prompter, common_length
from prunelab.probe.tree import Node, PlainReader

SCORED_AT_A_TIME = 256
QUESTIONS_A_ROW = 16
TIE = 1e-5  # scores closer than float32's noise are a tie, and a tie is not a win


@dataclass(frozen=True)
class Settings:
    budget: int
    seed: int = 0
    per_token: bool = True
    prompted: bool = True
    beams: int = 0  # none means no recovery
    samples: int = 0
    top_p: float = 0.95


@dataclass(frozen=True)
class Asker:
    reader: PlainReader
    prompter: Prompter
    stops: frozenset[int]
    settings: Settings
    after_step: Callable[[], None] = lambda: None

    def ask(self, items: Sequence[Item], examples: Sequence[Question | None] = ()) -> list[Json]:
        """A record for each item. Items on one passage should be neighbours."""
        settings, prompter, questions = self.settings, self.prompter, [item.question for item in items]
        texts = [prompter.text(question) for question in questions]
        listed = [prompter.text(item.question, item.options) for item in items] if settings.prompted else []
        rows, starts = self.plant(questions, prompter.encode(texts))
        shown = (
            [self.reader.node(row, tokens) for row, tokens in zip(rows, prompter.encode(listed), strict=True)]
            if listed
            else []
        )
        with self.reader.scratch([node.parent for node in starts + shown if node.parent]):
            records = self._choose(items, texts, rows, starts)
        greedy, prompted = [Path(start) for start in starts], [Path(start) for start in shown]
        searches = [Beams(start, settings.beams) for start in starts] if settings.beams else []
        samples = [
            [Path(start, np.random.default_rng(seed_from(settings.seed, each.id, n))) for n in range(settings.samples)]
            for start, each in zip(starts, questions, strict=True)
        ]
        self._decode([*greedy, *prompted, *(path for paths in samples for path in paths)], searches)
        for place, (item, record) in enumerate(zip(items, records, strict=True)):
            record |= {"prompt": texts[place], "open": self._mark_open(item, greedy[place])}
            if prompted:
                record["prompted"] = self._mark_prompted(item, prompted[place]) | {"prompt": listed[place]}
        if searches:
            taught = self._with_examples(questions, examples)
            for place, record in enumerate(records):
                record["recovery"] = self._mark_recovery(items[place], searches[place], samples[place], taught[place])
        return records

    def answers(self, questions: Sequence[Question], texts: Sequence[str]) -> list[Path]:
        """The greedy output after each text."""
        paths = [Path(start) for start in self.plant(questions, self.prompter.encode(texts))[1]]
        self._decode(paths, [])
        return paths

    def plant(self, questions: Sequence[Question], prompts: Sequence[list[int]]) -> tuple[list[int], list[Node]]:
        groups: list[list[list[int]]] = []
        for _, members in groupby(zip(questions, prompts, strict=True), key=lambda pair: pair[0].passage):
            shared = [prompt for _, prompt in members]
            groups += [shared[start : start + QUESTIONS_A_ROW] for start in range(0, len(shared), QUESTIONS_A_ROW)]
        self.reader.plant(groups)
        rows = [row for row, group in enumerate(groups) for _ in group]
        return rows, [self.reader.node(row, prompt) for row, prompt in zip(rows, prompts, strict=True)]

    def _decode(self, paths: Sequence[Path], searches: Sequence[Beams]) -> None:
        decode(self.reader, paths, searches, self.stops, self.settings.budget, self.settings.top_p, self.after_step)

    def _choose(
        self, items: Sequence[Item], texts: Sequence[str], rows: Sequence[int], starts: Sequence[Node]
    ) -> list[Json]:
        options: list[list[list[Node]]] = []
        answers: list[list[Node]] = []
        for item, text, row, start in zip(items, texts, rows, starts, strict=True):
            prompt, wholes = (
                start.tokens(),
                self.prompter.encode([self.prompter.joined(text, each) for each in item.options]),
            )
            # If a token spans the join, all options are scored from where the first of them parts from the prompt.
            fork = self.reader.node(row, prompt[: min(common_length([prompt, *wholes]), min(map(len, wholes)) - 1)])
            options.append([fork.extended(whole[fork.position + 1 :]).path(fork) for whole in wholes])
            own_start = common_length([prompt, wholes[item.gold]]) - fork.position - 1
            answers.append(options[-1][item.gold][own_start:] or options[-1][item.gold][-1:])
        log_prob, rank = self._token_scores([node for item in options for option in item for node in option], answers)
        records = []
        for item, paths, answer in zip(items, options, answers, strict=True):
            sums = [sum(log_prob[node] for node in path) for path in paths]
            scores = (
                [total / len(path) for total, path in zip(sums, paths, strict=True)]
                if self.settings.per_token
                else sums
            )
            best_other = max(score for place, score in enumerate(scores) if place != item.gold)
            ranks = [rank[node] for node in answer]
            gold = {
                "first_token": self.prompter.tokenizer.decode([answer[0].token]),
                "first_rank": ranks[0],
                "first_probability": float(np.exp(log_prob[answer[0]])),
                "parting_rank": next((each for each in ranks if each > 1), 1),
                "worst_rank": max(ranks),
                "log_probability": sum(log_prob[node] for node in answer),
            }
            choice = {"scores": scores, "sums": sums, "right": scores[item.gold] > best_other + TIE}
            records.append({"id": item.question.id, "choice": choice, "gold": gold})
        return records

    def _token_scores(self, nodes: list[Node], answers: list[list[Node]]) -> tuple[dict[Node, float], dict[Node, int]]:
        """Each node's log-probability after its parent, and the ranks of the answers' nodes."""
        children: dict[Node, list[Node]] = {}
        for node in dict.fromkeys(nodes):
            assert node.parent is not None
            children.setdefault(node.parent, []).append(node)
        parents, ranked = list(children), {node for answer in answers for node in answer}
        log_prob: dict[Node, float] = {}
        rank: dict[Node, int] = {}
        for start in range(0, len(parents), SCORED_AT_A_TIME):
            part = parents[start : start + SCORED_AT_A_TIME]
            table = self.reader.log_probs(part)
            cells = [(row, child) for row, parent in enumerate(part) for child in children[parent]]
            values = table[[row for row, _ in cells], [child.token for _, child in cells]].clamp(min=-1e30)
            log_prob |= dict(zip((child for _, child in cells), values.tolist(), strict=True))
            golden = [(row, child) for row, child in cells if child in ranked]
            # A tie counts against the answer, so that a flat distribution does not rank everything first.
            counts = [(table[row] >= table[row, child.token]).count_nonzero() for row, child in golden]
            rank |= dict(
                zip((child for _, child in golden), torch.stack(counts).tolist() if counts else [], strict=True)
            )
            self.after_step()
        return log_prob, rank

    def _mark_open(self, item: Item, path: Path) -> Json:
        text, answers, language = self.prompter.decode(path.tokens), item.question.answers, item.question.language
        return {
            "text": text,
            "right": matching.says_any(text, answers, language),
            "exact": matching.exact_match(text, answers, language),
            "f1": matching.f1(text, answers, language),
            "cut": not path.ended,
            "says_distractor": matching.says_any(text, item.distractors, language),
        }

    def _mark_prompted(self, item: Item, path: Path) -> Json:
        marks = self._mark_open(item, path)
        return {"text": marks["text"], "right": marks["right"] and not marks["says_distractor"]}

    def _with_examples(self, questions: Sequence[Question], examples: Sequence[Question | None]) -> list[Path | None]:
        pairs = [(question, example) for question, example in zip(questions, examples, strict=True) if example]
        texts = [self.prompter.text(question, example=example) for question, example in pairs]
        paths = iter(self.answers([question for question, _ in pairs], texts) if pairs else [])
        return [next(paths) if example else None for example in examples]

    def _mark_recovery(self, item: Item, search: Beams, paths: Sequence[Path], taught: Path | None) -> Json:
        answers, language = item.question.answers, item.question.language
        beams = [self.prompter.decode(tokens) for tokens in search.outputs]
        samples = [self.prompter.decode(path.tokens) for path in paths]
        example = self.prompter.decode(taught.tokens) if taught else None
        votes = Counter(matching.units(text, language) for text in samples)
        majority = max(samples, key=lambda text: votes[matching.units(text, language)], default="")

        def any_says(texts: Sequence[str], wanted: Sequence[str] = answers) -> bool:
            return any(matching.says_any(text, wanted, language) for text in texts)

        right = {
            "any_beam": any_says(beams),
            "any_sample": any_says(samples),
            "oracle": any_says(beams + samples),
            "top_beam": any_says(beams[:1]),
            "majority": any_says([majority]),
            "example": None if example is None else any_says([example]),
            # The same test of one wrong option: what luck gives with this many tries.
            "oracle_distractor": any_says(beams + samples, item.distractors[:1]),
        }
        return {"beams": beams, "samples": samples, "example": example, "right": right}
