"""Finding a model's files, in a folder or on the hub, and saying what to do when that fails."""

import re
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors as hub_errors

from prunelab.errors import InputError
from prunelab.files import Json, digest_files, read_json
from prunelab.specs.jobs import FORMAT

RECORD = "prunelab.json"
SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
OTHER_COPIES = ["*/*", "consolidated*", "training_args.bin"]


@dataclass(frozen=True)
class Source:
    name: str
    path: Path
    fingerprint: str  # the hub's commit, or a hash of the folder's files
    allow_pickle: bool = False
    trust_remote_code: bool = False

    @property
    def config(self) -> Json:
        try:
            return read_json(self.path / "config.json")
        except (OSError, ValueError) as error:
            raise InputError(f"{self.name} has no readable config.json. Give a timm or transformers model.") from error

    @property
    def record(self) -> Json:
        """What prunelab did to this model, if anything."""
        record = read_json(self.path / RECORD) if (self.path / RECORD).exists() else {}
        if record.get("format", FORMAT) > FORMAT:
            raise InputError(
                f"{self.name} was saved by a newer prunelab (format {record['format']}). Upgrade prunelab."
            )
        return record

    @property
    def is_timm(self) -> bool:
        return "pretrained_cfg" in self.config or "architecture" in self.config

    @property
    def is_image(self) -> bool:
        return self.is_timm or ("num_channels" in self.config and "vocab_size" not in self.config)

    @property
    def loading_options(self) -> Json:
        return {"use_safetensors": None if self.allow_pickle else True, "trust_remote_code": self.trust_remote_code}


def locate(name: str, *, allow_pickle: bool = False, trust_remote_code: bool = False, weights: bool = True) -> Source:
    """The model's local folder, downloaded if need be."""
    path = Path(name)
    if path.is_dir():
        endings = (".json", ".safetensors", ".bin", ".jinja", ".model")
        fingerprint = digest_files(each for each in path.iterdir() if each.suffix in endings) if weights else ""
    elif path.is_absolute():
        raise InputError(f"{name} is not a folder. Give the folder that holds the model's config.json.")
    else:
        wanted = SMALL_FILES + ["*.safetensors"] * weights + ["*.py"] * trust_remote_code
        path = _download(name, wanted)
        if weights and allow_pickle and not any(path.glob("*.safetensors")):
            path = _download(name, ["*.bin"])
        fingerprint = path.name
    source = Source(name, path, fingerprint, allow_pickle, trust_remote_code)
    if source.config and weights and not any(path.glob("*.safetensors")) and not allow_pickle:
        raise InputError(f"{name} has no safetensors weights. If you trust its pickle files, add --allow-pickle.")
    return source


def _download(name: str, patterns: list[str]) -> Path:
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns, ignore_patterns=OTHER_COPIES))
    except (hub_errors.HfHubHTTPError, hub_errors.LocalEntryNotFoundError, hub_errors.HFValidationError) as error:
        raise InputError(hub_remedy(name, error)) from error


def hub_remedy(name: str, error: BaseException) -> str:
    cause = error.__cause__ if isinstance(error.__cause__, hub_errors.HfHubHTTPError) else error
    status = getattr(getattr(cause, "response", None), "status_code", None)
    if isinstance(cause, hub_errors.GatedRepoError):
        return f"{name} is gated. Accept its terms at https://huggingface.co/{name}, then run `hf auth login`."
    if isinstance(cause, hub_errors.HFValidationError):
        return f"{name} is neither a folder nor a hub id such as facebook/dinov2-small."
    if status in (401, 403, 404):
        return (
            f"There is no folder {name}, and the hub has no such model for you. Check the id, or run `hf auth login`."
        )
    return f"The hub cannot be reached and {name} is not cached. Go online and unset HF_HUB_OFFLINE, or give a folder."


def load_failure(source: Source, error: Exception) -> InputError:
    if "trust_remote_code" in str(error):
        return InputError(f"{source.name} needs its own code to load. If you trust it, add --trust-remote-code.")
    first_line = re.split(r"\n", str(error).strip())[0]
    return InputError(f"Cannot load {source.name}: {first_line}")
