import json
from pathlib import Path

import pytest

import prunelab
from prunelab.report.items import read_items
from tests import tiny
from tests.jobs.reports import assert_warnings_lead_the_report
from tests.processes import events


def test_a_sweep_asks_the_dense_model_once_and_stores_every_question(probe_spec):
    result = prunelab.run(probe_spec, method="wanda,magnitude", sparsity="0,0.6", max_open_drop=1)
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
    assert result["warnings"] == ["--max-open-drop 1 allows 100 points. For one point, write 1%."]
    assert_warnings_lead_the_report(result)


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
    from prunelab.data.questions import load_questions
    from prunelab.probe.suites.items import make_items
    from prunelab.probe.suites.sets import examples_for

    (questions,) = load_questions(["builtin"])
    items = make_items(questions, None, 0)
    assert all(
        example.passage != item.question.passage
        for example, item in zip(examples_for(questions.questions, items, 0), items, strict=True)
    )
