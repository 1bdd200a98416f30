"""The terms that a newcomer may not know, each explained where it first stands."""

import re
from collections.abc import Sequence
from dataclasses import replace

from prunelab.report.outline import Table

TERMS = {
    r"(\d|lost|gained|points) \[[-+]?\d": "Brackets hold 95% intervals.",
    r"\bpoints\b(?! of)": "From 95% to 94% is one point.",
    r"FLOPs": "FLOPs count floating-point operations.",
    r"(?i)sparsity": "Sparsity is the share that is removed.",
    r"(?i)perplexity": "Perplexity is how much a text surprises the model: lower is better.",
    r"bits a byte": "Bits a byte tell how much a text surprises the model: lower is better.",
    r"\bKL\b": "KL divergence is how far the predictions moved from the original's: 0 is not at all.",
    r"\bF1\b": "F1 gives part marks for an answer's words.",
    r"chrF": "chrF is the overlap of two texts' characters, from 0 to 1.",
    r"Spearman": "Spearman's ρ is 1 where scores rank as the labels do.",
    r"(?i)plateau": "The plateau is the accuracy left when one plain score, such as magnitude, selects what stays.",
    r"(?i)\bescap": "To escape is to beat the plateau on held-out data.",
    r"\bNoise\b": "Noise is a control: random features, searched like the others.",
    r"κ": "κ is a feature's complexity: 0 if it only rises, 1 if it is smooth, 2 if it is rough.",
    r"\bS ?=|\(S\)|\bS\b": "S is the share that is removed.",
    r"\bDBO\b|(?i:beetle)": "The Dung Beetle Optimizer (DBO) is the search, and each beetle is one candidate.",
    r"(?i)\bproxy\b": "The proxy set is the examples that guide a search. They are never held-out ones.",
    r"Hessian": "The Hessian is the loss's curvature.",
    r"Δ_PR": "Δ_PR is the paper's name for the loss in open generation less the loss in multiple choice.",
    r"(?i)dissociation": "Dissociation is the share of known answers that are still right in multiple choice only.",
    r"(?i)oracle": "The oracle counts a question as right if any beam or sample is.",
    r"demoted": "A demoted answer's tokens still rank near the top, and an erased one's do not.",
    r"parting rank": "The parting rank is that of the right token, where the model's own reply leaves the answer.",
    r"\billusion\b": "The illusion is a model that passes multiple choice on answers which it no longer generates.",
    r"no clear loss": "There is no clear loss if so few answers changed that chance could explain it.",
    r"\bdegraded\b": "A degraded model has clearly lost answers, with no sign that multiple choice hides it.",
    r"\bdense\b": "In names and keys, dense stands for the original model.",
}


def explanations(text: str, known: Sequence[str] = ()) -> list[str]:
    """Return what the terms in `text` mean, without the explanations that are `known` already."""
    return [words for pattern, words in TERMS.items() if words not in known and re.search(pattern, text)]


def explained(tables: Sequence[Table], prose: str = "") -> list[Table]:
    """Return the tables that have rows, each with help on its new terms. The first also explains those in `prose`."""
    known: list[str] = []
    shown = []
    for table in (table for table in tables if table.rows):
        cells = [] if table.has_prose or table.pictures else [cell for row in table.rows for cell in row]
        new = explanations("\n".join([prose, table.title, *table.columns, *cells]), known)
        known += new
        shown.append(replace(table, help=" ".join(filter(None, [table.help, *new]))))
    return shown


def with_terms(help: str) -> str:
    """Add to a help text what its terms mean, where it does not say so itself."""
    return " ".join([help, *(words for words in explanations(help) if words not in help)])
