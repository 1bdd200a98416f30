"""More conversations from few: copies in which words are swapped for others, alike in passage, question and answer.

A refit on few passages sees few words, and then fails to copy others into its answers.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prunelab.calibration.batches import Calibration

ENOUGH_ROWS, MOST_COPIES = 48, 2
SWAPPED = 0.5  # of a conversation's own words
COMMON = 0.25  # a word in a larger share of the conversations is grammar or template, and stays
RANK_SPREAD, RANK_OFFSET = 0.7, 30  # a stand-in is about as common: its rank is a log-normal factor away


def copies_for(calibration: Calibration) -> int:
    """None for plain text, nor for one conversation, whose words cannot be told from its template's."""
    rows = len(calibration.inputs)
    return 0 if calibration.is_answer is None or rows < 2 else min(MOST_COPIES, (ENOUGH_ROWS - 1) // rows)


def varied(calibration: Calibration, copies: int, tokenizer: Any, seed: int) -> Calibration:
    """Each conversation, and then its copies."""
    assert calibration.lengths is not None
    assert calibration.is_answer is not None
    rows, alike, generator = calibration.token_rows(), _alike_tokens(tokenizer), np.random.default_rng(seed)
    is_own = torch.cat([row.unique() for row in rows]).bincount() <= max(1, COMMON * len(rows))
    tokens = calibration.inputs.repeat_interleave(1 + copies, 0)
    for place in range(len(tokens)):
        if place % (1 + copies):
            row = rows[place // (1 + copies)]
            tokens[place, : len(row)] = _swapped(row, is_own, alike, generator)
    lengths, is_answer = (
        each.repeat_interleave(1 + copies, 0) for each in (calibration.lengths, calibration.is_answer)
    )
    return replace(calibration, inputs=tokens, lengths=lengths, is_answer=is_answer)


def _alike_tokens(tokenizer: Any) -> dict[int, list[int]]:
    """For each word or piece of one, all of its form: its spacing, case and script. Ids run from common to rare."""
    by_form, alike = dict[tuple[int, ...], list[int]](), {}
    for token, name in enumerate(tokenizer.convert_ids_to_tokens(range(len(tokenizer)))):
        text = tokenizer.decode([token]) if name else ""
        if (word := text.strip()).isalnum():
            begins_word = text != word or name.startswith("▁")  # SentencePiece drops a first space in decoding
            form = (begins_word, word[0].isupper(), word[0].isdigit(), ord(max(word)) >> 7)
            alike[token] = by_form.setdefault(form, [])
            alike[token].append(token)
    return alike


def _swapped(row: Tensor, is_own: Tensor, alike: dict[int, list[int]], generator: np.random.Generator) -> Tensor:
    swapped = row.clone()
    for token in row.unique().tolist():
        if token in alike and is_own[token] and generator.random() < SWAPPED:
            rank = (alike[token].index(token) + RANK_OFFSET) * generator.lognormal(sigma=RANK_SPREAD) - RANK_OFFSET
            swapped[row == token] = alike[token][max(0, int(rank)) % len(alike[token])]
    return swapped
