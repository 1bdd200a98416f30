"""A prune makes one model, so a list of sparsities stands for a run each."""

from pathlib import Path

from prunelab.files import Json
from prunelab.formats import single_files
from prunelab.specs.catalogue import OTHER_FILE_ENDINGS
from prunelab.specs.values import as_list, parse_sparsity


def swept(values: Json) -> list[Json]:
    """The values of each run. Each gets its sparsity in the name of its export, as in small-0.5.onnx."""
    if str(values.get("kind")).casefold() != "prune" or values.get("sparsity") is None:
        return [values]
    try:
        sparsities = sorted(set(map(parse_sparsity, as_list(values["sparsity"]))))
    except ValueError:
        return [values]  # its spec will say what is wrong
    if len(sparsities) < 2:
        return [values | {"sparsity": each} for each in sparsities] or [values]
    out = values.get("out")
    return [values | {"sparsity": each} | ({"out": _numbered(str(out), each)} if out else {}) for each in sparsities]


def _numbered(out: str, sparsity: float) -> str:
    if Path(out).name in ("", "..", "~"):  # which have no name to add to
        return f"{out.rstrip('/')}/{sparsity:g}"
    ending = Path(out).suffix if Path(out).suffix.casefold() in (*single_files(), *OTHER_FILE_ENDINGS) else ""
    return f"{out.rstrip('/').removesuffix(ending)}-{sparsity:g}{ending}"
