"""The attention shapes, waits and cache use of the preset illusion-paper on the second device.

python -m tests.on_device.shapes DATA_FOLDER

The model is tiny and random, so it seldom stops by itself. Each token is therefore given a chance to stop it.
"""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import prunelab
from prunelab.data.questions import load_questions
from prunelab.data.text import BUILT_IN_TEXT
from prunelab.models.random_weights import random_decoder, trained_tokenizer
from prunelab.probe.backends import in_process
from prunelab.probe.backends.branching import BranchingReader
from tests.on_device.device import card, stand_in

TYDIQA = ("english", "swahili", "bengali", "telugu")
DECODER = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 8, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 1, "num_key_value_heads": 1}
VOCABULARY = 4000
STOP_EVERY = 6  # of the vocabulary's tokens


def measured(monkeypatch, data, **changes):
    """It writes its model into the working folder."""
    files = [data / f"tydiqa/tydiqa-goldp-dev-{name}.json" for name in TYDIQA]
    files += [data / f"xquad/xquad.{code}.json" for code in ("de", "zh")]
    passages = "\n".join(passages_in(path) for path in files)
    tokenizer = trained_tokenizer(BUILT_IN_TEXT.read_text(encoding="utf-8") + passages, VOCABULARY)
    random_decoder(DECODER | HEADS | {"vocab_size": VOCABULARY}, tokenizer).save(Path("model"))
    monkeypatch.setattr(in_process, "stop_tokens", lambda *_: range(0, VOCABULARY, STOP_EVERY))
    passes, forward = [], BranchingReader._forward

    def counted(reader, tokens, keep=None):
        cache = reader.cache
        passes.append((keep is None, card.waits.total(), cache.used.sum(), cache.rows * cache.slots, len(tokens.token)))
        return forward(reader, tokens, keep)

    monkeypatch.setattr(BranchingReader, "_forward", counted)
    text = {"calibration": data / "text/c4-sample.txt", "calibration_samples": 8}
    prunelab.run("illusion-paper", model="model", data=list(map(str, files)), **text | changes)
    decodes, waits, used, slots, tokens = np.array(passes).T
    in_a_row = (decodes[1:] & decodes[:-1]).astype(bool)
    waited, counts = np.unique(np.diff(waits)[in_a_row], return_counts=True)
    return {
        "attention shapes": len(card.attention_shapes),
        "passes": len(passes),
        "waits a decoding pass": int(waited[counts.argmax()]),
        "slots in use, by token": float(np.average(used / slots, weights=tokens)),
        "slots in use, by pass": float(np.mean(used / slots)),
        "most slots": int(slots.max()),
    }


def passages_in(path):
    return "\n".join(dict.fromkeys(each.passage for each in load_questions([str(path)])[0].questions[:150]))


if __name__ == "__main__":
    given = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setitem(os.environ, "PRUNELAB_RUNS", f"{folder}/runs")
        stand_in(patch)
        print(measured(patch, given))
