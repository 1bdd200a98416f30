"""Writing a model folder: beside its place first, checked, and then renamed."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from prunelab.errors import InputError
from prunelab.files import Json, read_json, staged, write_json
from prunelab.models.source import RECORD
from prunelab.specs.jobs import FORMAT


def check_destination(out: Path, run: str, *, overwrite: bool) -> None:
    """Refuse, before any work, a folder that must not be replaced."""
    if out.is_file():
        raise InputError(f"{out} is a file. Give --out a new folder.")
    if out.is_dir() and any(out.iterdir()) and not _made_by(out, run):
        if not overwrite:
            raise InputError(f"{out} already exists. Choose another --out, or add --overwrite.")
        if not (out / "config.json").exists():
            raise InputError(f"{out} is not a model folder, so --overwrite will not replace it. Choose another --out.")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        (trial := out.with_name(f".{uuid.uuid4().hex}")).mkdir()
        trial.rmdir()
    except OSError as error:
        raise InputError(f"Cannot write beside {out}: {error.strerror}. Choose another --out.") from error


def _made_by(out: Path, run: str) -> bool:
    """A run that was killed just after its export must be able to finish."""
    return (out / RECORD).exists() and read_json(out / RECORD).get("run") == run


@contextmanager
def exporting(out: Path, run: str, *, overwrite: bool) -> Iterator[Path]:
    """A draft folder that becomes `out` if the block succeeds. An old model is removed only after that."""
    old = out.with_name(f".{out.name}.{uuid.uuid4().hex[:8]}.old")
    with staged(out) as draft:
        draft.mkdir()
        yield draft
        check_destination(out, run, overwrite=overwrite)
        if out.exists():
            out.rename(old)
    shutil.rmtree(old, ignore_errors=True)


def write_record(folder: Path, record: Json) -> None:
    write_json(folder / RECORD, record | {"format": FORMAT})


def write_card(folder: Path, base: str, summary: str, recipe: str, loading: str) -> None:
    """The model card. A base that is a local folder is named without its path."""
    on_hub = not Path(base).is_absolute() and "/" in base
    header = "---\n" + (f"base_model: {base}\n" if on_hub else "") + "tags:\n- prunelab\n---\n"
    parts = [header, f"# {Path(base).name}, by prunelab", summary, "## Loading", loading, "## Recipe"]
    (folder / "README.md").write_text("\n\n".join([*parts, f"````toml\n{recipe}````\n"]), encoding="utf-8")


def folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))
