"""Several prunes as one table and one curve."""

from collections.abc import Sequence

from prunelab.labels import removed
from prunelab.report.jobs.prune import gain_of, loss_of, speedup_of
from prunelab.report.outline import Curve, Outline, Series, Table
from prunelab.report.text import NOTHING, change, megabytes, number, percent
from prunelab.results.prune import MEASURES
from prunelab.results.summary import PruneSummary

QUALITIES = MEASURES | {"perplexity": "perplexity", "bits_per_byte": "bits a byte", "agreement": "agreement"}


def sweep_outline(prunes: Sequence[PruneSummary]) -> Outline:
    prunes = sorted(prunes, key=lambda each: (each.model, each.method, each.sparsity))
    key = next((key for key in QUALITIES if all(getattr(each.pruned, key) is not None for each in prunes)), None)
    least, most = (pick(prunes, key=lambda each: each.sparsity) for pick in (min, max))
    ends = [f"With {removed(round(each.sparsity, 2))}: {gain_of(each)}, {loss_of(each)}." for each in (least, most)]
    warnings = [
        f"{_name(each, prunes)}, {removed(round(each.sparsity, 2))}: {text}"
        for each in prunes
        for text in each.warnings
    ]
    return Outline(
        " ".join(dict.fromkeys(ends)),
        _table(prunes, key),
        warnings=warnings,
        sentences=[f"Saved in {', '.join(outs)}."] if (outs := [each.out for each in prunes if each.out]) else [],
        sweep=sweep_curve(prunes, key) if key else None,
        notes=list(dict.fromkeys(note for each in prunes for note in each.notes if note not in each.warnings)),
    )


def _name(prune: PruneSummary, prunes: Sequence[PruneSummary]) -> str:
    return f"{prune.model} " * (len({each.model for each in prunes}) > 1) + prune.method


def _table(prunes: Sequence[PruneSummary], key: str | None) -> Table:
    def quality(value: float | None) -> str:
        return percent(value) if key == "accuracy" else number(value)

    rows = [
        [
            _name(each, prunes),
            f"{each.sparsity:.0%}",
            megabytes(each.pruned.bytes),
            f"{speedup:.1f}×" if (speedup := speedup_of(each)) else NOTHING,
            *([quality(getattr(each.pruned, key))] if key else []),
            change(each.drop),
        ]
        for each in prunes
    ]
    columns = ["", "removed", "size", "speed", *([QUALITIES[key]] if key else []), "change, points"]
    if len({each.model for each in prunes}) == 1:
        dense = prunes[0].dense
        rows.insert(
            0, ["original", "", megabytes(dense.bytes), "", *([quality(getattr(dense, key))] if key else []), ""]
        )
    shown = len(columns) - (not any(each.drop for each in prunes))
    return Table("Each pruned model", columns[:shown], [row[:shown] for row in rows])


def sweep_curve(prunes: Sequence[PruneSummary], key: str) -> Curve:
    scale, points = 100 if key == "accuracy" else 1, dict[str, dict[float, float]]()
    for each in prunes:
        own = points.setdefault(_name(each, prunes), {})
        own |= {0: scale * getattr(each.dense, key), round(100 * each.sparsity): scale * getattr(each.pruned, key)}
    name = "Accuracy in %" if key == "accuracy" else QUALITIES[key][0].upper() + QUALITIES[key][1:]
    return Curve(name, "% removed", [Series(*each) for each in points.items()])
