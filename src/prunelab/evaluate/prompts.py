"""The text and tokens that put a question to one model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import cycle
from typing import Any

import jinja2
import numpy as np

from prunelab.data.chat import Message
from prunelab.data.questions.reading import Question
from prunelab.files import Json
from prunelab.specs.probing import Prompts

MAX_PROMPT_TOKENS = 16_384
REPLY_BUDGET, TOOL_BUDGET, REASONING_BUDGET, THINKING_BUDGET = 128, 256, 512, 4096  # the default numbers of new tokens
BUDGET_PERCENTILE = 95
BUDGET_SLACK = 4
MAX_BUDGET = 256
ENDS_OF_ANSWER = '"\n'
SHOWN_CHARACTERS, SHOWN_BEFORE = 100, 20  # A note quotes this much of two prompts, around where they part.
STAND_IN = "PrunelabStandIn"  # It replaces a turn's text, to find where a template puts that.


def common_length(sequences: Sequence[Sequence[Any]]) -> int:
    """Return the length of the prefix of tokens or characters that all the sequences share."""
    first, last = min(sequences), max(sequences)  # type: ignore[type-var]
    return next((index for index, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first))


def end_of_answer(text: str, ends: str = ENDS_OF_ANSWER) -> int | None:
    return min((text.index(end) for end in ends if end in text), default=None)


def _alternating(turns: Sequence[str]) -> list[Message]:
    return [{"role": role, "content": turn} for role, turn in zip(cycle(["user", "assistant"]), turns)]


def thinking_options(thinking: bool) -> Json:
    """Return the variables that switch a chat template's thinking. Those that read `thinking` are off by default."""
    return {"enable_thinking": True, "thinking": True} if thinking else {"enable_thinking": False}


def thinking_budget(models: Sequence[tuple["Prompter", int]]) -> int:
    return min(THINKING_BUDGET, *(context // 2 for _, context in models))


def room_for_prompt(context: int, budget: int) -> int:
    """Return the most tokens that a prompt may have, with a model of this context length."""
    return min(context, max(MAX_PROMPT_TOKENS, 2 * budget)) - budget


@dataclass
class Prompter:
    """Builds prompts in one model's chat template and tokens, and decodes its outputs."""

    tokenizer: Any
    wording: Prompts = field(default_factory=Prompts)
    thinking: bool = False  # in free replies; a short answer never has any
    for_tools: bool = False

    @property
    def keeps_special_tokens(self) -> bool:
        """Whether replies keep them. Many families mark their thinking and their tool calls with such tokens."""
        return self.thinking or self.for_tools

    @property
    def takes_only_chats(self) -> bool:
        """Whether the tokenizer stands for a server that shows no chat template, so that no prompt can be built."""
        return getattr(self.tokenizer, "takes_only_chats", False)

    @property
    def has_estimated_tokens(self) -> bool:
        """Whether the tokenizer stands for a server that shows no tokens."""
        return getattr(self.tokenizer, "is_estimate", False)

    def text(self, question: Question, candidates: Sequence[str] = (), example: Question | None = None) -> str:
        """Return the prompt, up to where the answer begins."""
        return self.conversation(self._turns(question, candidates, example)) + self.wording.reply

    def messages(
        self, question: Question, candidates: Sequence[str] = (), example: Question | None = None
    ) -> list[Message]:
        """Return the prompt before the chat template. A prefilled reply is the last message."""
        return _alternating([*self._turns(question, candidates, example), *filter(None, [self.wording.reply])])

    def _turns(self, question: Question, candidates: Sequence[str], example: Question | None) -> list[str]:
        turns = [self.request(example), f"{self.wording.reply}{example.answers[0]}{self.closing}"] if example else []
        return [*turns, self.request(question, candidates)]

    def reasoning_messages(self, question: Question) -> list[Message]:
        passage = question.passage and self.wording.passage.format(passage=question.passage)
        parts = [self.wording.reasoning, passage, self.wording.question.format(question=question.question)]
        return _alternating(["\n\n".join(filter(None, parts))])

    def rendered(self, messages: Sequence[Message], tools: Sequence[Json] = ()) -> str:
        """Return the prompt for a free reply."""
        if self.thinking and self.tokenizer.chat_template:
            return self._templated(messages, tools, thinking=True)
        # The opening may be a channel for final answers, in which no tool can be called.
        return self._opened(messages, tools) + ("" if tools else self.opening.rstrip(" "))

    def tokens_of(self, messages: Sequence[Message], tools: Sequence[Json] = ()) -> list[int]:
        return self.encode([self.rendered(messages, tools)])[0]

    @property
    def closing(self) -> str:
        return '"' if self.wording.reply.endswith('"') else ""

    def request(self, question: Question, candidates: Sequence[str] = ()) -> str:
        wording = self.wording
        asked = wording.question.format(question=question.question)
        options = {option.casefold() for option in (*question.answers[:1], *question.options)}
        if options == {"yes", "no"}:
            asked = f"{asked} {wording.yes_or_no}".rstrip()
        if candidates:
            asked += "\n" + wording.candidates.format(candidates=", ".join(f'"{option}"' for option in candidates))
        passage = question.passage and wording.passage.format(passage=question.passage)
        instruction = wording.instruction if passage else wording.closed_book_instruction
        return "\n\n".join(filter(None, [instruction, passage, asked]))

    def conversation(self, turns: Sequence[str]) -> str:
        """Return the user's and the model's turns in alternation, and then the start of the model's next one."""
        # A space belongs to the word after it, which is the answer's own where no reply is prefilled.
        opening = self.opening if self.wording.reply[:1].strip() else self.opening.rstrip(" ")
        return self._opened(_alternating(turns)) + opening

    def before_turn(self, turns: Sequence[str], index: int) -> str:
        """Return a conversation's text up to one of its turns. Some templates rewrite a turn once another follows."""
        return self.conversation([*turns[:index], STAND_IN, *turns[index + 1 :]]).partition(STAND_IN)[0]

    def _opened(self, messages: Sequence[Message], tools: Sequence[Json] = ()) -> str:
        if not self.tokenizer.chat_template:
            return "".join(turn["content"] + ("\n" if turn["role"] == "user" else "\n\n") for turn in messages)
        text = self._templated(messages, tools)
        # Some templates open a thinking block whatever they are told.
        return text + "\n</think>\n\n" if text.rstrip().endswith("<think>") else text

    def _templated(self, messages: Sequence[Message], tools: Sequence[Json] = (), thinking: bool = False) -> str:
        options = {"add_generation_prompt": messages[-1]["role"] != "assistant"} | thinking_options(thinking)
        return self.tokenizer.apply_chat_template(list(messages), tools=list(tools) or None, tokenize=False, **options)

    @cached_property
    def opening(self) -> str:
        """What a template writes before an assistant's words, but leaves out of a prompt: a space, or a channel."""
        if not self.tokenizer.chat_template:
            return ""
        try:
            prompt = self._opened(_alternating(["?"]))
            written, stand_in, _ = self._templated(_alternating(["?", STAND_IN])).partition(STAND_IN)
        except jinja2.TemplateError:  # This template takes questions only.
            return ""
        opening = written.removeprefix(prompt) if stand_in and written.startswith(prompt) else ""
        return "" if opening.rstrip().endswith("<think>") else opening  # llama.cpp may add that to a begun reply.

    @cached_property
    def _start(self) -> list[int]:
        bos = self.tokenizer.bos_token_id
        return [bos] if bos is not None and self.tokenizer("a")["input_ids"][0] == bos else []

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Tokenise with one BOS if the model uses one, whether the template or the tokenizer adds it."""
        return [row if row[:1] == self._start else self._start + row for row in self.encode_plain(texts)]

    def encode_plain(self, texts: Sequence[str]) -> list[list[int]]:
        return self.tokenizer(list(texts), add_special_tokens=False, verbose=False)["input_ids"]

    def joined(self, prompt: str, answer: str) -> str:
        """Return the prompt continued by an answer, with the space that a reply such as `Answer:` needs."""
        last = prompt[-1]
        follows_word = last.isascii() and (last.isalnum() or last in ":,.")
        begins_turn = not self.wording.reply and self.opening.endswith(" ") and last != " "
        return f"{prompt} {answer}" if follows_word or begins_turn else prompt + answer

    def decode(self, tokens: Sequence[int]) -> str:
        """Return an output's text up to its closing quote or line end."""
        text = self.decode_whole(tokens)
        return text[: end_of_answer(text)].strip()

    def decode_whole(self, tokens: Sequence[int]) -> str:
        if not self.keeps_special_tokens:
            return self.tokenizer.decode(tokens, skip_special_tokens=True)
        has_end_token = not self.tokenizer.decode(tokens[-1:], skip_special_tokens=True)
        return self.tokenizer.decode(tokens[:-1] if has_end_token else tokens)

    def lengths(self, texts: Sequence[str]) -> list[int]:
        return list(map(len, self.encode_plain(texts)))

    def budget(self, questions: Sequence[Question]) -> int:
        """Return a number of new tokens that suffices for nearly every gold answer, but not to copy the passage."""
        lengths = self.lengths([question.answers[0] for question in questions])
        return min(MAX_BUDGET, int(np.percentile(lengths, BUDGET_PERCENTILE, method="higher")) + BUDGET_SLACK)


def end_tokens(tokenizer: Any, model: Any) -> list[int]:
    """Return the tokens that end the model's turn."""
    ends = getattr(model.generation_config, "eos_token_id", None)
    declared = [tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])]
    return sorted({token for token in declared if token is not None})


def stop_tokens(tokenizer: Any, model: Any) -> list[int]:
    """Return the end-of-turn tokens, and every token that holds a quote or a line end."""
    pieces = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    closing = [token for token, piece in enumerate(pieces) if any(end in piece for end in ENDS_OF_ANSWER)]
    return sorted({*end_tokens(tokenizer, model), *closing})


def text_difference(original: str, other: str) -> str | None:
    if original == other:
        return None
    start = max(0, common_length([original, other]) - SHOWN_BEFORE)
    shown = slice(start, start + SHOWN_CHARACTERS)
    return f"writes {other[shown]!r} where the original's writes {original[shown]!r}"


def prompt_difference(original: Prompter, other: Prompter, messages: Sequence[Message]) -> str | None:
    """Describe how two models' prompts for the same messages differ, if they do."""
    if how := text_difference(original.rendered(messages), other.rendered(messages)):
        return f"its chat template {how}"
    tokens, expected = other.tokens_of(messages), original.tokens_of(messages)
    if tokens != expected:
        return f"the same text is other tokens to it ({len(tokens)}, against the original's {len(expected)})"
    return None
