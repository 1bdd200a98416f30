"""What a checkpoint has beside its weights: tokenizer, processor, templates, licence."""

import shutil
from pathlib import Path

from prunelab.files import RECORD, is_card
from prunelab.models.source import Source
from prunelab.models.stored import weight_files

WEIGHT_ENDINGS = (
    *(".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".onnx.data", ".onnx_data"),
    *(".h5", ".msgpack", ".ot", ".tflite", ".mlmodel"),
)
LARGEST_BYTES = 100 << 20
BASE_CARD = "README.base.md"


def side_files(source: Source) -> tuple[list[Path], list[str]]:
    """Those that an export takes along, and the names of the others: more copies of the weights, and a user's own."""
    loaded, taken, left = weight_files(source), [], []
    folders = _model_folders(source)
    for path in sorted(source.path.iterdir()):
        if path in loaded or path.name == RECORD or path.name.endswith(".index.json") or is_card(path):
            continue
        if path.name.startswith("."):  # version control, caches, secrets
            continue
        if path.is_dir() and path.name in folders:
            taken += [each for each in sorted(path.rglob("*")) if each.is_file()]
        elif path.is_file() and not path.name.endswith(WEIGHT_ENDINGS) and path.stat().st_size <= LARGEST_BYTES:
            taken.append(path)
        else:
            left.append(path.name + "/" * path.is_dir())
    return taken, left


def _model_folders(source: Source) -> set[str]:
    """A processor may keep parts in folders, and so does sentence-transformers."""
    marks = ("tokenizer_config.json", "preprocessor_config.json")
    return {
        path.name
        for path in source.path.iterdir()
        if path.name == "additional_chat_templates"
        or (path.name[0].isdigit() and (source.path / "modules.json").exists())
        or (path.is_dir() and any((path / each).exists() for each in marks) and not (path / "config.json").exists())
    }


def copy_licences(source: Source, draft: Path) -> None:
    for path in side_files(source)[0]:
        if path.name.upper().startswith(("LICEN", "NOTICE", "USE_POLICY")):
            shutil.copyfile(path, draft / path.name)


def copy_side_files(source: Source, draft: Path, *, replace: bool = True) -> None:
    for path in side_files(source)[0]:
        name = path.relative_to(source.path)
        target = draft / (BASE_CARD if str(name) == "README.md" else name)
        if replace or not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target)
