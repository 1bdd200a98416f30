"""The copies of few conversations that method auto's refit also reads."""

import pytest
import torch

from prunelab.calibration.augmentation import augmented, copies_for
from prunelab.calibration.batches import Calibration
from tests import tiny


def conversations(count, seed=0):
    """Each opens with the same template, says its own tokens twice, and is padded."""
    own = tiny.tokens(count, 12, seed)
    tokens = torch.cat([torch.arange(300, 310).expand(count, -1), own, own, torch.zeros(count, 3).long()], 1)
    return Calibration(tokens, lengths=torch.full((count,), 34), is_answer=(torch.arange(37) > 30).expand(count, -1))


@pytest.mark.parametrize("seed", range(3))
def test_a_copy_swaps_words_alike_everywhere_and_keeps_the_template(seed):
    tokenizer, given = tiny.tokenizer(), conversations(16, seed)
    more = augmented(given, copies_for(given), tokenizer, seed)
    sources = given.inputs.repeat_interleave(3, 0)
    changed = more.inputs != sources
    assert not changed[::3].any()
    assert changed.any(1).sum() > 24
    assert not changed[:, :10].any()
    assert not changed[:, 34:].any()
    assert torch.equal(more.inputs[:, 10:22], more.inputs[:, 22:34])
    assert (more.lengths.shape, more.is_answer.shape) == ((48,), (48, 37))
    for old, new in zip(sources[changed].tolist(), more.inputs[changed].tolist(), strict=True):
        old, new = tokenizer.decode([old]), tokenizer.decode([new])
        assert (new.strip().isalnum(), new[0] == " ", new.strip()[0].isupper()) == (
            True,
            old[0] == " ",
            old.strip()[0].isupper(),
        )


def test_only_few_conversations_are_copied():
    assert [copies_for(conversations(count)) for count in (1, 2, 23, 24, 47, 48)] == [0, 2, 2, 1, 1, 0]
    assert copies_for(Calibration(tiny.tokens(4))) == 0
