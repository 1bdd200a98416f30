"""Finding a model's files, in a folder or on the hub, and saying what to do when that fails."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors

from prunelab.errors import FETCH_FIRST, InputError, NotFetchedError
from prunelab.files import RECORD, Json, did_you_mean, digest, digest_files, read_json
from prunelab.model_files import BASE_CARD, is_licence, model_side_files
from prunelab.models.adapter_files import ADAPTER_CONFIG, adapter_settings, head_settings
from prunelab.models.embedder_files import MODULES, module_folders
from prunelab.seen_data import with_seen_data
from prunelab.specs.jobs import FORMAT

SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
OTHER_COPIES = ["*/*", "consolidated*", "training_args.bin"]
# No model needs these to load, but its export must have them.
SIDE_FILES = ["LICEN[CS]E*", "NOTICE*", "*_POLICY*", "README.md", "*.py", "*.spm", "additional_chat_templates/*"]
# These are hashed beside the files that an export takes along. Others are not, since a log may grow during a run.
WEIGHTS = ("*.safetensors", "*.bin", "*.pth", "*.index.json", ADAPTER_CONFIG, "hf_quant_config.json", RECORD)
RELEASE_0_2_ENDINGS = (".json", ".safetensors", ".bin", ".jinja", ".model")


@dataclass(frozen=True)
class Source:
    """The local files of a model, and what the user allows in loading them."""

    name: str
    path: Path
    fingerprint: str  # the hub's commit, or a hash of the folder's files
    allow_pickle: bool = False
    trust_remote_code: bool = False
    adapter: Path | None = None  # the folder of a peft adapter, to be merged into the weights at `path`
    supplied: frozenset[str] = frozenset()  # tensors that may be missing at `path`, since an adapter brings them

    @property
    def config(self) -> Json:
        """The contents of config.json, with the class and the labels that its adapter was trained with."""
        config = _table_in(self.path / "config.json", f"{self.name} has no readable config.json.")
        if self.adapter:
            config |= head_settings(self.adapter, config, allow_pickle=self.allow_pickle)
        return config

    @property
    def embedder_folder(self) -> Path | None:
        """The folder with its sentence-transformers files, if it has any. An adapter's own come first."""
        return next((path for path in (self.adapter, self.path) if path and (path / MODULES).exists()), None)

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

    def load_part(self, auto_class: str) -> Any:
        """Load the config, tokenizer or processor with the Auto class of transformers that has this name."""
        import transformers

        return getattr(transformers, auto_class).from_pretrained(self.path, trust_remote_code=self.trust_remote_code)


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
    """Find the model's folder, or download it. A `revision` may also be the fingerprint from an earlier call."""
    revision, _, base_revision = (revision or "").partition("+")
    path = Path(name)
    if path.is_dir():
        fingerprint = _folder_fingerprint(path, revision) if weights else ""
    elif path.is_absolute():
        raise InputError(f"{name} is not a folder. Give the folder that holds the model's config.json.")
    else:
        patterns = list(SMALL_FILES)
        if weights:
            patterns.append("*.safetensors")
        if trust_remote_code:
            patterns.append("*.py")
        path = _download(name, revision or None, patterns)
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
    has_safetensors = any(not file.name.startswith("adapter_model") for file in path.glob("*.safetensors"))
    has_weights = has_safetensors or any(path.glob("pytorch_model*"))
    if adapter and (not (path / "config.json").exists() or (weights and not has_weights)):
        return _on_its_base(source, base_revision, weights)
    if source.config and weights and not has_safetensors and not allow_pickle:
        raise InputError(f"{name} has no safetensors weights. If you trust its pickle files, add --allow-pickle.")
    return source


def _folder_fingerprint(folder: Path, pinned: str) -> str:
    """Hash the names and contents of the model's files. `pinned` is what the same run recorded earlier, if anything."""
    names = {name for name in model_side_files(folder) if not is_licence(name) and name != BASE_CARD}
    names |= {path.name for pattern in WEIGHTS for path in folder.glob(pattern) if path.is_file()}
    fingerprint = digest([(name, digest_files([folder / name])) for name in sorted(names)])
    # A run of release 0.2 finds its finished cells only under the fingerprint that it stored.
    hashed_then = (path for path in folder.iterdir() if path.suffix in RELEASE_0_2_ENDINGS and path.is_file())
    return pinned if pinned and pinned != fingerprint and pinned == digest_files(hashed_then) else fingerprint


def _on_its_base(adapter: Source, revision: str, weights: bool) -> Source:
    """Return the source of an adapter whose folder lacks the base model's weights."""
    settings = adapter_settings(adapter.path)
    name = settings.get("base_model_name_or_path") or ""
    folder = next((path for path in (Path(name), adapter.path.parent / name) if name and path.is_dir()), None)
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
        raise _hub_failure(name, error) from error


def fetch_side_files(source: Source) -> bool:
    """Download the files of a hub model that only an export needs. Return False if the hub cannot be reached."""
    if not (name := source.repository):
        return True
    try:
        huggingface_hub.snapshot_download(name, revision=source.path.name, allow_patterns=SIDE_FILES)
    except (hub_errors.HfHubHTTPError, hub_errors.LocalEntryNotFoundError):
        return False
    return True


def _hub_failure(name: str, error: BaseException) -> InputError:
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
