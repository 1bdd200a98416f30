"""Users' paths and text files, atomic writes, and fingerprints."""

import gzip
import hashlib
import io
import json
import os
import re
import shutil
import tempfile
import uuid
import zlib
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
PROJECTOR = "mmproj.gguf"  # llama.cpp's file for the towers that read images or sound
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
    """Return the path with `~` expanded, which a shell leaves alone after `--out=` and in a spec."""
    try:
        return Path(name).expanduser()
    except RuntimeError:
        raise InputError(f"There is no user {Path(name).parts[0][1:]}, so {name} leads nowhere.") from None


def is_utf8(text: str) -> bool:
    """Return whether the text has no lone surrogate, which is how Python holds a name's bytes in another encoding."""
    return text.isascii() or not re.search("[\ud800-\udfff]", text)


def did_you_mean(name: str) -> str:
    """Return a sentence that offers the existing path nearest to a missing one, or the empty string."""
    with suppress(OSError, ValueError):
        folder = nearest_existing(Path(name))
        missing, *rest = Path(name).relative_to(folder).parts or [""]
        entries = {entry.name.casefold(): entry for entry in folder.iterdir()}
        for nearest in get_close_matches(missing.casefold(), entries, n=3, cutoff=0.75):
            if (path := entries[nearest].joinpath(*rest)).exists():
                return f" Did you mean {path}/?" if path.is_dir() else f" Did you mean {path}?"
    return ""


def working_folder() -> Path:
    try:
        return Path.cwd()
    except FileNotFoundError:
        raise InputError("The working folder has been deleted. Change to one that exists, and try again.") from None


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yield a path beside `target` that takes its place on success, so that no reader sees half a file or folder."""
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield temporary
        if target.suffix == ".safetensors":
            inherit_permissions(temporary)
        temporary.replace(target)
    finally:
        if temporary.is_dir():
            shutil.rmtree(temporary, ignore_errors=True)
        else:
            temporary.unlink(missing_ok=True)


def inherit_permissions(weights: Path) -> None:
    """Give a weights file its folder's permissions. safetensors ignores the umask, which locks others out."""
    weights.chmod(weights.parent.stat().st_mode & 0o666)


def is_model_card(path: Path) -> bool:
    """Return whether this is a model card that prunelab wrote."""
    return "README" in path.name and path.is_file() and b"tags:\n- prunelab\n---" in path.read_bytes()[:10_000]


def write_json(path: Path, value: Any, *, allow_nan: bool = False) -> None:
    with staged(path) as temporary:
        temporary.write_text(json.dumps(value, allow_nan=allow_nan), encoding="utf-8")


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def json_object_in(path: Path) -> Json:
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
        for entry in value.values() if isinstance(value, Mapping) else value:
            yield from strings_in(entry)


def encodings_by_name(setting: str) -> dict[str, str]:
    """Read `cp1252`, or `a.csv=cp1252,b.txt=utf-16`. The empty name stands for all other files."""
    parts = (part.rpartition("=") for part in setting.split(","))
    return {name.strip(): encoding.strip() for name, _, encoding in parts}


def is_named_by(path: Path, name: str) -> bool:
    """Return whether `name`, which may hold a `*`, is the end of this path or of one of its folders."""
    parts = tuple(part for part in Path(name).parts if part not in ("..", "~"))
    return bool(parts) and any(
        entry.parts[-len(parts) :] == parts or entry.match(str(Path(*parts))) for entry in (path, *path.parents)
    )


def encoding_of(path: Path, setting: str) -> str:
    encodings = encodings_by_name(setting)
    return next((encodings[name] for name in encodings if is_named_by(path, name)), encodings.get("", "utf-8"))


def not_text(path: Path, encoding: str) -> InputError:
    return InputError(
        f"{path} is not {encoding} text. Save it as UTF-8, or for data name its encoding, as in "
        f"--encoding {path.name}=cp1252 or --encoding {path.name}=utf-16."
    )


def refuse_if_large(path: Path, size: int, limit_mib: int) -> None:
    if size > limit_mib << 20:
        raise InputError(f"{path}, once unpacked, is larger than the limit of {limit_mib} MiB. Give a smaller file.")


def read_text(path: Path, limit_mib: int, encoding: str = "utf-8") -> str:
    """Read a user's text file, which may be gzipped, without its byte-order mark and with plain line ends."""
    encoding = encoding_of(path, encoding)
    try:
        if path.stat().st_size > limit_mib << 20:
            raise InputError(f"{path} is larger than the limit of {limit_mib} MiB. Give a smaller file.")
        if path.suffix.casefold() == ".gz":
            with gzip.open(path) as file:
                data = file.read((limit_mib << 20) + 1)
            refuse_if_large(path, len(data), limit_mib)
        else:
            data = path.read_bytes()
        text = io.TextIOWrapper(io.BytesIO(data), encoding).read().removeprefix("\ufeff")
    except UnicodeError as error:
        raise not_text(path, encoding) from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is not a whole gzip file ({error}). Copy or pack it again.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if "\0" in text:  # UTF-16 without a byte-order mark can pass for UTF-8.
        raise not_text(path, encoding)
    return text


def digest(*values: Any) -> str:
    """Return a short stable hash of JSON values."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def seed_from(*values: Any) -> int:
    """Return a seed that depends on these values alone, so that the order of work changes no result."""
    return int(digest(*values), 16) >> 1


def digest_files(paths: Iterable[Path]) -> str:
    """Return a hash of the files' contents, which survives copying and moving them."""
    return digest(*(_digest_file(path, path.stat().st_mtime_ns, path.stat().st_size) for path in sorted(paths)))


@cache
def code_fingerprint() -> str:
    """Return a hash of prunelab's own source, which can change under one version number."""
    return digest_files(Path(__file__).parent.rglob("*.py"))


@lru_cache(maxsize=1024)
def _digest_file(path: Path, modified: int, size: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def nearest_existing(path: Path) -> Path:
    return next(filter(Path.exists, (path, *path.parents)))


def free_disk(path: Path) -> int:
    """Return the free bytes on the disk that holds this path or would hold it."""
    return shutil.disk_usage(nearest_existing(path)).free
