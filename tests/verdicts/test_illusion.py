import pytest

from prunelab.data.questions import Question
from prunelab.probe.suites.items import Item
from prunelab.probe.suites.sets import item_row
from prunelab.results.probe import Record, Subject
from prunelab.verdicts.illusion import classify, diagnose, gate


def record(said, picked, rank=3):
    marks = {"right": said, "exact": said, "f1": float(said), "cut": False, "says_distractor": False}
    ranks = dict.fromkeys(("first_rank", "parting_rank", "worst_rank"), rank)
    gold = ranks | {"first_token": "\ufffd", "first_probability": 0.1, "log_probability": -2.0}
    picks = {"right": picked, "text": "", "prompt": "", "scores": [], "sums": []}
    return Record(id="", prompt="", open=marks | {"text": ""}, prompted=picks, choice=picks, gold=gold)


def result(kept=0, choice_only=0, open_only=0, lost=0, missed=0):
    right = record(True, True, 1)
    after = [right] * kept + [record(False, True)] * choice_only + [record(True, False)] * open_only
    pairs = [(right, each) for each in after + [record(False, False, 500)] * lost] + [
        (record(False, False),) * 2
    ] * missed
    subject = Subject(language="en", label="test", method="wanda", sparsity=0.5)
    items = [Item(Question(str(n), f"passage {n}", "?", ("a",)), ("a", "b", "c", "d"), 0) for n in range(len(pairs))]
    return diagnose(
        [item_row(subject, item, a, b, *classify(a, b, 10)) for item, (a, b) in zip(items, pairs, strict=True)]
    )


def test_the_counts_and_rates_by_hand():
    got = result(kept=50, choice_only=30, open_only=10, lost=10, missed=25)
    assert (got.paired, got.dissociation, got.guessing_dissociation) == (100, 0.3, 0.1)
    assert (got.dense.open, got.pruned.open, got.pruned.choice) == (0.8, 0.48, 0.64)
    assert got.delta_pr.mean == pytest.approx(0.32 - 0.16)
    assert (got.demoted, got.erased, got.finding) == (30, 10, "illusion")
    assert got.ranks["choice_only"].pruned.histogram["3-5"] == 30
    assert got.first_token_uninformative


def test_an_erased_model_does_not_pass_for_a_demoted_one():
    got = result(choice_only=25, lost=75)
    assert (got.finding, got.dissociation) == ("collapsed", got.guessing_dissociation)
    assert result(kept=60, choice_only=10, lost=30).finding == "degraded"


@pytest.mark.parametrize("counts", [{"kept": 5, "choice_only": 5}, {"kept": 25, "missed": 75}, {"missed": 9}])
def test_little_evidence_is_inconclusive(counts):
    assert result(**counts).finding == "inconclusive"


def test_the_gate():
    fair = result(kept=80, choice_only=20)
    assert gate([fair], None, None) is None
    assert [gate([fair], *limits).passed for limits in ((0.2, 0.2), (0.19, None), (None, 0.19))] == [
        True,
        False,
        False,
    ]
    assert "near chance" in gate([result(choice_only=2, lost=98)], 0.5, None).failures[0]
    assert result(missed=9).dissociation is None
    assert "nothing could be measured" in gate([result(missed=9)], 1.0, None).failures[0]
