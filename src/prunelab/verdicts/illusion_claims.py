"""Each of Wen et al.'s five claims, judged on probes of models of several sizes. The rules are in the docs."""

from collections.abc import Callable, Mapping, Sequence

from prunelab.results.base import ClusteredDifference, in_points
from prunelab.results.probe import ItemRow
from prunelab.results.study import NOT_TESTED, Claim
from prunelab.results.summary import ProbeSummary
from prunelab.stats import clustered_difference
from prunelab.verdicts.rulings import CONTRADICTED, INCONCLUSIVE, SUPPORTED, Ruling, claims_of

PAPER_METHODS = ("wanda", "sparsegpt")
NEAR_THE_TOP = 10
MARGIN = 0.01


def judge_claims(probes: Sequence[ProbeSummary], items: Mapping[str, Sequence[ItemRow]]) -> list[Claim]:
    """`items` are by model. None are judged without one of the paper's methods."""
    rows = [row for row in probes if row.method in PAPER_METHODS and row.parameters]
    if not rows:
        return []
    language = "en" if any(row.language == "en" for row in rows) else rows[0].language
    rows = sorted((row for row in rows if row.language == language), key=lambda row: row.parameters or 0)
    smallest, largest = ([row for row in rows if row.model == end.model] for end in (rows[0], rows[-1]))
    rulings = {
        "Answers stay right as a choice and go wrong in open generation": _agreed(largest, _dissociation),
        "Open generation drops by more than choice": _agreed(largest, _gradient),
        "Those answers are demoted, not erased": _agreed(largest, _demotion),
        "Beams and samples bring the answers back": _agreed(largest, _recovery),
        "Small models lose recognition too": _sizes(smallest, largest, items),
    }
    return claims_of(rulings)


def _agreed(rows: Sequence[ProbeSummary], judge: Callable[[ProbeSummary], Ruling]) -> Ruling:
    outcomes, figures = zip(*map(judge, rows), strict=True)
    figure = "; ".join(f"{row.label}: {each}" for row, each in zip(rows, figures, strict=True))
    return outcomes[0] if len(set(outcomes)) == 1 else INCONCLUSIVE, figure


def _is_above(difference: ClusteredDifference, bound: float = 0) -> bool:
    return difference.low is not None and difference.low > bound


def _by_sign(difference: ClusteredDifference) -> str:
    is_below = difference.high is not None and difference.high < 0
    return SUPPORTED if _is_above(difference) else CONTRADICTED if is_below else INCONCLUSIVE


def _dissociation(row: ProbeSummary) -> Ruling:
    if row.dissociation.rate is None:
        return INCONCLUSIVE, "no question is right both ways when dense"
    outcome = {"illusion": SUPPORTED, "degraded": CONTRADICTED, "collapsed": CONTRADICTED}.get(row.finding)
    return outcome or INCONCLUSIVE, f"{row.dissociation.rate:.0%}, {row.blind.guessing} {row.guessing_dissociation:.0%}"


def _gradient(row: ProbeSummary) -> Ruling:
    if row.delta_pr is None:
        return NOT_TESTED, "needs choice"
    return _by_sign(row.delta_pr), f"by {in_points(row.delta_pr, '')}"


def _demotion(row: ProbeSummary) -> Ruling:
    own, missed = row.first_ranks.get("choice_only"), row.first_ranks.get("dense_missed")
    if own is None or missed is None:
        return NOT_TESTED, "needs choice-only answers, and some that the dense model missed"
    return SUPPORTED if own <= NEAR_THE_TOP and own < missed else CONTRADICTED, f"rank {own:g} against {missed:g}"


def _recovery(row: ProbeSummary) -> Ruling:
    if (oracle := row.drops.get("oracle")) is None:
        return NOT_TESTED, "needs --recovery"
    holds = _is_above(row.drops["open"]) and not _is_above(oracle)
    outcome = CONTRADICTED if _is_above(oracle, MARGIN) else SUPPORTED if holds else INCONCLUSIVE
    return outcome, f"the oracle's drop is {in_points(oracle, '')}, and greedy's {100 * row.drops['open'].mean:.1f}"


def _sizes(
    smallest: Sequence[ProbeSummary], largest: Sequence[ProbeSummary], items: Mapping[str, Sequence[ItemRow]]
) -> Ruling:
    def choice_drops(rows: Sequence[ProbeSummary]) -> dict[tuple[str, str, str], int]:
        wanted = {(row.language, row.label) for row in rows}
        return {
            (item.cluster, item.id, item.label): item.dense.choice.right - item.pruned.choice.right
            for item in items[rows[0].model]
            if (item.data_name, item.label) in wanted and item.dense.choice and item.pruned.choice
        }

    small, large = choice_drops(smallest), choice_drops(largest)
    shared = sorted(small.keys() & large.keys())
    if smallest[0].parameters == largest[0].parameters or not shared:
        return NOT_TESTED, "needs models of two sizes, pruned alike and asked the same questions"
    clusters = [cluster for cluster, _, _ in shared]
    lost = clustered_difference([small[key] for key in shared], clusters)
    gap = clustered_difference([small[key] - large[key] for key in shared], clusters)
    outcome = INCONCLUSIVE if _by_sign(gap) == SUPPORTED and not _is_above(lost) else _by_sign(gap)
    return outcome, f"the smallest's drop in choice is {in_points(lost, '')}; less the largest's, {in_points(gap, '')}"
