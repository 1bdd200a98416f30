"""How a prompt reaches a server: as the original model's tokens, as the server's own, or as text."""

from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import jinja2

from prunelab.data.chat import Message
from prunelab.errors import RunError
from prunelab.evaluate.prompts import Prompter, common_length, text_difference
from prunelab.probe.servers.client import BrokenTemplateError
from prunelab.probe.servers.dialect import Dialect, ServerPrompt
from prunelab.probe.servers.tokenizer import CHAT, SAMPLE, sampled_tokens

# A template may be right for one question, and yet lose a system prompt or the earlier turns.
CHATS: list[list[Message]] = [
    CHAT,
    [{"role": "system", "content": "Be brief."}, *CHAT],
    [*CHAT, {"role": "assistant", "content": "Good morning."}, {"role": "user", "content": "How are you?"}],
]


@dataclass(frozen=True)
class ServerVocabulary:
    dialect: Dialect
    original: Prompter
    is_shared: bool | None  # None if the server does not show its vocabulary.
    bos: list[int] | None  # It is empty if the server adds no BOS, and None if it does not show its tokens.

    @classmethod
    async def of(cls, dialect: Dialect, original: Prompter) -> Self:
        bare = await dialect.tokenize("a", False)
        marked = await dialect.tokenize("a", True)
        bos = None
        if bare and marked:
            bos = [] if marked[0] == bare[0] else marked[:1]
        return cls(dialect, original, await _is_shared(dialect, original), bos)

    @property
    def has_tokens(self) -> bool:
        return bool(self.is_shared) or self.bos is not None

    async def prompt(self, text: str) -> ServerPrompt:
        if self.has_tokens:
            return await self.encode(text)
        # The server adds a BOS to text if the tokenizer does.
        return text.removeprefix(self.original.tokenizer.bos_token) if self.original.encode([""])[0] else text

    async def encode(self, text: str) -> list[int]:
        return self.original.encode([text])[0] if self.is_shared else await self._server_tokens(text)

    async def decode(self, token: int) -> str:
        if self.is_shared:
            return self.original.tokenizer.decode([token])
        return await self.dialect.detokenize([token]) or ""

    async def _server_tokens(self, text: str) -> list[int]:
        tokens = await self.dialect.tokenize(text, False)
        bos = self.bos or []
        if tokens is None:
            raise RunError("The server failed to split a prompt into tokens. See its log.")
        return tokens if tokens[:1] == bos else bos + tokens

    async def mismatches(self) -> AsyncIterator[str]:
        """Say how the server's own tokenizer and chat template differ from the original's, as far as it shows them.

        The probe sends the original's prompts, so its figures do not show the harm that such a difference does.
        """
        tokenizer = self.original.tokenizer
        if self.is_shared is False:
            yield "its tokenizer has another vocabulary than the original's"
        if self.is_shared and self.bos is not None and (how := await self._tokenizer_difference()):
            yield f"its tokenizer {how}"
        can_force_end = "distributions" in self.dialect.capabilities and tokenizer.eos_token_id is not None
        prompt = self.original.encode(["Hello"])[0]
        if self.is_shared and can_force_end and not await self.dialect.ends_turn(prompt, tokenizer.eos_token_id, 0):
            yield f"its tokenizer does not end a reply at {tokenizer.eos_token!r}, as the original's does"
        try:
            if how := await self._template_difference():
                yield f"its chat template {how}"
        except BrokenTemplateError as error:
            yield f"its chat template is broken: {error}"

    async def _tokenizer_difference(self) -> str | None:
        decode = self.original.tokenizer.decode
        for text in (SAMPLE, _templated(self.original, CHAT) or SAMPLE):
            expected, served = await self.encode(text), await self._server_tokens(text)
            if served != expected:
                start = common_length([served, expected])
                its, theirs = ([decode([token]) for token in row[start : start + 4]] for row in (served, expected))
                return f"makes the tokens {its} where the original's makes {theirs}"
        return None

    async def _template_difference(self) -> str | None:
        tokenizer = self.original.tokenizer
        for chat in CHATS:
            if (expected := _templated(self.original, chat)) is None:
                continue
            if (served := await self.dialect.apply_template(chat)) is None:
                break
            # llama.cpp leaves the BOS to its tokenizer. Other servers show tokens, whose text may be spaced otherwise.
            texts = (expected, served, tokenizer.decode(self.original.encode_plain([expected])[0]))
            expected, served, respaced = (text.removeprefix(tokenizer.bos_token or "") for text in texts)
            if served not in (expected, respaced):
                return text_difference(expected, served)
        return None


async def _is_shared(dialect: Dialect, original: Prompter) -> bool | None:
    tokenizer = original.tokenizer
    if original.has_estimated_tokens:
        return None
    plain = sampled_tokens(tokenizer)
    special = sorted(set(tokenizer.added_tokens_decoder) & set(original.encode([_templated(original, CHAT) or ""])[0]))
    if (served := await dialect.detokenize(special + plain)) is None:
        return None
    expected = (tokenizer.decode(special + plain, skip_special_tokens=skip) for skip in (False, True))
    return any("".join(served.split()) == "".join(text.split()) for text in expected)


def _templated(original: Prompter, chat: list[Message]) -> str | None:
    """Return the original's prompt for a chat, or None if it has no template or its template refuses the chat."""
    tokenizer = original.tokenizer
    if tokenizer.chat_template:
        with suppress(jinja2.TemplateError):
            return tokenizer.apply_chat_template(
                chat, tokenize=False, add_generation_prompt=True, enable_thinking=False
            )
    return None
