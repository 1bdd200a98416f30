"""Grade a model's output: a short answer, a choice among options, several tries, reasoning or a free reply."""

import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from decimal import Decimal

import regex

from prunelab.data.questions.prompts import Prompt
from prunelab.evaluate.backend import Completion, OptionScores
from prunelab.evaluate.prompts import Prompter
from prunelab.evaluate.questions import matching
from prunelab.evaluate.questions.items import Item
from prunelab.evaluate.questions.matching import in_digits
from prunelab.evaluate.questions.thinking import split_thinking
from prunelab.evaluate.questions.tool_calls import calls_in
from prunelab.files import Json
from prunelab.results.probe import FreeReply, MultipleChoiceAnswer, OpenAnswer, Recovery

TIE = 1e-5  # Scores closer than float32's noise are a tie, and a tie is not a win.
LOOP_REPEATS, LOOP_CHARACTERS = 3, 40
NUMBER = regex.compile(r"-?[$0-9.,]{2,}|-?[0-9]+")  # This is lm-eval's flexible extraction for GSM8K.
PLAIN_NUMBER = regex.compile(r"-?([0-9]+\.?[0-9]*|\.[0-9]+)")
# `####` before anything but a number is a heading.
FINAL_ANSWER = regex.compile(r"(?m)\\boxed(\{(?P<answer>(?:[^{}]++|(?1))*)\})|#### *(?P<answer>-?\$?[0-9][0-9.,]*) *$")


def grade_short_answer(item: Item, output: Completion) -> OpenAnswer:
    text, answers, language = output.text, item.question.answers, item.question.language
    has_gold, has_distractor = matching.gold_and_distractor(text, answers, item.distractors, language)
    return OpenAnswer(
        text=text,
        right=has_gold,
        exact=matching.exact_match(text, answers, language),
        f1=matching.f1(text, answers, language),
        cut=not output.ended,
        says_distractor=has_distractor,
    )


def grade_choice(item: Item, options: OptionScores, per_token: bool) -> MultipleChoiceAnswer:
    scores = [total / n for total, n in zip(options.sums, options.lengths, strict=True)] if per_token else options.sums
    best_other = max(score for index, score in enumerate(scores) if index != item.gold)
    return MultipleChoiceAnswer(scores=scores, sums=options.sums, right=scores[item.gold] > best_other + TIE)


def grade_recovery(item: Item, beams: list[str], samples: list[str], one_shot: str | None) -> Recovery:
    """Grade each way of recovering an answer. A way is None if the backend lacks the beams or samples that it needs."""
    language = item.question.language
    votes = Counter(matching.units(text, language) for text in samples)

    def any_gives(texts: Sequence[str], wanted: Sequence[str] = item.question.answers) -> bool | None:
        others = [option for option in item.options if option not in wanted]
        return any(matching.gold_and_distractor(text, wanted, others, language)[0] for text in texts) if texts else None

    both = beams + samples if beams and samples else []
    right = {
        "any_beam": any_gives(beams),
        "any_sample": any_gives(samples),
        "oracle": any_gives(both),
        "top_beam": any_gives(beams[:1]),
        "majority": any_gives(sorted(samples, key=lambda text: -votes[matching.units(text, language)])[:1]),
        "example": None if one_shot is None else any_gives([one_shot]),
        # The same test of one wrong option shows what luck gives with this many tries.
        "oracle_distractor": any_gives(both, item.distractors[:1]),
    }
    return Recovery(beams=beams, samples=samples, example=one_shot, right=right)


def grade_reasoning(item: Item, output: Completion) -> OpenAnswer:
    """Grade the last number or marked answer. The output ends at that mark, as a short answer ends at its quote."""
    question = item.question
    marks = list(FINAL_ANSWER.finditer(output.text))
    text = output.text[: marks[-1].end() if marks else None].strip()
    if is_numeric := bool(PLAIN_NUMBER.fullmatch(_bare(question.answers[0]))):
        # Words count only where there are no digits, since "one" is often no number.
        numbers = NUMBER.findall(text if regex.search("[0-9]", text) else in_digits(text, question.language))
        answer = numbers[-1] if numbers else ""
    else:
        answer = marks[-1].captures("answer")[-1] if marks else text.rpartition("\n")[2]

    def gives(answers: Sequence[str]) -> bool:
        if is_numeric or marks:
            given, *wanted = (_value(in_digits(value, question.language)) for value in (answer, *answers))
            return given in wanted
        return any(matching.contains(answer, wanted, question.language) for wanted in answers)

    right = gives(question.answers)
    return OpenAnswer(
        text=text,
        answer=answer,
        right=right,
        exact=right,
        f1=float(right),
        cut=not output.ended,
        says_distractor=gives(item.distractors),
    )


def grade_after_thinking(item: Item, prompt: str, output: Completion, count: Callable[[str], int]) -> OpenAnswer:
    """Grade the final answer alone, since reasoning tries many. `count` gives the tokens of a text."""
    reasoning, final = split_thinking(prompt, output.text)
    grade = grade_reasoning if item.question.suite == "reasoning" else grade_short_answer
    graded = grade(item, Completion(final, output.ended))
    return graded.model_copy(
        update={
            "text": output.text,
            "answer": final if graded.answer is None else graded.answer,
            "reasoning_tokens": count(output.text if reasoning is None else reasoning),
            "loops": not output.ended and is_looping(output.text),
        }
    )


def grade_reply(reply: FreeReply, prompt: Prompt, prompter: Prompter) -> FreeReply:
    """Add what the prompt and the mode allow: the reasoning's length, whether it is right, and its tool calls."""
    update: Json = {}
    final = reply.text
    if prompter.keeps_special_tokens:
        reasoning, final = split_thinking(prompter.rendered(prompt.messages, prompt.tools), reply.text)
        if prompter.thinking:
            (tokens,) = prompter.lengths([reply.text if reasoning is None else reasoning])
            update = {"reasoning_tokens": tokens, "answer": None if reasoning is None else final}
    if prompt.answers:
        update["right"] = any(_gives(final, answer) for answer in prompt.answers)
    if prompt.tools:
        update["calls"] = calls_in(final, prompt.tools)
    return reply.model_copy(update=update)


def _gives(text: str, answer: str) -> bool:
    """A gold answer in JSON must equal the reply's first JSON value. Any other must occur in the reply."""
    if not answer.startswith(("{", "[")):
        return matching.contains(text, answer)
    with suppress(ValueError, RecursionError):
        start = min(text.index(bracket) for bracket in "{[" if bracket in text)
        return bool(json.JSONDecoder().raw_decode(text, start)[0] == json.loads(answer))
    return False


def _value(answer: str) -> Decimal | str:
    """Return a number by its value, so that 18.00 equals 18."""
    bare = _bare(answer)
    return Decimal(bare) if PLAIN_NUMBER.fullmatch(bare) else bare


def _bare(answer: str) -> str:
    return regex.sub(r"[,$\s]", "", answer).removesuffix(".").casefold()


def is_looping(text: str) -> bool:
    """Return whether a text ends in one stretch repeated. All numbers are alike, so a list of equal points counts."""
    text = re.sub(r"\d+", "0", text.rstrip("\ufffd"))
    for period in range(1, len(text) // LOOP_REPEATS + 1):
        span = max(LOOP_REPEATS * period, LOOP_CHARACTERS)
        if span <= len(text) and text[-span:-period] == text[period - span :]:
            return True
    return False
