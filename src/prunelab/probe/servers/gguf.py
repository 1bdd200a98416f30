"""The files of a GGUF model."""

import re
from pathlib import Path

from prunelab.errors import InputError
from prunelab.files import user_path

MAGIC = b"GGUF"
SPLIT = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)


def parts_of(name: str) -> list[Path]:
    """All of them, in order, given any one."""
    path = user_path(name).absolute()
    parts = [path]
    if (split := SPLIT.fullmatch(path.name)) and int(split[2]):
        stem, count, suffix = split.groups()
        parts = [path.with_name(f"{stem}-{number + 1:05}-of-{count}{suffix}") for number in range(int(count))]
    for part in parts:
        try:
            with part.open("rb") as file:
                start = file.read(len(MAGIC))
        except OSError as error:
            remedy = f"All {len(parts)} parts must be in one folder." if len(parts) > 1 else "Check the path."
            raise InputError(f"Cannot read {part}: {error.strerror}. {remedy}") from error
        if start != MAGIC:
            raise InputError(
                f"{part} is not a GGUF file. It may be a web page or a Git LFS pointer: download or convert it again."
            )
    return parts
