"""Augmenting a few conversations with copies in which words are swapped, alike in passage, question and answer.

A refit on few passages sees few words, and then fails to copy others into its answers.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from prunelab.calibration.batches import Calibration

ENOUGH_ROWS, MAX_COPIES = 48, 2
SWAPPED_SHARE = 0.5  # of a conversation's content words
COMMON_SHARE = 0.25  # A word in a larger share of the conversations is grammar or template, and stays.
RANK_SPREAD, RANK_OFFSET = 0.7, 30  # A replacement is about as common: its rank is a log-normal factor away.


def copies_for(calibration: Calibration) -> int:
    """Return how many copies to add to each conversation."""
    rows = len(calibration.inputs)
    if calibration.is_answer is None or rows < 2:  # One conversation's words cannot be told from its template's.
        return 0
    return min(MAX_COPIES, (ENOUGH_ROWS - 1) // rows)


def augmented(calibration: Calibration, copies: int, tokenizer: Any, seed: int) -> Calibration:
    """Return each conversation followed by its copies."""
    rows, similar = calibration.token_rows(), _similar_tokens(tokenizer)
    generator = np.random.default_rng(seed)
    is_content = torch.cat([row.unique() for row in rows]).bincount() <= max(1, COMMON_SHARE * len(rows))
    repeated = calibration.selected(torch.arange(len(rows)).repeat_interleave(1 + copies))
    for index, row in enumerate(repeated.token_rows()):
        if index % (1 + copies):
            row.copy_(_swapped(row, is_content, similar, generator))
    return repeated


def _similar_tokens(tokenizer: Any) -> dict[int, list[int]]:
    """Map each word or word piece to all those with its spacing, case and script. Ids run from common to rare."""
    by_form: dict[tuple[int, ...], list[int]] = {}
    similar = {}
    for token, name in enumerate(tokenizer.convert_ids_to_tokens(range(len(tokenizer)))):
        text = tokenizer.decode([token]) if name else ""
        if (word := text.strip()).isalnum():
            begins_word = text != word or name.startswith("▁")  # SentencePiece drops a first space in decoding.
            form = (begins_word, word[0].isupper(), word[0].isdigit(), ord(max(word)) >> 7)
            similar[token] = by_form.setdefault(form, [])
            similar[token].append(token)
    return similar


def _swapped(row: Tensor, is_content: Tensor, similar: dict[int, list[int]], generator: np.random.Generator) -> Tensor:
    swapped = row.clone()
    for token in row.unique().tolist():
        if token in similar and is_content[token] and generator.random() < SWAPPED_SHARE:
            rank = (similar[token].index(token) + RANK_OFFSET) * generator.lognormal(sigma=RANK_SPREAD) - RANK_OFFSET
            swapped[row == token] = similar[token][max(0, int(rank)) % len(similar[token])]
    return swapped
