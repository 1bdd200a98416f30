"""Hash images and recordings by their bytes, so that a changed input is never reused and a copy is always found."""

import hashlib
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from prunelab.files import cache_dir, digest, staged

PREFIX = "content-"
READERS = 8
CACHED_ABOVE_BYTES = 64 << 20  # Less is read again in a moment.
# A file can change again within the tick of its time stamp, so the hash of one that changed just now is not kept.
SETTLED_SECONDS = 2


def data_cache() -> Path:
    return cache_dir() / "data"


def content_fingerprint(*values: Any) -> str:
    return PREFIX + digest(*values)


def is_by_name_and_size(fingerprint: str | None) -> bool:
    """Return whether a stored run pinned its data as release 0.2 did, without reading the files."""
    return fingerprint is not None and not fingerprint.startswith(PREFIX)


def file_hashes(files: Sequence[Path]) -> np.ndarray:
    """Return a 64-bit hash of each file's bytes.

    The hashes of a large set are kept by each file's inode, size and time of change, which no copying tool restores.
    """
    stats = list(map(_stat, files))
    signatures = [_signature(file, stat) for file, stat in zip(files, stats, strict=True)]
    is_large = sum(stat.st_size for stat in stats if stat) > CACHED_ABOVE_BYTES
    cache = _cache_file(os.path.commonpath([file.absolute() for file in files])) if is_large else None
    known = dict(_read(cache).tolist())
    missing = [index for index, signature in enumerate(signatures) if signature not in known]
    with ThreadPoolExecutor(READERS) as pool:
        parts = [missing[start::READERS] for start in range(READERS)]
        for hashed in pool.map(lambda part: {signatures[index]: _file_hash(files[index]) for index in part}, parts):
            known |= hashed
    if cache and missing:
        settled = compress(signatures, (stat and time.time() - stat.st_ctime > SETTLED_SECONDS for stat in stats))
        _write(cache, np.array([(signature, known[signature]) for signature in settled], np.uint64))
    return np.array([known[signature] for signature in signatures], np.uint64)


def image_hashes(table: Any) -> np.ndarray:
    """Return the hash of each image in a `datasets` table, which holds an image's bytes or else its path."""
    # `datasets` never changes an Arrow file that it has written.
    files = [Path(entry["filename"]) for entry in table.cache_files]
    stored = [_signature(file, _stat(file)) for file in files]
    cache = _cache_file(stored) if stored and table.data.nbytes > CACHED_ABOVE_BYTES else None
    if cache and len(cached := _read(cache)) == len(table):
        return cached
    hashes, paths = list[int](), dict[int, Path]()
    for batch in table.with_format("arrow").iter(256):
        for cell in batch.column("image").to_pylist():
            if cell and not cell["bytes"] and cell["path"]:
                paths[len(hashes)] = Path(cell["path"])
            hashes.append(_hash((cell and cell["bytes"]) or b""))
    result = np.array(hashes, np.uint64)
    result[list(paths)] = file_hashes(list(paths.values()))
    if cache and not paths:
        _write(cache, result)
    return result


def _hash(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8])


def _file_hash(file: Path) -> int:
    try:
        with file.open("rb") as stream:
            return int.from_bytes(hashlib.file_digest(stream, "sha256").digest()[:8])
    except OSError:  # it is set aside by name when it would be used
        return _hash(os.fsencode(file))


def _stat(file: Path) -> os.stat_result | None:
    with suppress(OSError):
        return file.stat()
    return None


def _signature(file: Path, stat: os.stat_result | None) -> int:
    facts = stat and (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    return _hash(os.fsencode(f"{file}\0{facts}"))


def _cache_file(key: Any) -> Path:
    return data_cache() / f"hashes-{digest(key)}.npy"


def _read(cache: Path | None) -> np.ndarray:
    with suppress(OSError, ValueError, EOFError):
        if cache:
            return np.load(cache)
    return np.empty(0)


def _write(cache: Path, hashes: np.ndarray) -> None:
    with suppress(OSError), staged(cache) as temporary, temporary.open("wb") as stream:  # a full cache costs only time
        np.save(stream, hashes)
