import pytest

from prunelab.results.base import ClusteredDifference, EmptyRate
from prunelab.results.probe import ItemRow
from prunelab.results.summary import ProbeSummary
from prunelab.stats import rate
from prunelab.verdicts.illusion import judge_claims
from tests.verdicts.test_illusion import record


def within(low, high):
    return ClusteredDifference(mean=(low + high) / 2, low=low, high=high, total=60, p=None)


AS_THE_PAPER = {
    "finding": "illusion",
    "delta_pr": within(0.02, 0.1),
    "first_ranks": {"choice_only": 3.5, "dense_missed": 17},
    "drops": {"open": within(0.05, 0.13), "oracle": within(-0.02, 0.03)},
}


def claims(unpicked=(30, 2), wanda=None, sparsegpt=None):
    """`unpicked` has the answers of 60 that the small and the large model no longer pick."""
    probes, items = [], {}
    for model, size, lost in zip(("small", "large"), (1, 9), unpicked, strict=True):
        for method, changes in (("wanda", wanda), ("sparsegpt", sparsegpt), ("channels", {"finding": "collapsed"})):
            subject = {"language": "en", "label": method, "method": method}
            figures = AS_THE_PAPER | ((changes or {}) if model == "large" else {"finding": "degraded"})
            unread = {"items": 60, "dense": {}, "pruned": {}, "recovered": EmptyRate(), "guessing_dissociation": 0.05}
            probes.append(
                ProbeSummary(model=model, parameters=size, dissociation=rate(6, 50), **subject, **figures, **unread)
            )
            items.setdefault(model, []).extend(
                ItemRow.model_construct(
                    id=str(n), cluster=str(n // 2), dense=record(True, True), pruned=record(False, n >= lost), **subject
                )
                for n in range(60)
            )
    return judge_claims(probes, items)


def outcomes(*unpicked, **changes):
    return "".join(claim.outcome[0] for claim in claims(*unpicked, **changes))


def test_the_papers_own_figures_support_its_claims():
    assert outcomes() == "sssss"


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"finding": "degraded"}, "cssss"),
        ({"finding": "no clear loss"}, "issss"),
        ({"finding": "worse in generation"}, "issss"),
        ({"delta_pr": within(-0.01, 0.1)}, "sisss"),
        ({"delta_pr": within(-0.1, -0.01)}, "scsss"),
        ({"first_ranks": {"choice_only": 11, "dense_missed": 17}}, "sscss"),
        ({"first_ranks": {"choice_only": 3, "dense_missed": 3}}, "sscss"),
        ({"drops": {"open": within(0.05, 0.13), "oracle": within(0.02, 0.1)}}, "ssscs"),
        ({"drops": {"open": within(0.05, 0.13), "oracle": within(0.005, 0.1)}}, "sssis"),
        ({"drops": {"open": within(-0.05, 0.1), "oracle": within(-0.02, 0.03)}}, "sssis"),
    ],
)
def test_each_claim_can_fail_and_both_methods_must_agree(changes, expected):
    assert outcomes(wanda=changes, sparsegpt=changes) == expected
    assert outcomes(wanda=changes) == expected.replace("c", "i")


def test_a_claim_is_untested_only_if_no_method_could_test_it():
    without_recovery = {"drops": {"open": within(0.05, 0.13)}}
    neither, one = claims(wanda=without_recovery, sparsegpt=without_recovery), claims(wanda=without_recovery)
    assert [each.tested for each in neither] == [True, True, True, False, True]
    assert (neither[3].outcome, one[3].outcome, one[3].tested) == ("inconclusive", "inconclusive", True)


def test_recognition_is_compared_on_the_same_questions():
    assert (outcomes((2, 30))[4], outcomes((30, 30))[4]) == ("c", "i")
