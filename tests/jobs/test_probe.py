import json
from pathlib import Path

import pytest

import prunelab
from prunelab.report.jobs.items import read_items
from tests import tiny
from tests.processes import events


def test_a_sweep_asks_the_dense_model_once_and_stores_every_question(probe_spec):
    result = prunelab.run(probe_spec, method="wanda,magnitude", sparsity="0,0.6", max_open_drop="100%")
    run = prunelab.open_run()
    assert [(each["method"], each["sparsity"], each["items"]) for each in result["results"]] == [
        (method, sparsity, 10) for method in ("wanda", "magnitude") for sparsity in (0, 0.6)
    ]
    assert [each["label"] for each in events(run, "cell_started")].count("en, dense") == 1
    items = read_items(run)
    assert all((item.dense == item.pruned) == (item.sparsity == 0) for item in items)
    assert {(len(each.pruned.recovery.beams), len(each.pruned.recovery.samples)) for each in items} == {(5, 10)}
    assert (len(items), result["results"][0]["finding"], result["results"][0]["dissociation"]) == (
        40,
        "inconclusive",
        None,
    )
    assert (result["gate"]["verdict"], result["gate"]["passed"]) == ("undecided", False)


def test_the_blind_baseline_is_what_the_model_picks_when_the_file_has_no_passages(probe_spec):
    rows = [
        {"question": f"Who keeps lock {n}?", "answer": name, "options": ["Ada", "Ben", "Cy", "Dov"]}
        for n, name in enumerate(["Ada", "Ben", "Cy", "Dov"] * 2)
    ]
    Path("closed.jsonl").write_text("\n".join(map(json.dumps, rows)))
    Path("open.jsonl").write_text("\n".join(json.dumps(each | {"context": f"{each['answer']} does."}) for each in rows))
    (closed,) = prunelab.run(probe_spec, data="closed.jsonl", recovery=False)["results"]
    expected = {item.id: item for item in read_items(prunelab.open_run())}
    (found,) = prunelab.run(probe_spec, data="open.jsonl", recovery=False)["results"]
    for item in read_items(prunelab.open_run()):
        assert item.dense.blind.sums == pytest.approx(expected[item.id].dense.choice.sums, abs=1e-3)
        assert item.pruned.blind.sums == pytest.approx(expected[item.id].pruned.choice.sums, abs=1e-3)
    assert found["blind"] == {"dense": closed["dense"]["choice"], "pruned": closed["pruned"]["choice"]}
    assert closed["blind"] == {"dense": None, "pruned": None}


def test_a_question_that_is_repeated_counts_once(probe_spec):
    rows = ["Who rang?,Ada", "who  RANG?,Ada", "Who left?,Ben", "Who stayed?,Cy"] * 20
    Path("quiz.csv").write_text("\n".join(["question,answer", *rows]))
    result = prunelab.run(probe_spec, data="quiz.csv", recovery=False)
    assert result["results"][0]["items"] == 3
    assert "77 of the questions repeat another one, and are left out." in result["notes"]


def test_an_exported_model_probes_like_one_pruned_on_the_spot(probe_spec, prune_spec):
    prunelab.run(prune_spec, method="wanda", out="out")
    prunelab.run(probe_spec, recovery=False)
    on_the_spot = read_items(prunelab.open_run())
    result = prunelab.run(probe_spec, method=[], sparsity=[], pruned="out", recovery=False)
    assert [each.pruned for each in read_items(prunelab.open_run())] == [each.pruned for each in on_the_spot]
    assert (result["results"][0]["method"], result["results"][0]["sparsity"], result["results"][0]["recovery"]) == (
        "wanda",
        0.5,
        None,
    )


def test_another_family_languages_own_prompts_and_a_passage_too_long(probe_spec):
    tiny.language_model("bloom").save(Path("other"))
    rows = [{"question": f"Frage {n}?", "answer": f"Wort{n}", "language": "German"} for n in range(4)]
    rows += [
        {
            "context": "Rain. " * length,
            "question": "What?",
            "answer": "Rain",
            "options": ["a1", "b1", "c1"],
            "lang": "en",
        }
        for length in (2, 900)
    ]
    Path("mine.jsonl").write_text("\n".join(map(json.dumps, rows)))
    prompts = {"de": {"reply": 'Die Antwort ist "'}}
    result = prunelab.run(
        probe_spec, method=[], sparsity=[], pruned="other", data="mine.jsonl", prompts=prompts, beams=2, samples=2
    )
    assert [(each["language"], each["items"], each["too_long"]) for each in result["results"]] == [
        ("de", 4, 0),
        ("en", 1, 1),
    ]
    assert [item.dense.prompt.endswith('Die Antwort ist "') for item in read_items(prunelab.open_run())] == [
        True
    ] * 4 + [False]
    assert any("cannot be branched" in note for note in result["notes"])


def test_auto_needs_passages_that_are_not_probed(probe_spec):
    with pytest.raises(prunelab.InputError, match="Every passage is probed"):
        prunelab.run(probe_spec, method="auto", limit=None)


def test_the_example_never_comes_from_the_questions_own_passage():
    from prunelab.data.questions.probe import load_sources
    from prunelab.evaluate.questions.items import make_items
    from prunelab.probe.suites.questions import examples_for

    (questions,) = load_sources(["builtin"]).questions
    items = make_items(questions, None, 0)
    assert all(
        example.passage != item.question.passage
        for example, item in zip(examples_for(questions.questions, items, 0), items, strict=True)
    )


CHORES = [f"Explain why crew {n} repaints the north pier every spring." for n in range(12)]


def test_prompts_that_are_probed_do_not_calibrate_the_pruning(probe_spec):
    others = [f"Cargo list {n}: rope, tar, forty barrels of herring and a crate of lamps." for n in range(12)]
    for name, lines in (("asked", CHORES), ("others", others), ("mixed", [*map(str.upper, CHORES), *others])):
        Path(f"{name}.jsonl").write_text("\n".join(json.dumps({"text": each}) for each in lines))
    spec = probe_spec | {"data": "asked.jsonl", "limit": None, "window": 32}
    clean, mixed = (prunelab.run(spec, calibration=f"{name}.jsonl") for name in ("others", "mixed"))
    calibrations = [prunelab.open_run(each["run"]).provenance["inputs"]["calibration text"] for each in (clean, mixed)]
    assert calibrations[0]["fingerprint"] == calibrations[1]["fingerprint"]
    with pytest.raises(prunelab.InputError, match="calibrat"):
        prunelab.run(spec, calibration="asked.jsonl")


def test_prompts_that_calibrated_an_export_are_not_probed(probe_spec, prune_spec):
    Path("notes.txt").write_text("\n".join(CHORES * 3))
    prunelab.run(prune_spec, method="wanda", calibration="notes.txt", calibration_samples=100, out="out")
    Path("asked.txt").write_text("\n".join([*CHORES[:4], "Name a fish that lives in very cold water."]))
    result = prunelab.run(probe_spec, method=[], sparsity=[], pruned="out", data="asked.txt")
    assert result["results"][0]["items"] == 1
    assert "4 prompts are left out, since they calibrated the pruning." in result["notes"]
