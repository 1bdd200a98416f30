"""How a paper's claim can come out, for both papers."""

from prunelab.results.study import NOT_TESTED, Claim

SUPPORTED, CONTRADICTED, INCONCLUSIVE = "supported", "contradicted", "inconclusive"
Ruling = tuple[str, str]  # one of those or NOT_TESTED, and the figure behind it


def claims_of(rulings: dict[str, Ruling]) -> list[Claim]:
    return [
        Claim(
            number=number,
            claim=claim,
            outcome=INCONCLUSIVE if outcome == NOT_TESTED else outcome,
            figure=figure,
            tested=outcome != NOT_TESTED,
        )
        for number, (claim, (outcome, figure)) in enumerate(rulings.items(), 1)
    ]
