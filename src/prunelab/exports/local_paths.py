"""Libraries save the paths that they loaded from in configs and metadata. An export keeps none of them."""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Any

from prunelab.files import Json, table_in
from prunelab.model_files import BASE_CARD

# These only say where something was loaded from, and the libraries set them anew at each load.
ORIGIN_KEY = re.compile(r"(.*_)?(name_or_path|file|dir)")
PATH_KEY = re.compile(r"(.*_)?(path|folder|directory|root)")
# A label, a token or a prompt may look like a path.
TEXT_KEY = re.compile(r"id2label|label2id|label_.*|prompts|chat_template|.*tokens?(_decoder)?")
PATH_IN_TEXT = re.compile(r"(?:(?<=[\s\[(\"'`=])|(?<=huggingface\.co/))/[\w.@+-]+(?:/[\w.@+-]+)+")


def rewrite_json(path: Path, edit: Callable[[Json], Json]) -> None:
    """Apply `edit` to a config, if there is one. A file that this would not change keeps its bytes."""
    original = table_in(path)
    if path.exists() and (edited := edit(original)) != original:
        path.write_text(json.dumps(edited, indent=2) + "\n", encoding="utf-8")


def remove_local_paths(draft: Path) -> None:
    """Rewrite those of a draft's configs, and the source's card, that hold a local path."""
    for path in draft.rglob("*config*.json"):
        rewrite_json(path, without_local_paths)
    if (card := draft / BASE_CARD).exists():
        text = card.read_bytes().decode("utf-8", "surrogateescape")
        card.write_bytes(PATH_IN_TEXT.sub(lambda match: _shortened(match[0]), text).encode("utf-8", "surrogateescape"))


def without_local_paths(value: Any, key: str = "") -> Any:
    """Return JSON without the keys that record a local origin, and with other local paths cut to their last name."""
    if TEXT_KEY.fullmatch(key):
        return value
    if isinstance(value, dict):
        return {name: without_local_paths(item, name) for name, item in value.items() if not _is_origin(name, item)}
    if isinstance(value, list):
        return [without_local_paths(item, key) for item in value]
    if not isinstance(value, str):
        return value
    return PurePath(value).name if PATH_KEY.fullmatch(key) and _is_anchored(value) else _shortened(value)


def _is_origin(key: str, value: Any) -> bool:
    if not (ORIGIN_KEY.fullmatch(key) and isinstance(value, str)):
        return False
    return _is_anchored(value) or (value.count("/") > 1 and "://" not in value)  # A hub id has one slash.


def _is_anchored(text: str) -> bool:
    return re.match(r"/|~|\.\.?/|[A-Za-z]:[\\/]", text) is not None


def _shortened(text: str) -> str:
    """Return the last name of a path in a home folder or on one of this machine's disks, and other text as it is."""
    parts = PurePath(text).parts
    is_local = len(parts) > 2 and parts[0] == "/" and (parts[1] in ("home", "Users") or os.path.isdir(f"/{parts[1]}"))  # noqa: PTH112 (never raises)
    return parts[-1] if is_local else text
