"""The folder that a run exports to. Only a model's own files in it are ever replaced, and a kill loses nothing."""

import filecmp
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from prunelab.errors import InputError
from prunelab.files import RECORD, is_card, open_to_colleagues, read_json, write_json

# Left beside a new model, these would be loaded with it or in place of it.
MODEL_FILES = (
    *("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json", "pruned.safetensors"),
    *("pytorch_model.bin", "pytorch_model-*-of-*.bin", "pytorch_model.bin.index.json"),
    *("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"),
    *("config.json", "generation_config.json", RECORD),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
)
# These may also be the user's, so they go only to make way for the new model's file of that name.
REPLACEABLE = (
    *("vocab.json", "vocab.txt", "merges.txt", "*.model", "*.tiktoken", "*.spm", "tekken.json"),
    *("model.onnx", "model.onnx.data", "model.gguf", "*.safetensors"),
    *("configuration_*.py", "modeling_*.py", "tokenization_*.py", "processing_*.py", "image_processing_*.py"),
)
OWN_FILES = {"onnx": ("model.onnx", "model.onnx.data"), "gguf": ("model.gguf", "Modelfile")}  # where a record says so
MODEL_KEYS = ("model_type", "architectures", "architecture", "pretrained_cfg")
OTHER_CARD = "README.prunelab.md"
MANIFEST = ".files.json"


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, each) and name.count("/") == each.count("/") for each in patterns)


def _table_in(path: Path) -> dict[str, object]:
    with suppress(OSError, ValueError):
        if isinstance(table := read_json(path), dict):
            return table
    return {}


@dataclass(frozen=True)
class Destination:
    """A draft lies inside `out` if that exists, since it may be a mount point; else beside it, to be renamed whole."""

    out: Path
    run: str
    overwrite: bool = False

    def _drafts(self) -> list[Path]:
        return [self.out / f".prunelab-{self.run}.partial", self.out.parent / f".{self.out.name}.{self.run}.partial"]

    @property
    def _finished_draft(self) -> Path | None:
        return next((draft for draft in self._drafts() if (draft / MANIFEST).exists()), None)

    @property
    def record(self) -> Path:
        return self.out / RECORD

    @property
    def _is_published(self) -> bool:
        return self.out.exists() and _table_in(self.record).get("run") == self.run

    @property
    def is_written(self) -> bool:
        return self._finished_draft is not None or self._is_published  # in the order that they come about

    def check(self) -> None:
        """Refuse, before any work, a folder that must not or cannot be written to."""
        self._check_contents()
        try:
            (trial := self._new_draft().with_suffix(".trial")).mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):  # another worker of this run
                trial.rmdir()
        except OSError as error:
            raise InputError(f"Cannot write to {self.out}: {error.strerror}. Choose another --out.") from error

    def _check_contents(self) -> None:
        out = self.out
        if out.is_file():
            raise InputError(f"{out} is a file. Give --out a new folder.")
        names = [path.name for path in out.iterdir()] if out.is_dir() else []
        if self._is_published or all(name == "lost+found" or name.startswith(".prunelab-") for name in names):
            return
        if not self.overwrite:
            raise InputError(f"{out} already exists. Choose another --out, or add --overwrite.")
        is_adapter = "adapter_config.json" in names and "config.json" not in names
        if (
            not is_adapter
            and "run" not in _table_in(self.record)
            and not any(key in _table_in(out / "config.json") for key in MODEL_KEYS)
        ):
            raise InputError(f"{out} is not a model folder, so --overwrite will not write to it. Choose another --out.")

    def _new_draft(self) -> Path:
        return self._drafts()[0 if self.out.is_dir() else 1]

    def discard(self) -> None:
        # The first release named its drafts at random.
        earlier = [
            path
            for path in self.out.parent.glob(".*." + "[0-9a-f]" * 8 + ".partial")
            if path.name[1:-17] == self.out.name
        ]
        for draft in self._drafts() + earlier:
            shutil.rmtree(draft, ignore_errors=True)

    @contextmanager
    def drafting(self) -> Iterator[Path]:
        """An empty folder, which is ready to be published if the block succeeds."""
        self.discard()
        (draft := self._new_draft()).mkdir(parents=True)
        try:
            yield draft
            for weights in draft.glob("*.safetensors"):
                open_to_colleagues(weights)
            write_json(draft / MANIFEST, [str(path.relative_to(draft)) for path in draft.rglob("*") if path.is_file()])
        except BaseException:
            self.discard()
            raise

    def publish(self) -> list[str]:
        """Move the draft in. After a kill it goes on where it was. Returns notes on files that were in the way."""
        notes = []
        if draft := self._finished_draft:
            notes = self._move_in(draft)
        elif not self._is_published:
            raise InputError(f"The draft of {self.out} was deleted. Resume the run to make it again.")
        if self.out.is_dir():
            (self.out / MANIFEST).unlink(missing_ok=True)
        self.discard()
        return notes

    def _move_in(self, draft: Path) -> list[str]:
        out, names, notes = self.out, read_json(draft / MANIFEST), list[str]()
        if not out.exists():
            draft.rename(out)
            return notes
        if all((draft / name).exists() for name in names):  # no file has been moved yet
            self._check_contents()
        earlier_format = "onnx" if _onnx_is_ours(out) else str(_table_in(self.record).get("export"))
        ours = MODEL_FILES + OWN_FILES.get(earlier_format, ())
        for path in [path for pattern in ours for path in out.glob(pattern)]:
            if str(path.relative_to(out)) not in names:
                path.unlink()
        # The config marks a model folder, so it comes first; the record marks a finished one.
        for name in sorted(names, key=lambda name: (name != "config.json", name == RECORD)):
            new, target = draft / name, out / name
            if not new.exists():
                continue
            if target.exists() and not _matches(name, ours + REPLACEABLE) and not is_card(target):
                if name != "README.md":
                    if not filecmp.cmp(new, target, shallow=False):
                        notes.append(f"{name} in {out} is not the model's, so it is kept.")
                    continue
                notes.append(f"README.md in {out} is kept. The model card is {OTHER_CARD}.")
                target = out / OTHER_CARD
            target.parent.mkdir(parents=True, exist_ok=True)
            new.replace(target)
        return notes


def _onnx_is_ours(out: Path) -> bool:
    return any(is_card(card) and "\nonnx = true\n" in card.read_text("utf-8") for card in out.glob("README*.md"))
