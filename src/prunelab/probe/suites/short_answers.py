"""Short answers: putting a batch of items to one model in every format, and marking what it says."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from prunelab.data.questions.reading import Question
from prunelab.probe.backends.base import Backend, Completion, Decoding, OptionScores, Query, Reply
from prunelab.probe.prompts import Prompter
from prunelab.probe.suites import matching
from prunelab.probe.suites.items import Item
from prunelab.results.probe import AnswerRecord, MultipleChoiceAnswer, OpenAnswer, PromptedAnswer, Recovery

TIE = 1e-5  # scores closer than float32's noise are a tie, and a tie is not a win


@dataclass(frozen=True)
class Asker:
    backend: Backend
    prompter: Prompter
    decoding: Decoding  # with beams, it also tries to recover each answer
    per_token: bool = True
    after_step: Callable[[], None] = lambda: None

    def ask(self, items: Sequence[Item], examples: Sequence[Question | None] = ()) -> list[AnswerRecord]:
        """Items on one passage should be neighbours."""
        queries = list(map(self.query, items))
        able, wanted = self.backend.capabilities, self.decoding
        decoding = replace(wanted, beams=wanted.beams * ("beams" in able), samples=wanted.samples * ("samples" in able))
        replies = self.backend.answer(queries, self.prompter, decoding, self.after_step)
        one_shot = self._after_examples(items, examples) if self.decoding.beams else [None for _ in items]
        records = [self._mark(*each) for each in zip(items, queries, replies, one_shot, strict=True)]
        blind = self._without_passages(items)
        return [each.model_copy(update={"blind": choice}) for each, choice in zip(records, blind, strict=True)]

    def query(self, item: Item) -> Query:
        question, text, messages = item.question, self.prompter.text, self.prompter.messages
        return Query(
            question.id,
            question.passage,
            text(question),
            item.options if "scores" in self.backend.capabilities else (),
            item.gold,
            text(question, item.options),
            messages(question),
            messages(question, item.options),
        )

    def _without_passages(self, items: Sequence[Item]) -> list[MultipleChoiceAnswer | None]:
        """Score each question's options with its passage withheld, which shows how far guessing goes."""
        queries = [
            Query(item.question.id, "", self.prompter.text(replace(item.question, passage="")), item.options, item.gold)
            for item in items
            if item.question.passage
        ]
        if not queries or "scores" not in self.backend.capabilities:
            return [None for _ in items]
        replies = iter(self.backend.answer(queries, self.prompter, Decoding(1), self.after_step))
        scores = [next(replies).scores if item.question.passage else None for item in items]
        return [self._mark_choice(item, each) if each else None for item, each in zip(items, scores, strict=True)]

    def _after_examples(self, items: Sequence[Item], examples: Sequence[Question | None]) -> list[str | None]:
        pairs = [(item.question, example) for item, example in zip(items, examples, strict=True) if example]
        text, messages = self.prompter.text, self.prompter.messages
        queries = [
            Query(each.id, each.passage, text(each, (), example), messages=messages(each, (), example))
            for each, example in pairs
        ]
        greedy = Decoding(self.decoding.budget)
        replies = iter(self.backend.answer(queries, self.prompter, greedy, self.after_step) if queries else [])
        return [next(replies).greedy.text if example else None for example in examples]

    def _mark(self, item: Item, query: Query, reply: Reply, one_shot: str | None) -> AnswerRecord:
        assert reply.listed and query.listed
        listed = mark_open(item, reply.listed)
        return AnswerRecord(
            id=item.question.id,
            prompt=query.prompt,
            open=mark_open(item, reply.greedy),
            prompted=PromptedAnswer(
                text=listed.text, right=listed.right and not listed.says_distractor, prompt=query.listed
            ),
            choice=self._mark_choice(item, reply.scores) if reply.scores else None,
            gold=reply.scores.gold if reply.scores else None,
            recovery=_mark_recovery(item, reply.beams, reply.samples, one_shot) if self.decoding.beams else None,
        )

    def _mark_choice(self, item: Item, scored: OptionScores) -> MultipleChoiceAnswer:
        sums = scored.sums
        scores = [total / n for total, n in zip(sums, scored.lengths, strict=True)] if self.per_token else sums
        best_other = max(score for place, score in enumerate(scores) if place != item.gold)
        return MultipleChoiceAnswer(scores=scores, sums=sums, right=scores[item.gold] > best_other + TIE)


def mark_open(item: Item, said: Completion) -> OpenAnswer:
    text, answers, language = said.text, item.question.answers, item.question.language
    says_gold, says_distractor = matching.picks(text, answers, item.distractors, language)
    return OpenAnswer(
        text=text,
        right=says_gold,
        exact=matching.exact_match(text, answers, language),
        f1=matching.f1(text, answers, language),
        cut=not said.ended,
        says_distractor=says_distractor,
    )


def _mark_recovery(item: Item, beams: list[str], samples: list[str], example: str | None) -> Recovery:
    answers, language = item.question.answers, item.question.language
    votes = Counter(matching.units(text, language) for text in samples)
    majority = max(samples, key=lambda text: votes[matching.units(text, language)], default="")

    def any_says(texts: Sequence[str], wanted: Sequence[str] = answers) -> bool:
        others = [each for each in item.options if each not in wanted]
        return any(matching.picks(text, wanted, others, language)[0] for text in texts)

    # None where the backend has no beams or no samples.
    both = beams + samples if beams and samples else []
    tries = {
        "any_beam": beams,
        "any_sample": samples,
        "oracle": both,
        "top_beam": beams[:1],
        "majority": [majority] if samples else [],
        "example": [] if example is None else [example],
    }
    right = {name: any_says(texts) if texts else None for name, texts in tries.items()}
    # The same test of one wrong option: what luck gives with this many tries.
    right["oracle_distractor"] = any_says(both, item.distractors[:1]) if both else None
    return Recovery(beams=beams, samples=samples, example=example, right=right)
