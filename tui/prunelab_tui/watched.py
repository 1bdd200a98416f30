"""The runs that the screen follows, and the figures that it draws from their cells."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import fmean

from prunelab.files import Json
from prunelab.runs.folder import Run
from prunelab.runs.state import RunState
from prunelab.specs.jobs import Spec

Curves = dict[str, dict[float, float]]  # by name, then by sparsity
# Runs that agree on these are points of one plot.
SAME_EXPERIMENT = {
    "kind",
    "model",
    "data",
    "finetune",
    "repair",
    "signal",
    "test_size",
    "limit",
    "perplexity",
    "window",
}


@dataclass
class Watched:
    run: Run
    spec: Spec
    state: RunState = field(default_factory=RunState)

    def is_comparable(self, other: "Watched") -> bool:
        return self.spec.model_dump(include=SAME_EXPERIMENT) == other.spec.model_dump(include=SAME_EXPERIMENT)


def curves(runs: Iterable[Watched]) -> Curves:
    """Accuracy, or perplexity, over sparsity. Seeds are averaged, and a later run replaces an earlier one's point."""
    drawn: Curves = {}
    for each in runs:
        samples: dict[tuple[str, float], list[float]] = {}
        for cell in each.state.cells.values():
            for name, value in _points(cell):
                samples.setdefault((name, round(cell["sparsity"], 3)), []).append(value)
        for (name, sparsity), values in samples.items():
            drawn.setdefault(name, {})[sparsity] = fmean(values)
    return drawn


def _points(cell: Json) -> list[tuple[str, float]]:
    if cell.get("sparsity") is None:
        return []
    match cell.get("role"):
        case "plateau":
            return [("plateau", cell["accuracy"])]
        case "feature" if cell["optimizer"] == "dbo":
            return [(cell["feature"], cell["accuracy"])]
        case "pruned":
            tallies = cell["tallies"].values()
            return [(f"{cell['method']} {name}", fmean(each[name] for each in tallies)) for name in ("open", "choice")]
        case None:
            return [
                (cell["method"], cell["pruned"][key]) for key in ("accuracy", "perplexity") if key in cell["pruned"]
            ]
    return []
