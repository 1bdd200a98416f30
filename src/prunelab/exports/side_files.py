"""What a checkpoint has beside its weights: tokenizer, processor, templates, licence. Nothing else is exported.

Libraries save the paths that they loaded from in configs and metadata. An export keeps none of those.
"""

import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath
from typing import Any

from huggingface_hub import metadata_load
from yaml import YAMLError

from prunelab.files import RECORD, Json, is_model_card, json_object_in
from prunelab.model_files import BASE_CARD, is_licence, is_standard_file, model_side_files
from prunelab.models.source import Source, fetch_side_files
from prunelab.models.stored import plain_checkpoint, weight_files

# The libraries have parsed these as the model's, wherever a link leads.
ALWAYS_LOADED = ("config.json", "tokenizer.json", "tokenizer_config.json", "preprocessor_config.json")
# These only say where something was loaded from, and the libraries set them anew at each load.
ORIGIN_KEY = re.compile(r"(.*_)?(name_or_path|file|dir)")
PATH_KEY = re.compile(r"(.*_)?(path|folder|directory|root)")
# A label, a token or a prompt may look like a path.
TEXT_KEY = re.compile(r"id2label|label2id|label_.*|prompts|chat_template|.*tokens?(_decoder)?")
INHERITED_KEYS = ("license", "license_name", "license_link", "language")
PATH_IN_TEXT = re.compile(r"(?:(?<=[\s\[(\"'`=])|(?<=huggingface\.co/))/[\w.@+-]+(?:/[\w.@+-]+)+")


@contextmanager
def _side_files(source: Source) -> Iterator[dict[str, Path]]:
    """Yield the files that an export takes along, by their names in it."""
    with plain_checkpoint(source, weights=False) as stock:
        homes = [folder.resolve() for folder in (source.path, source.adapter, stock.path) if folder]
        paths = {name: stock.path / name for name in [*model_side_files(stock.path), "README.md"]}
        taken = {
            name: path for name, path in paths.items() if path.is_file() and _may_follow(name, path.resolve(), homes)
        }
        if (readme := taken.pop("README.md", None)) and _is_publishers_card(readme):
            taken[BASE_CARD] = readme
        yield taken


def _may_follow(name: str, target: Path, homes: list[Path]) -> bool:
    """Return whether `target`, the real file behind `name`, is the model's and not another of the user's files."""
    if name in ALWAYS_LOADED or any(map(target.is_relative_to, homes)):
        return True
    # A snapshot in the hub's cache consists of links to its blobs.
    caches = [home.parents[2] for home in homes if home.match("models--*/snapshots/*")]
    if "blobs" in target.parts and (target.match("models--*/blobs/*") or any(map(target.is_relative_to, caches))):
        return True
    # A fine-tuned model often shares the files of its base model.
    return target.name == name and is_standard_file(name) and (target.parent / "config.json").exists()


def _is_publishers_card(readme: Path) -> bool:
    """Return whether it opens with a card's metadata, such as its licence. Any other README may be private notes."""
    start = readme.read_bytes()[:1000]
    return start.startswith((b"---\n", b"---\r\n")) and not is_model_card(readme)


def fetch_licence(source: Source | None) -> list[str]:
    """Download the side files that only an export needs. Return a note if that fails."""
    is_whole = source is None or fetch_side_files(source)
    return [] if is_whole else ["The hub cannot be reached, so the export may lack its licence."]


def card_metadata(source: Source) -> Json:
    """Return the licence and the languages that the source's card declares. An adapter's own card comes first."""
    found: Json = {}
    for folder in filter(None, (source.path, source.adapter)):
        with suppress(OSError, ValueError, YAMLError):  # A README need not be a card.
            declared = metadata_load(folder / "README.md") or {}
            found |= {key: declared[key] for key in INHERITED_KEYS if _is_text(declared.get(key))}
    return found


def _is_text(value: Any) -> bool:
    return all(isinstance(part, str) for part in (value if isinstance(value, list) else [value]))


def left_behind(source: Source) -> list[str]:
    """Return the names in the model's folder that an export leaves out, such as data and other copies of weights."""
    with _side_files(source) as files:
        taken = {path.name if name == BASE_CARD else name.partition("/")[0] for name, path in files.items()}
    taken |= {RECORD, BASE_CARD, *(path.name for path in weight_files(source))}
    return [
        path.name + ("/" if path.is_dir() else "")
        for folder in dict.fromkeys(filter(None, (source.adapter, source.path)))
        for path in sorted(folder.glob("[!.]*"))
        if path.name not in taken
        and not path.name.endswith(".index.json")
        and not path.name.startswith(("adapter_config.", "adapter_model."))
        and not is_model_card(path)
    ]


def copy_side_files(source: Source, draft: Path, *, replace: bool = True, licences_only: bool = False) -> None:
    with _side_files(source) as files:
        for name, path in files.items():
            target = draft / name
            if (replace or not target.exists()) and (is_licence(name) or not licences_only):
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, target)


def rewrite_json(path: Path, edit: Callable[[Json], Json]) -> None:
    """Apply `edit` to a config, if there is one. A file that this would not change keeps its bytes."""
    original = json_object_in(path)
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
    if len(parts) <= 2 or parts[0] != "/":
        return text
    is_local = parts[1] in ("home", "Users") or os.path.isdir(f"/{parts[1]}")  # noqa: PTH112 (never raises)
    return parts[-1] if is_local else text
