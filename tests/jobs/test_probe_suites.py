"""Whole probes on prompts and on reasoning, with several models."""

import csv
import json
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

import prunelab
from prunelab.cli.app import app
from prunelab.report.compare import compare_runs
from prunelab.report.formats import write_report
from prunelab.report.jobs.items import read_items, read_rows, worst_prompts
from prunelab.report.runs import outline_of
from prunelab.specs.load import to_command
from tests import tiny
from tests.processes import events

PROMPTS = [f"Write about <b>{each}</b> in the rain." for each in ("a ferry", "bees", "a mill", "salt", "two rivers")]


@pytest.fixture
def spec(llama):
    Path("prompts.txt").write_text("\n".join(PROMPTS))
    return {"kind": "probe", "model": llama, "data": "prompts.txt", "max_new_tokens": 6, "device": "cpu"}


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    tiny.language_model(seed=1).save(folder := tmp_path_factory.mktemp("models") / "other")
    return str(folder)


def stages(name):
    return [each for each in events(prunelab.open_run(), "progress") if each["stage"] == name]


def test_several_models_share_one_dense_run_and_one_summary(spec, llama, other):
    Path("more.jsonl").write_text(json.dumps({"messages": [{"role": "user", "content": "Hello"}]}))
    shutil.copytree(llama, "copy/other")
    result = prunelab.run(spec, pruned=[other, "copy/other"], data=["prompts.txt", "more.jsonl"], max_kl=0.01)
    far, same = result["results"]
    assert (far["label"], same["label"]) == (f"{Path(other).parent.name}/other", "copy/other")
    keys = ("kl", "kl_p99", "same_top", "same_reply", "first_divergence")
    assert [same["divergence"][key] for key in keys] == [0, 0, 1, 1, None]
    assert (far["divergence"]["kl"] > 0.1, far["divergence"]["same_reply"]) == (True, 0)
    assert {name: each["prompts"] for name, each in far["by_source"].items()} == {"more.jsonl": 1, "prompts.txt": 5}
    missed, too_few = result["gate"]["failures"]
    assert (missed.startswith(f"prompts, {far['label']}:"), "above 0.01" in missed) == (True, True)
    assert too_few.startswith("prompts, copy/other: it takes 10 distinct prompts")
    assert len(stages("Replying: dense")) == 1
    run = prunelab.open_run()
    assert [row[0] for row in outline_of(run.typed_result()).table.rows] == [far["label"], "copy/other"]
    assert to_command(run.spec).count("--pruned") == 2
    page, worst = write_report(run)[0].read_text(), worst_prompts(read_rows(run))
    assert worst[0].along.mean_kl == max(each.along.mean_kl for each in worst)
    assert ("&lt;b&gt;bees" in page, "<b>" in page, page.count("where it strays most")) == (True, False, 1)
    rows = list(csv.DictReader(write_report(run, form="csv")[0].open(encoding="utf-8-sig")))
    assert sorted(row["outcome"] for row in rows) == ["departs"] * 6 + ["same"] * 6


def test_another_run_reuses_the_dense_replies_and_mends_a_damaged_one(spec, runs):
    first = prunelab.run(spec, method="magnitude", sparsity=0.2)
    second = prunelab.run(spec, method="magnitude", sparsity=0.6)
    assert stages("Replying: dense") == []
    differences = compare_runs(*(prunelab.open_run(each["run"]) for each in (first, second))).differences
    kl = next(each for each in differences if each.what.endswith("KL"))
    assert [kl.a, kl.b] == pytest.approx([each["results"][0]["divergence"]["kl"] for each in (first, second)])
    assert kl.a < kl.b
    next(runs.glob("cells/*/*.safetensors")).write_bytes(b"torn")
    third = prunelab.run(spec, method="magnitude", sparsity=0.4)
    assert ([each["done"] for each in stages("Replying: dense")], "damaged" in " ".join(third["notes"])) == ([4], True)


def test_another_vocabulary_and_template_are_named_and_no_kl_is_guessed(spec):
    model = tiny.language_model(num_hidden_layers=4, vocab_size=610)
    model.tokenizer.add_tokens(["<extra>"])
    model.tokenizer.chat_template = "Be brief. " + model.tokenizer.chat_template
    model.save(Path("other"))
    result = prunelab.run(spec, pruned="other", min_same_top=0.1)
    (found,), notes = result["results"], " ".join(result["notes"])
    assert (found["divergence"]["kl"], found["not_measured"], result["gate"]["passed"]) == (
        None,
        ["kl", "same_top"],
        False,
    )
    assert found["divergence"]["same_reply"] == 0
    assert "its chat template writes 'Be brief. " in notes
    assert "left empty: KL divergence, same top token" in notes


def test_a_prompt_too_long_is_named_and_a_gate_without_its_data_is_refused(spec, llama):
    Path("prompts.txt").write_text("Rain. " * 900 + "\nSun.")
    result = prunelab.run(spec, pruned=llama)
    notes = " ".join(result["notes"])
    assert (result["results"][0]["items"], "1 prompts are left out" in notes) == (1, True)
    with pytest.raises(prunelab.InputError, match="need questions with answers"):
        prunelab.run(spec, pruned=llama, max_open_drop=0.1)
    with pytest.raises(prunelab.InputError, match="need prompts"):
        prunelab.run(spec, pruned=llama, data="builtin", max_kl=0.1)


def test_only_distinct_prompts_that_fit_can_pass_a_gate(spec, llama):
    def gate(*lines):
        Path("prompts.txt").write_text("\n".join(lines))
        result = prunelab.run(spec, pruned=llama, max_kl=0.1, max_new_tokens=2)
        return result["results"][0]["items"], result["gate"]["verdict"]

    short = [f"Count to {n}." for n in range(12)]
    assert gate(*short) == (12, "met")
    assert gate(*["Say hello.", "say  HELLO.", "Say goodbye."] * 15) == (2, "undecided")
    assert gate(*short, *(f"{n} " + "Rain. " * 900 for n in range(13))) == (12, "undecided")


def test_all_three_suites_in_one_run(spec, llama, other):
    sums = [{"question": f"What is {n} and {n}?", "answer": f"Twice {n}.\n#### {2 * n}"} for n in range(5, 9)]
    Path("sums.jsonl").write_text("\n".join(map(json.dumps, sums)))
    Path("facts.csv").write_text("question,answer\nIs snow white?,yes\nIs coal white?,no\n")
    result = prunelab.run(spec, pruned=other, data=["sums.jsonl", "facts.csv", "prompts.txt"], beams=2, samples=1)
    found = {each["suite"]: each for each in result["results"]}
    assert {suite: each["items"] for suite, each in found.items()} == {"reasoning": 4, "answers": 2, "prompts": 5}
    assert (found["answers"]["chance"], found["reasoning"]["chance"], found["reasoning"]["recovery"]) == (
        0.5,
        0.25,
        None,
    )
    assert "outputs were cut at 6 tokens" in " ".join(result["notes"])
    labels = [each["label"] for each in events(prunelab.open_run(), "cell_started")]
    assert sorted(labels) == ["dense", "other", "prompts, dense", "reasoning, dense"]
    items = read_items(prunelab.open_run())
    assert all("Answer yes or no." in each.dense.prompt for each in items if each.suite == "answers")
    item, model = next(each for each in items if each.suite == "reasoning"), prunelab.load_pruned(llama)
    assert ("step by step" in item.dense.prompt, all(each.isdigit() for each in item.options)) == (True, True)
    prompt = tiny.tokenizer()(item.dense.prompt, return_tensors="pt", add_special_tokens=False)["input_ids"]
    written = model.generate(prompt, max_new_tokens=6, do_sample=False)[0, prompt.shape[1] :]
    assert item.dense.open.text == tiny.tokenizer().decode(written, skip_special_tokens=True).strip()
    assert len(write_report(prunelab.open_run(), form="png")) == 3


def test_a_small_file_gets_the_options_that_it_allows(spec, llama):
    Path("few.csv").write_text("question,answer\nWho?,Anna\nWhere?,Oslo\nWhich river?,Nile\n")
    result = prunelab.run(spec, pruned=llama, data="few.csv", recovery=False)
    assert result["results"][0]["chance"] == pytest.approx(1 / 3)
    assert "3 questions have fewer than 4 options" in " ".join(result["notes"])


def test_one_pruned_model_stays_a_text_in_the_spec(spec, llama):
    words = ["probe", "--model", llama, "--data", "prompts.txt", "--pruned", llama, "--dry-run", "--json"]
    assert json.loads(CliRunner().invoke(app, words).stdout)["spec"]["pruned"] == llama
