"""How a paper's claim can come out, for both papers."""

from prunelab.results.study import NOT_TESTED, Claim

SUPPORTED, CONTRADICTED, INCONCLUSIVE = "supported", "contradicted", "inconclusive"
Ruling = tuple[str, str]  # It is one of those or NOT_TESTED, and the figure behind it.


def outcome_of(*, supported: bool, contradicted: bool) -> str:
    if supported:
        return SUPPORTED
    return CONTRADICTED if contradicted else INCONCLUSIVE


def claims_of(rulings: dict[str, Ruling]) -> list[Claim]:
    claims = []
    for number, (claim, (outcome, figure)) in enumerate(rulings.items(), 1):
        tested = outcome != NOT_TESTED
        outcome = outcome if tested else INCONCLUSIVE
        claims.append(Claim(number=number, claim=claim, outcome=outcome, figure=figure, tested=tested))
    return claims
