"""A served model's tokenizer and chat template, for a probe whose reference has no transformers checkpoint."""

import re
import zlib
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import jinja2
import numpy as np

from prunelab.data.chat import Message
from prunelab.errors import RunError
from prunelab.files import Json
from prunelab.probe.servers.client import BrokenTemplateError
from prunelab.probe.servers.dialect import Dialect

COMPARED_TOKENS = 200  # They come from all over the vocabulary. A cut or foreign one moves nearly all of them.
# It has what pre-tokenizers disagree on: digits, contractions, runs of spaces, other scripts.
SAMPLE = 'In 2024, it\'s 1234567 km...  She SAID: "naïve café"?\n\n    x += f(y);\nПривет, 世界。'
CHAT: list[Message] = [{"role": "user", "content": "Hello?"}]
# No ordinary token has both letters and brackets round them, since pre-tokenizers split those.
MARKUP = re.compile(r"<[^<>\s]*\w[^<>\s]*>|\[/?[A-Z_]+\]")
ESTIMATED_TOKEN = re.compile(r" ?[A-Za-z]{1,6}|\s+|.")


class ServerTokenizer:
    """The part of a transformers tokenizer that the probe uses, from a server.

    If the server shows no tokens, they are estimated, which serves to count them and for nothing else. One that takes
    only chats has no dialect.
    """

    eos_token_id = None  # No server tells it.

    def __init__(self, dialect: Dialect | None) -> None:
        self.dialect = dialect
        self._encode, self._decode = lru_cache(maxsize=4096)(self._tokenize), cache(self._detokenize)
        bare, marked = (dialect and dialect.client.wait(dialect.tokenize("a", adds)) for adds in (False, True))
        self.is_estimate = not (bare and marked and self._decode(tuple(bare)))
        self.bos_token_id = marked[0] if bare and marked and marked[0] != bare[0] and not self.is_estimate else None
        self.bos_token = "" if self.bos_token_id is None else self.decode([self.bos_token_id])
        try:
            self.chat_template = dialect and dialect.client.wait(dialect.apply_template(CHAT))
        except BrokenTemplateError as error:
            raise RunError(f"The reference's chat template is broken: {error}.") from None
        self.takes_only_chats = not self.chat_template

    def _tokenize(self, text: str) -> list[int]:
        if self.is_estimate or not self.dialect:
            return [zlib.crc32(piece.encode(errors="replace")) for piece in ESTIMATED_TOKEN.findall(text)]
        if (tokens := self.dialect.client.wait(self.dialect.tokenize(text, False))) is None:
            raise RunError("The reference's server failed to split a prompt into tokens. See its log.")
        return tokens

    def _detokenize(self, tokens: tuple[int, ...]) -> str:
        return (self.dialect and tokens and self.dialect.client.wait(self.dialect.detokenize(list(tokens)))) or ""

    def __call__(self, texts: str | Sequence[str], add_special_tokens: bool = True, verbose: bool = False) -> Json:
        start = [self.bos_token_id] if add_special_tokens and self.bos_token_id is not None else []
        if isinstance(texts, str):
            return {"input_ids": start + self._encode(texts)}
        return {"input_ids": [start + self._encode(text) for text in texts]}

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool = False) -> str:
        text = self._decode(tuple(tokens))
        if not skip_special_tokens:
            return text
        return MARKUP.sub(lambda match: "" if len(self._encode(match[0])) == 1 else match[0], text)

    def __len__(self) -> int:
        """Return a lower bound on the size of the vocabulary, since not every server tells that."""
        return 1 + max(self._encode(SAMPLE + (self.chat_template or "")))

    @property
    def added_tokens_decoder(self) -> dict[int, str]:
        """The special tokens of a plain chat."""
        pieces = [self.bos_token, *MARKUP.findall(self.chat_template or "")]
        return {tokens[0]: piece for piece in pieces if len(tokens := self._encode(piece)) == 1}

    def apply_chat_template(
        self, messages: list[Message], tools: Sequence[Json] | None = None, enable_thinking: bool = False, **_: object
    ) -> str:
        assert self.dialect
        try:
            text = self.dialect.client.wait(self.dialect.apply_template(messages, tools or (), enable_thinking))
        except BrokenTemplateError as error:
            raise jinja2.TemplateError(str(error)) from None
        if text is None:
            raise jinja2.TemplateError("the reference's server does not take this chat")
        return text


def sampled_tokens(tokenizer: Any) -> list[int]:
    """Return ordinary tokens from all over the vocabulary, which every runtime spells alike."""
    spread = np.unique(np.linspace(0, len(tokenizer) - 1, COMPARED_TOKENS).astype(int)).tolist()
    added = set(tokenizer.added_tokens_decoder)
    pieces = {token: tokenizer.decode([token]) for token in spread if token not in added}
    # Runtimes spell broken characters and control codes in their own ways.
    return [token for token, piece in pieces.items() if piece.isprintable() and "\ufffd" not in piece]


def have_one_vocabulary(original: Any, other: Any) -> bool:
    if not isinstance(original, ServerTokenizer):
        return original is other or original.get_vocab() == other.get_vocab()
    tokens = [] if original.is_estimate else sampled_tokens(original)
    return bool(tokens) and "".join(original.decode(tokens).split()) == "".join(other.decode(tokens).split())
