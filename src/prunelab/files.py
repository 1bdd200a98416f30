"""Writing by rename, reading users' text, and fingerprints."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import platformdirs

from prunelab.errors import InputError

Json = dict[str, Any]


def cache_dir() -> Path:
    return Path(os.environ.get("PRUNELAB_CACHE") or platformdirs.user_cache_dir("prunelab")).absolute()


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """A path beside `target` that takes its place on success, so that no reader sees half a file or folder."""
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield draft
        # safetensors ignores the umask, which locks colleagues out of an export or a checkpoint.
        for weights in [draft] if target.suffix == ".safetensors" and draft.is_file() else draft.glob("*.safetensors"):
            weights.chmod(weights.parent.stat().st_mode & 0o666)
        draft.replace(target)
    finally:
        if draft.is_dir():
            shutil.rmtree(draft, ignore_errors=True)
        else:
            draft.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    with staged(path) as draft:
        draft.write_text(json.dumps(value, allow_nan=False), encoding="utf-8")


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def read_text(path: Path, limit_mib: int, encoding: str = "utf-8") -> str:
    """A user's text file, without its byte-order mark and with plain line ends."""
    try:
        if path.stat().st_size > limit_mib << 20:
            raise InputError(f"{path} is larger than the limit of {limit_mib} MiB. Give a smaller file.")
        text = path.read_text(encoding=encoding).removeprefix("\ufeff")
    except UnicodeError as error:
        raise InputError(
            f"{path} is not {encoding} text. Save it as UTF-8, or for data name its --encoding (cp1252, utf-16, ...)."
        ) from error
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


@lru_cache(maxsize=1024)
def _digest_file(path: Path, modified: int, size: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
