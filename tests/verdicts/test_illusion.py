import pytest

from prunelab.data.questions.reading import Question
from prunelab.evaluate.questions.items import Item
from prunelab.probe.suites.questions import item_row
from prunelab.report.runs import outline_of
from prunelab.results.probe import AnswerRecord, ProbedModel, ProbeResult, ProbeSubject
from prunelab.verdicts.illusion import classify, diagnose


def record(said, picked, rank=3, blind=None):
    marks = {"right": said, "exact": said, "f1": float(said), "cut": False, "says_distractor": False}
    ranks = dict.fromkeys(("first_rank", "parting_rank", "worst_rank"), rank)
    gold = ranks | {"first_token": "\ufffd", "first_probability": 0.1, "log_probability": -2.0}
    picks = {"right": bool(picked), "text": "", "prompt": "", "scores": [], "sums": []}
    scored = dict.fromkeys(("choice", "gold")) if picked is None else {"choice": picks, "gold": gold}
    withheld = None if blind is None else picks | {"right": blind}
    return AnswerRecord(id="", prompt="", open=marks | {"text": ""}, prompted=picks, blind=withheld, **scored)


def result(kept=0, choice_only=0, open_only=0, lost=0, missed=0, others=(), options="abcd", sources="f", sharing=1):
    right = record(True, True, 1)
    after = [right] * kept + [record(False, True)] * choice_only + [record(True, False)] * open_only
    pairs = [(right, each) for each in after + [record(False, False, 500)] * lost]
    pairs += [(record(False, False),) * 2] * missed + list(others)
    subject = ProbeSubject(language="en", label="test", method="wanda", sparsity=0.5)
    questions = [
        Question(str(n), f"passage {n // sharing}", "?", ("a",), source=sources[n % len(sources)])
        for n in range(len(pairs))
    ]
    rows = [
        item_row(subject, Item(question, tuple(options), 0), a, b, *classify(a, b, 10))
        for question, (a, b) in zip(questions, pairs, strict=True)
    ]
    facts = {"too_long": 0, "unanswerable": 0, "token_budget": 4, "tokens_per_character": 1}
    return ProbedModel(**dict(diagnose(rows)), **facts, measured_sparsity=0.5, blocks=[])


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


def test_a_clear_loss_of_open_answers_is_named_though_few_questions_are_paired():
    assert result(kept=2, choice_only=8).finding == "worse in generation"


def test_a_clear_loss_of_open_answers_is_named_though_the_original_only_guesses_among_options():
    got = result(lost=10, missed=30, others=[(record(True, False), record(False, False))] * 10)
    assert (got.dense.open, got.pruned.open, got.finding) == (0.4, 0, "worse in generation")
    assert got.verdict.startswith("It is worse in open generation. Multiple choice is inconclusive: the original gets")


def test_the_verdicts_counts_add_up_and_flips_count_all():
    said_only, gained = (record(True, False), record(False, True)), (record(False, True), record(True, True))
    got = result(kept=40, choice_only=10, lost=6, others=[said_only, gained, gained])
    assert (got.demoted, got.erased) == (10, 6)
    assert got.verdict.startswith(
        "Of 56 answers that the original knew, it no longer generates 16, and still gets 10 of those in multiple "
        "choice, where choosing at random would give 4."
    )
    details = outline_of(ProbeResult(results=[got], gate=None, parameters=1, notes=[])).details
    assert ["answers no longer generated: demoted, erased", "10, 6"] in [row for table in details for row in table.rows]
    assert dict(got.flips["open"]) == {"right_to_wrong": 17, "wrong_to_right": 2}
    assert dict(got.flips["choice"]) == {"right_to_wrong": 6, "wrong_to_right": 1}


def test_chance_follows_the_options():
    counts = {"kept": 10, "choice_only": 45, "lost": 45}
    four, two = result(**counts), result(**counts, options="ab")
    assert (four.chance, four.guessing_dissociation, four.finding) == (0.25, 0.225, "illusion")
    assert (two.chance, two.guessing_dissociation, two.finding) == (0.5, 0.45, "collapsed")


def test_each_file_has_its_own_figures():
    right = record(True, True)
    got = result(others=[(right, right), (right, record(False, True))] * 15, sources="ab")
    assert {
        name: (each.items, each.pruned["open"], each.drops["open"].mean) for name, each in got.by_source.items()
    } == {
        "a": (15, 1, 0),
        "b": (15, 0, 1),
    }


def test_what_a_backend_cannot_score_is_left_empty():
    right = record(True, True)
    got = result(others=[(right, record(True, None)), (right, record(False, None))] * 15)
    assert (got.pruned.open, got.paired, got.finding, got.not_measured) == (0.5, 30, "degraded", ["choice", "ranks"])
    assert {got.pruned.choice, got.dissociation, got.lost, got.delta_pr, got.demoted, got.rates["lost"].rate} == {None}


def test_answers_that_are_picked_without_the_passage_too_are_no_illusion():
    def unsaid(given_away):
        knew = record(True, True, blind=False)
        pairs = [(knew, record(False, n < 40, blind=n < given_away)) for n in range(50)]
        return result(others=pairs + [(knew, knew)] * 50)

    read, guessed = unsaid(10), unsaid(38)
    assert (read.finding, read.guessing_dissociation, dict(read.blind)) == (
        "illusion",
        0.1,
        {"dense": 0, "pruned": 0.1},
    )
    assert (guessed.finding, guessed.guessing_dissociation, guessed.chance) == ("degraded", 0.38, 0.25)
    assert "still gets 40 of those in multiple choice, where without the passage it gets 38." in guessed.verdict


def test_an_original_that_needs_no_passage_shows_nothing_about_picking():
    got = result(others=[(record(True, True, blind=True), record(False, True, blind=True))] * 60)
    assert got.finding == "worse in generation"
    assert "the original is not clearly better in multiple choice than without the passage" in got.verdict


def test_few_passages_that_agree_never_narrow_an_interval():
    right = record(True, True)
    pairs = [(right, record(False, True)), *[(right, right)] * 3] * 20  # so each passage loses the same share
    apart, together = result(others=pairs), result(others=pairs, sharing=8)
    for figure in (lambda r: r.drops["open"], lambda r: r.rates["choice_only"], lambda r: r.pruned.rates["open"]):
        assert figure(together).low <= figure(apart).low < figure(apart).high <= figure(together).high
