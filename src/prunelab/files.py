"""Users' paths and text files, atomic writes, and fingerprints."""

import hashlib
import json
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from difflib import get_close_matches
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import platformdirs

from prunelab.errors import InputError

Json = dict[str, Any]
RECORD = "prunelab.json"  # in an export: what prunelab did to the model
MODELFILE = "Modelfile"  # Ollama's, beside a GGUF file
_SCRATCH: ContextVar[Path | None] = ContextVar("scratch", default=None)


def cache_dir() -> Path:
    return user_path(os.environ.get("PRUNELAB_CACHE") or platformdirs.user_cache_dir("prunelab")).absolute()


def scratch_dir() -> Path:
    """Return the folder for temporary files: the current run's, or the system's outside a run."""
    return _SCRATCH.get() or Path(tempfile.gettempdir())


@contextmanager
def scratch_in(folder: Path) -> Iterator[None]:
    """Make `folder` the `scratch_dir` for the block, and delete it afterwards.

    Setting `tempfile.tempdir` would also catch files that must outlive the run: torch's compiled kernels, the sockets
    of multiprocessing, and those of a Python caller's other threads.
    """
    folder.mkdir(parents=True, exist_ok=True)
    token = _SCRATCH.set(folder)
    try:
        yield
    finally:
        _SCRATCH.reset(token)
        shutil.rmtree(folder, ignore_errors=True)


def user_path(name: str | Path) -> Path:
    """With `~` expanded, which a shell leaves alone after `--out=` and in a spec."""
    try:
        return Path(name).expanduser()
    except RuntimeError:
        raise InputError(f"There is no user {Path(name).parts[0][1:]}, so {name} leads nowhere.") from None


def is_utf8(text: str) -> bool:
    """False for half of a surrogate pair, which is also how Python holds a byte of a name in another encoding."""
    return text.isascii() or not re.search("[\ud800-\udfff]", text)


def did_you_mean(name: str) -> str:
    """For a path that does not exist: a sentence with the nearest one that does, if any is near."""
    path = Path(name)
    with suppress(OSError, ValueError):
        there = nearest_existing(path)
        missing, *rest = path.relative_to(there).parts or [""]
        entries = {each.name.casefold(): each for each in there.iterdir()}
        for nearest in get_close_matches(missing.casefold(), entries, n=3, cutoff=0.75):
            if (found := entries[nearest].joinpath(*rest)).exists():
                return f" Did you mean {found}{'/' * found.is_dir()}?"
    return ""


def working_folder() -> Path:
    try:
        return Path.cwd()
    except FileNotFoundError:
        raise InputError("The working folder has been deleted. Change to one that exists, and try again.") from None


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """A path beside `target` that takes its place on success, so that no reader sees half a file or folder."""
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield draft
        if target.suffix == ".safetensors":
            open_to_colleagues(draft)
        draft.replace(target)
    finally:
        if draft.is_dir():
            shutil.rmtree(draft, ignore_errors=True)
        else:
            draft.unlink(missing_ok=True)


def open_to_colleagues(weights: Path) -> None:
    """safetensors ignores the umask, which locks others out of an export or a checkpoint."""
    weights.chmod(weights.parent.stat().st_mode & 0o666)


def is_card(path: Path) -> bool:
    """Whether this is a model card that prunelab wrote."""
    return "README" in path.name and path.is_file() and b"tags:\n- prunelab\n---" in path.read_bytes()[:1000]


def write_json(path: Path, value: Any, *, allow_nan: bool = False) -> None:
    with staged(path) as draft:
        draft.write_text(json.dumps(value, allow_nan=allow_nan), encoding="utf-8")


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def table_in(path: Path) -> Json:
    """Return the JSON object in a file, or an empty one if the file is absent or holds anything else."""
    with suppress(OSError, ValueError):
        if isinstance(table := read_json(path), dict):
            return table
    return {}


def strings_in(value: Any) -> Iterator[str]:
    """Yield every string among the values of nested tables and lists."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from strings_in(each)


def encodings_by_name(setting: str) -> dict[str, str]:
    """From `cp1252`, or `a.csv=cp1252,b.txt=utf-16`. The empty name stands for all other files."""
    parts = (part.rpartition("=") for part in setting.split(","))
    return {name.strip(): encoding.strip() for name, _, encoding in parts}


def is_named_by(path: Path, name: str) -> bool:
    """`name` is the end of its path or of one of its folders', and may hold a `*`."""
    parts = tuple(each for each in Path(name).parts if each not in ("..", "~"))
    return bool(parts) and any(
        each.parts[-len(parts) :] == parts or each.match(str(Path(*parts))) for each in (path, *path.parents)
    )


def encoding_of(path: Path, setting: str) -> str:
    known = encodings_by_name(setting)
    return next((each for name, each in known.items() if name and is_named_by(path, name)), known.get("", "utf-8"))


def not_text(path: Path, encoding: str) -> InputError:
    return InputError(
        f"{path} is not {encoding} text. Save it as UTF-8, or for data name its encoding, as in "
        f"--encoding {path.name}=cp1252 or --encoding {path.name}=utf-16."
    )


def read_text(path: Path, limit_mib: int, encoding: str = "utf-8") -> str:
    """A user's text file, without its byte-order mark and with plain line ends."""
    encoding = encoding_of(path, encoding)
    try:
        if path.stat().st_size > limit_mib << 20:
            raise InputError(f"{path} is larger than the limit of {limit_mib} MiB. Give a smaller file.")
        text = path.read_text(encoding=encoding).removeprefix("\ufeff")
    except UnicodeError as error:
        raise not_text(path, encoding) from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if "\0" in text:
        raise InputError(f"{path} holds NUL bytes, so it is not {encoding} text. Save it as UTF-8.")
    return text


def digest(*values: Any) -> str:
    """A short stable hash of JSON values."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def seed_from(*values: Any) -> int:
    """A seed that depends on these values alone, so that the order of work changes no result."""
    return int(digest(*values), 16) >> 1


def digest_files(paths: Iterable[Path]) -> str:
    """A hash of the files' contents, which survives copying and moving them."""
    return digest(*(_digest_file(path, path.stat().st_mtime_ns, path.stat().st_size) for path in sorted(paths)))


@cache
def code_fingerprint() -> str:
    """Of prunelab's own source, which can change under one version number."""
    return digest_files(Path(__file__).parent.rglob("*.py"))


@lru_cache(maxsize=1024)
def _digest_file(path: Path, modified: int, size: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if each.exists())


def free_disk(path: Path) -> int:
    """Bytes, on the disk that holds this path or would hold it."""
    return shutil.disk_usage(nearest_existing(path)).free
