"""The fingerprint of a model's folder, which changes whenever a file that decides the model's outputs does."""

from pathlib import Path

from prunelab.files import RECORD, digest, digest_files
from prunelab.model_files import BASE_CARD, is_licence, model_side_files

# Beside the files that an export takes along. Not every file, since a log beside a model may grow during a run.
WEIGHTS = ("*.safetensors", "*.bin", "*.pth", "*.index.json", "adapter_config.json", "hf_quant_config.json", RECORD)
FIRST_FORM_ENDINGS = (".json", ".safetensors", ".bin", ".jinja", ".model")


def folder_fingerprint(folder: Path, pinned: str | None = None) -> str:
    """Hash the names and contents of the model's files. `pinned` is what the same run recorded earlier, if anything."""
    names = {name for name in model_side_files(folder) if not is_licence(name) and name != BASE_CARD}
    names |= {path.name for pattern in WEIGHTS for path in folder.glob(pattern) if path.is_file()}
    fingerprint = digest([(name, digest_files([folder / name])) for name in sorted(names)])
    if pinned and pinned != fingerprint and pinned == _first_form(folder):
        return pinned
    return fingerprint


def _first_form(folder: Path) -> str:
    """Return the fingerprint that runs of release 0.2.0 stored. Such a run finds its finished cells only under it."""
    return digest_files(each for each in folder.iterdir() if each.suffix in FIRST_FORM_ENDINGS and each.is_file())
