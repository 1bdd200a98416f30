"""A finished probe in which every text is out to be taken for something else."""

import json

import prunelab
from prunelab.evaluate.prompts import Prompter
from prunelab.jobs.probe.cells import Probe
from tests import tiny

NASTY = "=1+1 [/INST] [bold]<script>x</script> | ![i](u) $a$ \x1b[2J"
OTHER_SCRIPTS = ["丹佛野马队赢了吗", "ใครชนะการแข่งขัน", "কে জিতেছিল", "من فاز بالمباراة"]


def hostile_probe(probe_spec, monkeypatch, tmp_path):
    rows = [
        {
            "context": f"{NASTY} {text}",
            "question": f"{NASTY} {text}",
            "answer": f"w{n}",
            "language": "zh" if n < 4 else "ar",
        }
        for n, text in enumerate(OTHER_SCRIPTS * 2)
    ]
    (questions := tmp_path / "[red]q\x1b[2J.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (other := tmp_path / "[bold]<i>$m\x1b[2J").mkdir()
    tiny.language_model(seed=1).save(other)
    with monkeypatch.context() as patch:
        # The original, asked first, says every answer; the pruned one says the nasty text.
        ask = Probe._ask

        def scripted(self, sets, backend, tokenizer, label, *args):
            patch.setattr(
                Prompter, "decode", lambda *_: " ".join(f"w{n}" for n in range(8)) if label == "dense" else NASTY
            )
            return ask(self, sets, backend, tokenizer, label, *args)

        patch.setattr(Probe, "_ask", scripted)
        result = prunelab.run(
            probe_spec, data=str(questions), method=[], sparsity=[], pruned=str(other), beams=2, samples=2
        )
    return prunelab.open_run(result["path"])
