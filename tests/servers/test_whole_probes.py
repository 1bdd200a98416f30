"""Whole runs, with a file or a URL as the pruned model."""

import json
from pathlib import Path

import pytest
from rich.console import Console

import prunelab
from prunelab.data.overlap import phrase_marks
from prunelab.report.compare import compare_runs
from prunelab.report.formats import REPORT_FORMATS, write_report
from prunelab.report.jobs.items import read_items, read_rows
from prunelab.seen_data import without_seen_data
from prunelab_tui.screens.items import items_of
from tests import tiny
from tests.gguf_files import needs_llama_cpp, tiny_gguf
from tests.servers.stand_ins import KEY, chat_only, listening, users_llama_server, vllm

pytestmark = pytest.mark.slow


@pytest.fixture
def spec(llama):
    Path("prompts.txt").write_text("Write about bees.\nWhy is salt white?\nName two rivers.")
    Path("sums.jsonl").write_text(json.dumps({"question": "What is 6 and 6?", "answer": "Twice 6.\n#### 12"}))
    sizes = {"limit": 3, "max_new_tokens": 4}
    return {"kind": "probe", "model": llama, "data": ["builtin", "sums.jsonl", "prompts.txt"], "device": "cpu"} | sizes


@needs_llama_cpp
def test_a_gguf_file_gives_the_figures_of_the_folder_that_it_was_made_from(spec):
    (other := tiny.language_model(seed=1)).save(Path("other"))
    result = prunelab.run(spec, pruned=["other", tiny_gguf(other, Path("other.gguf"))], samples=2, beams=2)
    *_, folder, file = result["results"]
    assert (file["label"], file["method"], file["not_measured"]) == ("other.gguf", "gguf", [])
    for key in ("kl", "kl_p99", "same_top", "same_reply", "first_divergence"):
        assert file["divergence"][key] == pytest.approx(folder["divergence"][key], rel=0.01)
    items = read_items(prunelab.open_run())
    for ours, theirs in zip(
        *([each.pruned for each in items if each.label == name] for name in ("other", "other.gguf")), strict=True
    ):
        assert (theirs.open, theirs.prompted) == (ours.open, ours.prompted)
        assert theirs.choice.sums == pytest.approx(ours.choice.sums, abs=0.05)
    recovery = result["results"][1]["recovery"]
    assert (recovery["pruned"]["top_beam"]["rate"], recovery["pruned"]["any_sample"]["total"]) == (None, 3)
    assert "other.gguf cannot give these, so they are left empty: beam search." in result["notes"]


@needs_llama_cpp
def test_a_gguf_file_with_the_same_weights_but_another_template_fails_the_gate(spec):
    Path("prompts.txt").write_text("\n".join(f"Count to {n}." for n in range(10)))
    model = tiny.language_model(num_hidden_layers=4)
    good = tiny_gguf(model, Path("good.gguf"))
    model.tokenizer = tiny.tokenizer("{{ messages[-1].content }}")
    files = [good, tiny_gguf(model, Path("bare.gguf"))]
    result = prunelab.run(spec, pruned=files, data="prompts.txt", limit=None, max_new_tokens=2, max_kl=0.05)
    assert [each["divergence"]["kl"] < 1e-3 for each in result["results"]] == [True, True]
    (failure,) = result["gate"]["failures"]
    assert (result["gate"]["verdict"], "bare.gguf: its chat template writes" in failure) == ("missed", True)


@needs_llama_cpp
def test_prompts_that_calibrated_a_gguf_export_are_left_out(spec):
    file = tiny_gguf(tiny.language_model(num_hidden_layers=4), Path("mine.gguf"))
    record = without_seen_data({"run": "earlier", "calibration_passages": sorted(phrase_marks("Why is salt white?"))})
    Path("mine.gguf.prunelab.json").write_text(json.dumps(record))
    prunelab.run(spec, pruned=file, data="prompts.txt")
    asked = {row.messages[0]["content"] for row in read_rows(prunelab.open_run())}
    assert asked == {"Write about bees.", "Name two rivers."}


@needs_llama_cpp
def test_the_key_of_a_real_server_reaches_no_file(spec, runs, monkeypatch):
    with users_llama_server(tiny_gguf(tiny.language_model(num_hidden_layers=4), Path("same.gguf"))) as url:
        with pytest.raises(prunelab.InputError, match="PRUNELAB_API_KEY"):
            prunelab.run(spec, pruned=url)
        monkeypatch.setenv("PRUNELAB_API_KEY", KEY)
        (found,) = prunelab.run(spec, pruned=url, data="prompts.txt")["results"]
    assert (found["divergence"]["kl"] < 1e-3, found["divergence"]["same_reply"]) == (True, 1)
    assert [path for path in runs.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()] == []
    with pytest.raises(prunelab.InputError, match="user or password") as error:
        prunelab.load_spec(spec, pruned="http://me:secret@localhost:1/v1")
    assert "secret" not in str(error.value)


def test_what_other_servers_cannot_measure_is_named_and_left_empty(spec):
    with listening(chat_only()) as chat, listening(vllm(tiny.language_model(seed=1), context=1000)) as short_lists:
        result = prunelab.run(
            spec, pruned=[chat.url, short_lists.url], max_dissociation="100%", max_kl=100, recovery=False
        )
    text_only, scored, *_, replies, listed = result["results"]
    assert (text_only["pruned"]["choice"], text_only["dissociation"], scored["not_measured"]) == (None, None, [])
    assert (replies["not_measured"], listed["not_measured"]) == (["kl", "same_top"], ["kl"])
    assert listed["divergence"]["kl_at_least"] > 0
    assert sum("KL divergence cannot be measured" in each for each in result["gate"]["failures"]) == 2
    assert any("left empty: choice among options" in note for note in result["notes"])
    run = prunelab.open_run()
    assert all(
        path.stat().st_size for form in set(REPORT_FORMATS) - {"pdf", "png"} for path in write_report(run, form=form)
    )
    with (console := Console()).capture() as shown:
        console.print(*(item.full() for item in items_of(run)[0] if item.model == text_only["label"]))
    assert "Paris" in shown.get()
    assert {each.b - each.a for each in compare_runs(run, run).differences} == {0}
