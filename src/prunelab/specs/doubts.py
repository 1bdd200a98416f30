"""Settings that are valid, but probably not what was meant. Released scripts must run on, so they get a warning."""

from prunelab.files import encodings_by_name, is_named_by
from prunelab.specs.jobs import ProbeSpec, Spec
from prunelab.specs.sources import data_paths

BINARY_ENDINGS = (".parquet", ".xlsx", ".xlsm")


def doubts(spec: Spec) -> list[str]:
    limits = ("max_open_drop", "max_dissociation") if isinstance(spec, ProbeSpec) else ()
    whole = [key.replace("_", "-") for key in limits if getattr(spec, key) == 1]
    return [f"--{flag} 1 allows 100 points. For one point, write 1%." for flag in whole] + _shared_encoding(spec)


def _shared_encoding(spec: Spec) -> list[str]:
    """Most encodings can decode any bytes, so a UTF-8 file among the others would be garbled with no error."""
    own = encodings_by_name(spec.encoding)
    if (usual := own.pop("", "utf-8")) == "utf-8":
        return []
    texts = [path for path in data_paths(spec) if path.suffix.casefold() not in BINARY_ENDINGS]
    names = [path.name for path in texts if not any(is_named_by(path, each) for each in own)]
    if len(names) < 2:
        return []
    return [
        f"{' and '.join(names)} are each read as {usual}, which garbles one that is in another encoding. "
        f"To give each its own, write --encoding {names[0]}={usual}."
    ]
