"""How BPE, WordPiece and Unigram build a token from smaller ones."""

import json
import re
from collections.abc import Iterable
from functools import cached_property
from itertools import pairwise

import numpy as np
from tokenizers import Tokenizer

from prunelab.files import Json
from prunelab.models.tokenizer.serialised import cut_model, merged, model_tokens

BYTE = re.compile(r"<0x[0-9A-F]{2}>")
PLACEHOLDER = re.compile(r"[<\[]unused\d+[>\]]")
# A noncharacter, so no merge holds it. It stands in for the rest of a word.
NEIGHBOUR = "\U0010ffff"


class Subwords:
    """The `model` of a tokenizer.json, whose ids have no gaps."""

    def __init__(self, model: Json) -> None:
        self.model = model
        self.tokens = list(model_tokens(model).values())
        self.ids = {token: index for index, token in enumerate(self.tokens)}
        self.prefix: str = model.get("continuing_subword_prefix") or ""
        self.suffix: str = model.get("end_of_word_suffix") or ""
        self._merges: dict[tuple[int, int], tuple[int, int]] = {}  # a pair's rank and result
        self._sources: dict[int, list[tuple[int, int]]] = {}
        for rank, (left, right) in enumerate(model.get("merges", ())):
            pair, result = (self.ids[left], self.ids[right]), self.ids[merged(model, left, right)]
            self._merges[pair] = rank, result
            self._sources.setdefault(result, []).append(pair)

    @cached_property
    def alphabet(self) -> set[int]:
        """The tokens that no smaller ones can stand in for."""
        needed = {index for index, token in enumerate(self.tokens) if not self._has_letters(token)}
        if self.model.get("byte_fallback"):
            needed |= {index for index, token in enumerate(self.tokens) if BYTE.fullmatch(token)}
        if self.model.get("unk_token") in self.ids:
            needed.add(self.ids[self.model["unk_token"]])
        if self.model.get("unk_id") is not None:
            # Classes such as T5's fix the unknown token's id, and its score derives from the lowest one.
            needed |= {*range(self.model["unk_id"] + 1), int(self.by_prior()[-1])}
        return needed

    def by_prior(self) -> np.ndarray:
        """Return all ids, from the commonest token in the tokenizer's training text to the rarest."""
        if self.model["type"] == "Unigram":
            return np.argsort([-score for _, score in self.model["vocab"]], kind="stable")
        # `_sources` is in the order of the merges. WordPiece has none, and its first ids are often placeholders.
        others = [index for index in range(len(self.tokens)) if index not in self._sources]
        return np.array([*self._sources, *sorted(others, key=lambda at: bool(PLACEHOLDER.fullmatch(self.tokens[at])))])

    def parts(self, token: int) -> tuple[int, ...]:
        """Return the two tokens that BPE joins into this one, if it does."""
        sources = self._sources.get(token)
        if not sources or len(sources) == 1:
            return sources[0] if sources else ()
        # No merge crosses the ends of a token that comes out whole, so any text builds it as it is built alone.
        symbols = self._letters(token)
        while len(symbols) > 2:
            options = [(self._merges[pair], at) for at, pair in enumerate(pairwise(symbols)) if pair in self._merges]
            if not options:
                return ()
            (_, result), at = min(options)
            symbols[at : at + 2] = [result]
        return tuple(symbols) if tuple(symbols) in self._merges else ()

    def spell(self, tokens: Iterable[int], kept: Iterable[int]) -> list[list[int]]:
        """Split each token into kept ones, as it is split at its position in a word. All ids are the old ones."""
        old_ids = sorted(index for index in kept if index < len(self.tokens))
        model = cut_model(self.model, {old: new for new, old in enumerate(old_ids)})
        if self.prefix or self.suffix:
            forms = dict.fromkeys([NEIGHBOUR, NEIGHBOUR + self.suffix, self.prefix + NEIGHBOUR + self.suffix])
            model["vocab"] |= {form: len(old_ids) + index for index, form in enumerate(forms)}
        if model["type"] == "WordPiece":
            model["max_input_chars_per_word"] = max(map(len, self.tokens)) + 1
        if model["type"] == "BPE":
            model["dropout"] = None
        split = Tokenizer.from_str(json.dumps({"model": model})).model.tokenize
        spellings = []
        for token in tokens:
            continues, word, ends = self._unmarked(self.tokens[token])
            if continues:
                word = NEIGHBOUR + word
            if self.suffix and not ends:
                word += NEIGHBOUR
            spellings.append([old_ids[piece.id] for piece in split(word) if piece.id < len(old_ids)])
        return spellings

    def _unmarked(self, token: str) -> tuple[bool, str, bool]:
        """Return whether a token is marked as continuing a word, its text, and whether it is marked as ending one."""
        continues = bool(self.prefix) and token.startswith(self.prefix) and token != self.prefix
        text = token.removeprefix(self.prefix) if continues else token
        ends = bool(self.suffix) and text.endswith(self.suffix) and text != self.suffix
        return continues, text.removesuffix(self.suffix) if ends else text, ends

    def _has_letters(self, token: str) -> bool:
        """Return whether a token has several characters, each of which is a token in the form for its position."""
        continues, text, ends = self._unmarked(token)
        if len(text) < 2:
            return False
        letters = [self.prefix + text[0] if continues else text[0], *(self.prefix + letter for letter in text[1:])]
        if ends:
            letters[-1] += self.suffix
        return all(letter in self.ids for letter in letters)

    def _letters(self, token: int) -> list[int]:
        letters, waiting = [], [token]
        while waiting:
            if (piece := waiting.pop()) in self._sources:
                waiting += reversed(self._sources[piece][0])
            else:
                letters.append(piece)
        return letters
