"""Finding a model's files, in a folder or on the hub, and saying what to do when that fails."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors as hub_errors

from prunelab.errors import FETCH_FIRST, InputError, NotFetchedError
from prunelab.files import RECORD, Json, did_you_mean, read_json
from prunelab.models.adapter_files import ADAPTER_CONFIG, adapter_settings, head_settings
from prunelab.models.embedder_files import MODULES, module_folders
from prunelab.models.fingerprints import folder_fingerprint
from prunelab.seen_data import with_seen_data
from prunelab.specs.jobs import FORMAT

SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
OTHER_COPIES = ["*/*", "consolidated*", "training_args.bin"]
# No model needs these to load, but its export must have them.
SIDE_FILES = ["LICEN[CS]E*", "NOTICE*", "*_POLICY*", "*.py", "*.spm", "additional_chat_templates/*"]


@dataclass(frozen=True)
class Source:
    name: str
    path: Path
    fingerprint: str  # the hub's commit, or a hash of the folder's files
    allow_pickle: bool = False
    trust_remote_code: bool = False
    adapter: Path | None = None  # the folder of a peft adapter, to be merged into the weights at `path`
    supplied: frozenset[str] = frozenset()  # tensors that may be missing at `path`, since an adapter brings them

    @property
    def config(self) -> Json:
        """Its config.json, with the class and the labels that its adapter was trained with."""
        config = _table_in(self.path / "config.json", f"{self.name} has no readable config.json.")
        if self.adapter:
            config |= head_settings(self.adapter, config, allow_pickle=self.allow_pickle)
        return config

    @property
    def embedder_folder(self) -> Path | None:
        """The folder with its sentence-transformers files, if it has any. An adapter's own come first."""
        return next((each for each in (self.adapter, self.path) if each and (each / MODULES).exists()), None)

    @property
    def record(self) -> Json:
        """What prunelab did to this model, if anything."""
        path = self.path / RECORD
        record = _table_in(path, f"The {RECORD} of {self.name} is damaged.") if path.exists() else {}
        if record.get("format", FORMAT) > FORMAT:
            raise InputError(
                f"{self.name} was saved by a newer prunelab (format {record['format']}). Upgrade prunelab."
            )
        return with_seen_data(record)

    @property
    def repository(self) -> str | None:
        """The hub id of the weights at `path`, unless the user gave them as a folder."""
        folder = self.path.parents[1].name if self.path.parent.name == "snapshots" else ""
        if not folder.startswith("models--") or Path(self.name) == self.path:
            return None
        return folder.removeprefix("models--").replace("--", "/")

    @property
    def is_timm(self) -> bool:
        return "pretrained_cfg" in self.config or "architecture" in self.config

    @property
    def loading_options(self) -> Json:
        return {"use_safetensors": None if self.allow_pickle else True, "trust_remote_code": self.trust_remote_code}


def _table_in(path: Path, problem: str) -> Json:
    with suppress(OSError, ValueError):
        if isinstance(table := read_json(path), dict):
            return table
    raise InputError(f"{problem} Give a timm or transformers model.")


def locate(
    name: str,
    *,
    revision: str | None = None,
    allow_pickle: bool = False,
    trust_remote_code: bool = False,
    weights: bool = True,
) -> Source:
    """The model's local folder, downloaded if need be. A `revision` may also be the fingerprint of an earlier call."""
    own_revision, _, base_revision = (revision or "").partition("+")
    path = Path(name)
    if path.is_dir():
        fingerprint = folder_fingerprint(path, own_revision) if weights else ""
    elif path.is_absolute():
        raise InputError(f"{name} is not a folder. Give the folder that holds the model's config.json.")
    else:
        path = _download(
            name, own_revision or None, SMALL_FILES + ["*.safetensors"] * weights + ["*.py"] * trust_remote_code
        )
        if weights and allow_pickle and not any(path.glob("*.safetensors")):
            _download(name, path.name, ["*.bin"])
        if folders := module_folders(path):  # sentence-transformers keeps its pooling in a subfolder
            endings = ["json", "safetensors"] if weights else ["json"]
            _download(name, path.name, [f"{folder}/*.{ending}" for folder in folders for ending in endings], [])
        fingerprint = path.name
    adapter = path if (path / ADAPTER_CONFIG).exists() else None
    source = Source(name, path, fingerprint, allow_pickle, trust_remote_code, adapter)
    if adapter and weights and not allow_pickle and not (adapter / "adapter_model.safetensors").exists():
        raise InputError(f"The adapter in {name} has no safetensors weights. If you trust it, add --allow-pickle.")
    own_weights = [each for each in path.glob("*.safetensors") if not each.name.startswith("adapter_model")]
    if adapter and not (
        (path / "config.json").exists() and (own_weights or any(path.glob("pytorch_model*")) or not weights)
    ):
        return _on_its_base(source, base_revision, weights)
    if source.config and weights and not own_weights and not allow_pickle:
        raise InputError(f"{name} has no safetensors weights. If you trust its pickle files, add --allow-pickle.")
    return source


def _on_its_base(adapter: Source, revision: str, weights: bool) -> Source:
    settings = adapter_settings(adapter.path)
    name = settings.get("base_model_name_or_path") or ""
    folder = next((each for each in (Path(name), adapter.path.parent / name) if name and each.is_dir()), None)
    advice = (
        f"{adapter.name} is an adapter, and its base model is needed too: base_model_name_or_path in {ADAPTER_CONFIG}"
    )
    if not name or (folder and (folder / ADAPTER_CONFIG).exists()):
        raise InputError(f"{advice} must name one that has no adapter of its own.")
    try:
        base = locate(
            str(folder.resolve()) if folder else name,
            revision=revision or settings.get("revision"),
            allow_pickle=adapter.allow_pickle,
            trust_remote_code=adapter.trust_remote_code,
            weights=weights,
        )
    except InputError as error:
        raise type(error)(f"{advice} names {name}. {error}") from error
    return replace(adapter, path=base.path, fingerprint=f"{adapter.fingerprint}+{base.fingerprint}")


def _download(name: str, revision: str | None, patterns: list[str], ignored: list[str] = OTHER_COPIES) -> Path:
    try:
        return Path(
            huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns=ignored)
        )
    except hub_errors.RevisionNotFoundError as error:
        raise InputError(f"{name} has no revision {revision}. Give --revision a branch, tag or commit.") from error
    except (hub_errors.HfHubHTTPError, hub_errors.LocalEntryNotFoundError, hub_errors.HFValidationError) as error:
        raise hub_failure(name, error) from error


def fetch_side_files(source: Source) -> bool:
    """For a hub model, get what only an export needs. False if the hub could not be asked."""
    if not (name := source.repository):
        return True
    try:
        huggingface_hub.snapshot_download(name, revision=source.path.name, allow_patterns=SIDE_FILES)
    except (hub_errors.HfHubHTTPError, hub_errors.LocalEntryNotFoundError):
        return False
    return True


def hub_failure(name: str, error: BaseException) -> InputError:
    cause = error.__cause__ if isinstance(error.__cause__, hub_errors.HfHubHTTPError) else error
    status = getattr(getattr(cause, "response", None), "status_code", None)
    if isinstance(cause, hub_errors.GatedRepoError):
        return InputError(
            f"{name} is gated. Accept its terms at https://huggingface.co/{name}, then run `hf auth login`."
        )
    if isinstance(cause, hub_errors.HFValidationError):
        return InputError(f"{name} is neither a folder nor a hub id such as facebook/dinov2-small.{did_you_mean(name)}")
    if status in (401, 403, 404):
        return InputError(
            f"There is no folder {name}, and the hub has no such model for you.{did_you_mean(name)} "
            "Check the id, or run `hf auth login`."
        )
    why = "HF_HUB_OFFLINE is set" if huggingface_hub.is_offline_mode() else "The hub cannot be reached"
    return NotFetchedError(f"{why}, and {name} is not cached.{did_you_mean(name)} {FETCH_FIRST}, or give a folder.")


def load_failure(source: Source, error: Exception) -> InputError:
    if "trust_remote_code" in str(error):
        return InputError(f"{source.name} needs its own code to load. If you trust it, add --trust-remote-code.")
    first_line = str(error).strip().partition("\n")[0]
    return InputError(f"Cannot load {source.name}: {first_line}")
