"""A prune makes one model, so a list of sparsities stands for a run each."""

from pathlib import Path

from prunelab.files import Json
from prunelab.specs.sources import file_ending
from prunelab.specs.values import as_list, parse_sparsity


def swept(values: Json) -> list[Json]:
    """Return the values of a run for each sparsity of a prune, which goes in its export's name: small-0.5.onnx."""
    if str(values.get("kind")).casefold() != "prune" or values.get("sparsity") is None:
        return [values]
    try:
        sparsities = sorted(set(map(parse_sparsity, as_list(values["sparsity"]))))
    except ValueError:
        return [values]  # Its spec will say what is wrong.
    runs = [values | {"sparsity": sparsity} for sparsity in sparsities]
    if len(runs) > 1 and values.get("out"):
        return [run | {"out": _numbered(str(run["out"]), run["sparsity"])} for run in runs]
    return runs or [values]


def _numbered(out: str, sparsity: float) -> str:
    if Path(out).name in ("", "..", "~"):  # These have no name to add to.
        return f"{out.rstrip('/')}/{sparsity:g}"
    return f"{out.rstrip('/').removesuffix(file_ending(out))}-{sparsity:g}{file_ending(out)}"
