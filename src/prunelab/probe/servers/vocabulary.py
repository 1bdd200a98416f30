"""How a prompt reaches a server: as the dense model's tokens, as the server's own, or as text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import jinja2
import numpy as np

from prunelab.data.chat import Message
from prunelab.errors import RunError
from prunelab.probe.prompts import Prompter, common_length, text_difference
from prunelab.probe.servers.dialect import BrokenTemplateError, Dialect, Prompt

SPELLED = 200  # tokens, from all over the vocabulary; a cut or foreign one moves nearly all of them
# It has what pre-tokenizers disagree on: digits, contractions, runs of spaces, other scripts.
SAMPLE = 'In 2024, it\'s 1234567 km...  She SAID: "naïve café"?\n\n    x += f(y);\nПривет, 世界。'
CHAT: list[Message] = [{"role": "user", "content": "Hello?"}]
# A template may be right for one question, and yet lose a system prompt or the earlier turns.
CHATS: list[list[Message]] = [
    CHAT,
    [{"role": "system", "content": "Be brief."}, *CHAT],
    [*CHAT, {"role": "assistant", "content": "Good morning."}, {"role": "user", "content": "How are you?"}],
]


@dataclass(frozen=True)
class ServerVocabulary:
    dialect: Dialect
    is_shared: bool | None  # with the dense model; None if the server does not show its vocabulary
    start: list[int] | None  # the server's BOS, if it adds one; None if it does not show its tokens

    @classmethod
    async def of(cls, dialect: Dialect, prompter: Prompter) -> Self:
        bare, marked = await dialect.tokenize("a", False), await dialect.tokenize("a", True)
        start = marked[: marked[0] != bare[0]] if bare and marked else None
        return cls(dialect, await _is_shared(dialect, prompter), start)

    async def mismatches(self, prompter: Prompter) -> list[str]:
        """Say how the server's own tokenizer and chat template differ from the original's, as far as it shows them.

        The probe sends the original's prompts, so its figures do not show the harm that such a difference does.
        """
        found = []
        if self.is_shared is False:
            found.append("its tokenizer has another vocabulary than the original's")
        if self.is_shared and self.start is not None and (how := await self._tokenizer_difference(prompter)):
            found.append(f"its tokenizer {how}")
        if self.is_shared and await self._runs_past_the_end(prompter):
            found.append(
                f"its tokenizer does not end a reply at {prompter.tokenizer.eos_token!r}, as the original's does"
            )
        if how := await _template_difference(self.dialect, prompter):
            found.append(f"its chat template {how}")
        return found

    @property
    def has_tokens(self) -> bool:
        return bool(self.is_shared) or self.start is not None

    async def prompt(self, text: str, prompter: Prompter) -> Prompt:
        if self.has_tokens:
            return (await self.encode([text], prompter))[0]
        # The server adds a BOS to text if the tokenizer does.
        return text.removeprefix(prompter.tokenizer.bos_token) if prompter.encode([""])[0] else text

    async def encode(self, texts: Sequence[str], prompter: Prompter) -> list[list[int]]:
        return prompter.encode(texts) if self.is_shared else [await self._own_tokens(text) for text in texts]

    async def spell(self, token: int, prompter: Prompter) -> str:
        return prompter.tokenizer.decode([token]) if self.is_shared else await self.dialect.spell([token]) or ""

    async def _own_tokens(self, text: str) -> list[int]:
        tokens, start = await self.dialect.tokenize(text, False), self.start or []
        if tokens is None:
            raise RunError("The server failed to split a prompt into tokens. See its log.")
        return tokens if tokens[:1] == start else start + tokens

    async def _tokenizer_difference(self, prompter: Prompter) -> str | None:
        for text in (SAMPLE, _dense_chat(prompter) or SAMPLE):
            (dense,), own = prompter.encode([text]), await self._own_tokens(text)
            if dense != own:
                place = common_length([dense, own])
                its, theirs = ([prompter.tokenizer.decode([t]) for t in row[place : place + 4]] for row in (own, dense))
                return f"makes the tokens {its} where the original's makes {theirs}"
        return None

    async def _runs_past_the_end(self, prompter: Prompter) -> bool:
        end = prompter.tokenizer.eos_token_id
        if end is None or "distributions" not in self.dialect.capabilities:  # Other servers cannot force a token.
            return False
        return not await self.dialect.ends_turn(prompter.encode(["Hello"])[0], end, 0)


async def _is_shared(dialect: Dialect, prompter: Prompter) -> bool | None:
    tokenizer = prompter.tokenizer
    added = set(tokenizer.added_tokens_decoder)
    spread = np.unique(np.linspace(0, len(tokenizer) - 1, SPELLED).astype(int)).tolist()
    # Runtimes spell broken characters and control codes in their own ways.
    pieces = {token: tokenizer.decode([token]) for token in spread if token not in added}
    plain = [token for token, piece in pieces.items() if piece.isprintable() and "\ufffd" not in piece]
    special = sorted(added & set(prompter.encode([_dense_chat(prompter) or ""])[0]))
    spelled = await dialect.spell(special + plain)
    if spelled is None:
        return None
    expected = (tokenizer.decode(special + plain, skip_special_tokens=skip) for skip in (False, True))
    return any("".join(spelled.split()) == "".join(each.split()) for each in expected)


def _dense_chat(prompter: Prompter, chat: list[Message] = CHAT) -> str | None:
    if not prompter.tokenizer.chat_template:
        return None
    try:
        return prompter.tokenizer.apply_chat_template(
            chat, tokenize=False, add_generation_prompt=True, enable_thinking=False
        )
    except jinja2.TemplateError:
        return None


async def _template_difference(dialect: Dialect, prompter: Prompter) -> str | None:
    for chat in CHATS:
        if (dense := _dense_chat(prompter, chat)) is None:
            continue
        try:
            own = await dialect.templated(chat)
        except BrokenTemplateError as error:
            return f"is broken: {error}"
        if own is None:
            return None
        # llama.cpp leaves the BOS to its tokenizer. Other servers show tokens, whose text may be spaced otherwise.
        respelled = prompter.tokenizer.decode(prompter.encode_plain([dense])[0])
        dense, own, respelled = (
            each.removeprefix(prompter.tokenizer.bos_token or "") for each in (dense, own, respelled)
        )
        if own not in (dense, respelled):
            return text_difference(dense, own)
    return None
