import numpy as np
import pytest

from prunelab import load_spec
from prunelab.features import kappa_of
from prunelab.results.base import pack
from prunelab.results.study import Claim, FeatureCell, OriginalCell, ScorerCell
from prunelab.specs.studies import StudySettings
from prunelab.verdicts.plateau import study_verdict

FEATURES = ["V1a", "V1b", "A5", "Noise"]


def simulate(
    gains,
    *,
    plateau=0.6,
    dense=0.9,
    grid=(0.7,),
    images=2000,
    seed=0,
    wobble=0.005,
    seeds=3,
    features=FEATURES,
    random=None,
    widths=(1536,),
    copies=1,
):
    """The verdict on simulated results. `gains` plants an escape at (class, sparsity); seeds differ by `wobble`."""
    rng = np.random.default_rng(seed)
    difficulty = rng.random(images)

    def right(accuracy):
        return np.where(rng.random(images) < 0.05, rng.random(images), difficulty) < accuracy

    def cell(kind, correct, **fields):
        detail = {"correct": pack(correct.repeat(copies)), "kept": pack(rng.permutation(40) < 12)}
        unread = {"accuracy": 0, "widths": [], "seed": 0, "measured_kappa": 0, "weights": [], "optimizer": "dbo"}
        return kind(detail=detail, selection_hash=pack(correct), proxy_accuracy=0.7, **unread, **fields)

    cells = [cell(OriginalCell, right(dense))]
    for sparsity in grid:
        cells.append(cell(ScorerCell, base := right(plateau), role="plateau", method="magnitude", sparsity=sparsity))
        cells += [
            cell(ScorerCell, right(random), role="baseline", method="random", sparsity=sparsity)
            for _ in range(seeds if random else 0)
        ]
        for name in features * seeds:
            correct = (
                base if kappa_of(name) == 0 else right(plateau + gains.get((name, sparsity), 0) + rng.normal(0, wobble))
            )
            cells.append(cell(FeatureCell, correct, feature=name, kappa=kappa_of(name), sparsity=sparsity))
    spec = load_spec("plateau-demo", features=features, seeds=seeds, baselines=["random"] if random else [])
    return study_verdict(cells, 0.1, spec, None, widths, copies)


def outcome(verdict, number):
    return verdict.claims[number - 1].outcome


def test_a_planted_escape_is_detected():
    verdict = simulate({("V1b", 0.7): 0.066})
    assert [row.feature for row in verdict.classes if row.finding == "escapes"] == ["V1b"]
    assert verdict.classes[1].escape.low < 0.066 < verdict.classes[1].escape.high
    assert (verdict.sparsities[0].measured_kappa, outcome(verdict, 1), outcome(verdict, 2)) == (
        1,
        "supported",
        "supported",
    )


@pytest.mark.slow
@pytest.mark.parametrize("wobble", [0.0, 0.03])
def test_a_null_is_called_an_escape_no_more_often_than_the_level_allows(wobble):
    verdicts = [simulate({}, images=300, seed=seed, wobble=wobble, features=["V1b", "V1", "A5"]) for seed in range(120)]
    assert np.mean([any(row.finding == "escapes" for row in each.classes) for each in verdicts]) <= 0.05


def test_an_escape_that_noise_matches_is_no_evidence_for_kappa():
    verdict = simulate({(name, 0.7): 0.1 for name in FEATURES}, random=0.68)
    assert verdict.classes[1].finding == "escapes"
    assert (verdict.sparsities[0].measured_kappa, verdict.sparsities[0].flags) == (0, ["below random"])
    assert outcome(verdict, 2) != "supported"


@pytest.mark.parametrize(("gains", "warned"), [({"Noise": -0.1}, True), ({"Noise": 0.03, "A5": 0.15}, False)])
def test_the_summary_says_when_a_beaten_noise_is_below_the_plateau(gains, warned):
    sentence = simulate({(name, 0.7): gain for name, gain in gains.items()}).summary[0]
    assert ("Noise is beaten by" in sentence, "ends below the plateau" in sentence) == (True, warned)


def test_an_escape_where_none_is_predicted_contradicts():
    assert outcome(simulate({("A5", 0.5): 0.08}, grid=(0.5,)), 2) == "contradicted"


def test_off_the_papers_grid_only_the_order_is_judged():
    rising = {("V1b", 0.1): -0.1, ("A5", 0.1): -0.1, ("V1b", 0.2): 0.1}
    falling = {(name, round(0.3 - sparsity, 1)): gain for (name, sparsity), gain in rising.items()}
    outcomes = [outcome(simulate(gains, grid=(0.1, 0.2)), 2) for gains in (rising, falling, {})]
    assert outcomes == ["supported", "contradicted", "inconclusive"]


@pytest.mark.parametrize(("plateau", "flag"), [(0.1, "at chance"), (0.895, "no room under dense")])
def test_an_empty_plateau_supports_nothing(plateau, flag):
    verdict = simulate({("V1b", 0.7): 0.09}, plateau=plateau)
    assert (verdict.sparsities[0].flags, verdict.sparsities[0].measured_kappa) == ([flag], None)
    assert {(claim.outcome, claim.tested) for claim in verdict.claims[1:]} == {("inconclusive", False)}
    assert verdict.summary[-1] == "Of the paper's 7 claims: 1 supported, 6 not tested."


@pytest.mark.parametrize(("gain", "expected"), [(-0.06, "supported"), (0.06, "contradicted")])
def test_a_claimed_order_of_two_classes(gain, expected):
    assert outcome(simulate({("A5_Log6", 0.7): gain}, features=["A5", "A5_Log6"]), 4) == expected


def test_one_seed_decides_no_claim_about_a_search():
    claim = simulate({("V1b", 0.7): 0.1}, seeds=1).claims[1]
    assert (claim.outcome, claim.tested) == ("inconclusive", False)


def test_a_claim_stored_without_the_key_is_tested_or_not_by_its_figure():
    claims = simulate({}, grid=(0.1, 0.2)).claims
    assert [(each.outcome, each.tested) for each in claims[1:3]] == [("inconclusive", True), ("inconclusive", False)]
    assert [Claim.model_validate(each.model_dump(exclude={"tested"})) for each in claims] == claims


def test_a_class_whose_shape_needs_more_units_is_no_evidence_of_its_kappa():
    wide, narrow = (simulate({("A5", 0.7): 0.066}, widths=[6, each, each]) for each in (32, 24))
    assert (wide.sparsities[0].measured_kappa, narrow.sparsities[0].measured_kappa) == (2, 0)
    assert [row.finding for row in narrow.classes if row.too_few_units] == ["escapes"]
    assert narrow.summary[0].startswith("A layer of 24 channels is too small for the shape of A5")


def test_the_tokens_of_a_window_count_as_one_example():
    """Ten copies of each image hold no more evidence than the images."""
    once, copied = (simulate({("V1b", 0.7): 0.02}, images=300, copies=copies) for copies in (1, 10))
    assert [row.escape for row in copied.classes] == [row.escape for row in once.classes]
    assert copied.sparsities[0].interval == pytest.approx(once.sparsities[0].interval, abs=0.005)


def test_a_bare_margin_that_could_mean_points_is_refused():
    with pytest.raises(ValueError, match="ambiguous"):
        StudySettings(margin=0.5)
    assert StudySettings(margin="0.5%").margin == 0.005
