"""Cutting a tokenizer: how its subword model builds tokens, which tokens to keep, and the smaller tokenizer."""

import json
import re
import tempfile
from collections.abc import Iterable
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from prunelab.errors import InputError
from prunelab.files import Json, scratch_dir, write_json
from prunelab.models.tokenizer.serialised import (
    all_tokens,
    cut_model,
    differences,
    inserted_ids,
    merged,
    model_tokens,
    tokenizer_json,
    with_model,
)

BYTE = re.compile(r"<0x[0-9A-F]{2}>")
PLACEHOLDER = re.compile(r"[<\[]unused\d+[>\]]")
# A noncharacter, so no merge holds it. It stands in for the rest of a word.
NEIGHBOUR = "\U0010ffff"
KINDS = ("BPE", "WordPiece", "Unigram")
ROUNDS = 8
ZIPF_OFFSET = 100  # the commonest tokens are required, and so have no rank
# Saving leaves these out, at least where they were set after loading.
UNSAVED = (
    *("name_or_path", "padding_side", "truncation_side", "split_special_tokens", "clean_up_tokenization_spaces"),
    *("model_input_names", "english_spelling_normalizer"),
)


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
            pair = (self.ids[left], self.ids[right])
            result = self.ids[merged(model, left, right)]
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
        others.sort(key=lambda index: bool(PLACEHOLDER.fullmatch(self.tokens[index])))
        return np.array([*self._sources, *others])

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
        letters = [self.prefix + letter for letter in text]
        if not continues:
            letters[0] = text[0]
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


class Vocabulary:
    """The tokens of a tokenizer that can be cut. Their ids are 0..size-1, added tokens included."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        if getattr(tokenizer, "backend_tokenizer", None) is None:
            raise self._refusal("it has no `tokenizers` backend")
        try:
            self._description = tokenizer_json(tokenizer)
        except Exception as error:  # `tokenizers` raises no narrower class for a part that is written in Python
            raise self._refusal(f"it cannot be saved ({error})") from error
        model = self._description["model"]
        if model["type"] not in KINDS:
            raise self._refusal(f"it is a {model['type']} model, which has no smaller pieces to spell a word with")
        ids = all_tokens(self._description)
        self.size: int = len(ids)
        vocab = model["vocab"]
        has_gaps = isinstance(vocab, dict) and set(vocab.values()) != set(range(len(vocab)))
        if has_gaps or max(ids, default=-1) != self.size - 1:
            raise self._refusal("its ids have gaps")
        self._subwords = Subwords(model)
        added = [token["id"] for token in self._description["added_tokens"]]
        self._fixed = {*self._subwords.alphabet, *added, *tokenizer.all_special_ids, *inserted_ids(self._description)}
        if not self._fixed <= ids.keys():
            raise self._refusal("it inserts a special token that is not in its vocabulary")
        if len(self.required()) == self.size:
            raise self._refusal("it has only bytes, single characters and special tokens, which must all stay")

    def required(self, also: Iterable[int] = ()) -> set[int]:
        """Return the ids that must stay to spell any text, and `also`. An id that is no token, as -1, is ignored."""
        return self._with_parts([*self._fixed, *(int(token) for token in also if 0 <= token < self.size)], set())

    def choose(self, counts: np.ndarray, keep: int, also: Iterable[int] = ()) -> np.ndarray:
        """Return the sorted ids of `keep` tokens, or of the required ones if more. `counts[id]` is a frequency."""
        if len(counts) < self.size:
            raise ValueError(f"{len(counts)} counts for {self.size} tokens")
        required = self.required(also)
        optional = np.array([token for token in self._subwords.by_prior() if token not in required], dtype=np.int64)
        room = min(keep - len(required), len(optional))
        fill = self._by_merging if self._description["model"]["type"] == "BPE" else self._by_removing
        kept = fill(required, optional, np.asarray(counts, dtype=float), room) if room > 0 else required
        return np.array(sorted(kept), dtype=np.int64)

    def cut(self, kept: np.ndarray) -> Any:
        """Return a new tokenizer of the same class and settings, in which `kept[i]` has id i."""
        new_ids = self._new_ids(kept)
        expected = with_model(self._description, cut_model(self._description["model"], new_ids), new_ids)
        # A class builds its own backend from the files, and may fix some ids. Only loading it shows what users get.
        with tempfile.TemporaryDirectory(dir=scratch_dir()) as folder:
            self._tokenizer.save_pretrained(folder)
            write_json(Path(folder, "tokenizer.json"), expected)
            try:
                smaller = type(self._tokenizer).from_pretrained(folder)
            except Exception as error:  # each class fails in its own way
                raise self._refusal(f"its class does not load a smaller one ({error})") from error
        if changed := differences(expected, tokenizer_json(smaller)):
            raise self._refusal(f"its class loads a smaller one with another {' and '.join(changed)}")
        for name in UNSAVED:
            if hasattr(self._tokenizer, name):
                setattr(smaller, name, getattr(self._tokenizer, name))
        return smaller

    def pieces(self, kept: np.ndarray) -> list[list[int]]:
        """Return, for each old id, the new ids that spell it at its position in a word."""
        new_ids = self._new_ids(kept)
        removed = [token for token in range(self.size) if token not in new_ids]
        spellings = dict(zip(removed, self._subwords.spell(removed, new_ids), strict=True))
        return [[new_ids[piece] for piece in spellings.get(token, (token,))] for token in range(self.size)]

    def _by_merging(self, required: set[int], optional: np.ndarray, counts: np.ndarray, room: int) -> set[int]:
        """Add the commonest tokens, each with its parts."""
        kept, keep = set(required), len(required) + room
        order = optional[np.argsort(-counts[optional], kind="stable")].tolist()
        while len(kept) < keep:  # a token that did not fit with its parts may fit once some of them are in
            for token in order:
                missing = self._with_parts([token], kept)
                if len(kept) + len(missing) <= keep:
                    kept |= missing
                if len(kept) == keep:
                    break
        return kept

    def _by_removing(self, required: set[int], optional: np.ndarray, counts: np.ndarray, room: int) -> set[int]:
        """Remove the rarest tokens in rounds, by their counts and as much again by the tokenizer's own order.

        A removed token's uses pass to the pieces that now spell it. That keeps those that unseen words will need.
        """
        uses = counts.copy()
        zipf = 1 / (np.arange(len(optional)) + ZIPF_OFFSET)
        uses[optional] += max(1, counts[optional].sum()) * zipf / zipf.sum()
        # Where room is scarce, a word that was seen once must not displace a common one that was not.
        spared = (counts > 0) & (2 * np.count_nonzero(counts[optional]) <= room)
        for size in np.geomspace(len(optional), room, ROUNDS + 1)[1:].round().astype(int):
            best_first = np.lexsort((-uses[optional], ~spared[optional]))
            optional, removed = np.split(optional[best_first], [size])
            if size == room:
                break
            spellings = self._subwords.spell(removed, required.union(optional.tolist()))
            for token, pieces in zip(removed, spellings, strict=True):
                np.add.at(uses, pieces, uses[token])
        return required.union(optional.tolist())

    def _new_ids(self, kept: np.ndarray) -> dict[int, int]:
        ids = np.asarray(kept).tolist()
        if ids != sorted(self.required(ids)):
            raise ValueError("the kept ids must be sorted, and hold the required tokens and the parts of each token")
        return {old: new for new, old in enumerate(ids)}

    def _with_parts(self, tokens: list[int], known: set[int]) -> set[int]:
        """Return these tokens and all that they are built from, less the known ones."""
        needed: set[int] = set()
        waiting = list(tokens)
        while waiting:
            token = waiting.pop()
            if token not in known and token not in needed:
                needed.add(token)
                waiting += self._subwords.parts(token)
        return needed

    def _refusal(self, cause: str) -> InputError:
        name = type(self._tokenizer).__name__
        return InputError(f"The vocabulary of this {name} cannot be cut: {cause}. Leave the vocabulary whole.")
