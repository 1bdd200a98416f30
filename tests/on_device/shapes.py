"""The attention shapes, waits and cache use of the preset illusion-paper on the second device.

python -m tests.on_device.shapes DATA_FOLDER

The model is tiny and random, and its tokenizer is trained on the passages. It would never stop by itself, so every
sixth token of the vocabulary is made a stop.
"""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import prunelab
from prunelab.data.questions.probe import load_sources
from prunelab.data.text.windows import BUILT_IN_TEXT
from prunelab.probe.backends import in_process
from prunelab.probe.backends.readers import BranchingReader
from prunelab.selfcheck.models import random_decoder, trained_tokenizer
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
    passes, forward, read = [], BranchingReader._forward, BranchingReader.read
    last = {"waits": 0}

    def begun(*args):
        last["waits"] = card.waits.total()
        return read(*args)

    def counted(reader, tokens, keep=None):
        cache, waits = reader.cache, card.waits.total()
        passes.append((waits - last["waits"], cache.used.sum() / (cache.rows * cache.slots), len(tokens.token)))
        last["waits"] = waits
        return forward(reader, tokens, keep)

    monkeypatch.setattr(BranchingReader, "read", begun)
    monkeypatch.setattr(BranchingReader, "_forward", counted)
    text = {"calibration": data / "text/c4-sample.txt", "calibration_samples": 8}
    prunelab.run("illusion-paper", model="model", data=list(map(str, files)), **text | changes)
    waits, in_use, tokens = np.array(passes).T
    return {
        "attention shapes": len(card.attention_shapes),
        "passes": len(passes),
        "most waits in a pass": int(waits.max()),
        "slots in use, by token": float(np.average(in_use, weights=tokens)),
        "slots in use, by pass": float(np.mean(in_use)),
    }


def passages_in(path):
    return "\n".join(dict.fromkeys(each.passage for each in load_sources([str(path)]).questions[0].questions[:150]))


if __name__ == "__main__":
    given = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setitem(os.environ, "PRUNELAB_RUNS", f"{folder}/runs")
        stand_in(patch)
        print(measured(patch, given))
