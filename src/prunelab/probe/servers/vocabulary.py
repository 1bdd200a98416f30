"""How a prompt reaches a server: as the dense model's tokens, as the server's own, or as text."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import jinja2
import numpy as np

from prunelab.data.chat import Message
from prunelab.errors import RunError
from prunelab.probe.prompts import Prompter, common_length, text_difference
from prunelab.probe.servers.dialect import Dialect, Prompt

SPELLED = 200  # tokens, from all over the vocabulary; a cut or foreign one moves nearly all of them
# It has what pre-tokenizers disagree on: digits, contractions, runs of spaces, other scripts.
SAMPLE = 'In 2024, it\'s 1234567 km...  She SAID: "naïve café"?\n\n    x += f(y);\nПривет, 世界。'
CHAT: list[Message] = [{"role": "user", "content": "Hello?"}]


@dataclass(frozen=True)
class Vocabulary:
    dialect: Dialect
    is_shared: bool
    start: list[int] | None  # the server's BOS, if it adds one; None if it does not show its tokens

    @classmethod
    async def of(cls, dialect: Dialect, prompter: Prompter, note: Callable[[str], None]) -> Self:
        bare, marked = await dialect.tokenize("a", False), await dialect.tokenize("a", True)
        start = marked[: marked[0] != bare[0]] if bare and marked else None
        is_shared = await _is_shared(dialect, prompter)
        vocabulary = cls(dialect, bool(is_shared), start)
        if not is_shared:
            what = "does not show its vocabulary" if is_shared is None else "has another vocabulary than the dense one"
            lost = "distributions cannot be compared" + ", and options cannot be scored" * (start is None)
            note(f"The served model {what}. It gets the same text, in its own tokens, so {lost}.")
        elif start is not None and (difference := await vocabulary._tokenizer_difference(prompter)):
            note(
                f"The server's own tokenizer differs from the dense model's: {difference}. It is sent the dense "
                "model's tokens, so it may do worse in everyday use than is measured here."
            )
        if difference := await _template_difference(dialect, prompter):
            note(
                f"The server's own chat template {difference}. It is sent the dense model's prompt, so it may answer "
                "otherwise in everyday use."
            )
        return vocabulary

    @property
    def has_tokens(self) -> bool:
        return self.is_shared or self.start is not None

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
                return f"it makes the tokens {its} where the dense one makes {theirs}"
        return None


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


def _dense_chat(prompter: Prompter) -> str | None:
    if not prompter.tokenizer.chat_template:
        return None
    try:
        return prompter.tokenizer.apply_chat_template(
            CHAT, tokenize=False, add_generation_prompt=True, enable_thinking=False
        )
    except jinja2.TemplateError:
        return None


async def _template_difference(dialect: Dialect, prompter: Prompter) -> str | None:
    dense = _dense_chat(prompter)
    if dense is None or (own := await dialect.templated(CHAT)) is None:
        return None
    # llama.cpp leaves the BOS to its tokenizer.
    return text_difference(*(each.removeprefix(prompter.tokenizer.bos_token or "") for each in (dense, own)))
