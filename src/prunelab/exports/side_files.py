"""What a checkpoint has beside its weights: tokenizer, processor, templates, licence. Nothing else is exported."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from prunelab.files import RECORD, is_card
from prunelab.model_files import BASE_CARD, is_licence, is_standard_file, model_side_files
from prunelab.models.source import Source
from prunelab.models.stored import as_stock, weight_files

# The libraries have parsed these as the model's, wherever a link leads.
ALWAYS_LOADED = ("config.json", "tokenizer.json", "tokenizer_config.json", "preprocessor_config.json")


@contextmanager
def _side_files(source: Source) -> Iterator[dict[str, Path]]:
    """Yield the files that an export takes along, by their names in it."""
    with as_stock(source, weights=False) as stock:
        homes = [each.resolve() for each in (source.path, source.adapter, stock.path) if each]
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
    """A model card opens with metadata, such as its licence. Any other README may be private notes."""
    start = readme.read_bytes()[:1000]
    return start.startswith((b"---\n", b"---\r\n")) and not is_card(readme)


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
        and not is_card(path)
    ]


def copy_licences(source: Source, draft: Path) -> None:
    with _side_files(source) as files:
        for name in filter(is_licence, files):
            shutil.copyfile(files[name], draft / name)


def copy_side_files(source: Source, draft: Path, *, replace: bool = True) -> None:
    with _side_files(source) as files:
        for name, path in files.items():
            if replace or not (draft / name).exists():
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, draft / name)
