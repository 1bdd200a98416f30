"""The folder or file that a run exports to. Only a model's own files are ever replaced, and a kill loses nothing."""

import filecmp
import glob
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from prunelab.errors import InputError
from prunelab.files import (
    MODELFILE,
    RECORD,
    inherit_permissions,
    is_model_card,
    json_object_in,
    read_json,
    strings_in,
    write_json,
)
from prunelab.formats import BESIDE_DEFAULT, FORMATS, Format, single_files
from prunelab.model_files import is_standard_file, matches, model_side_files
from prunelab.specs.jobs import Spec

# Left beside a new model, these would be loaded with it or in place of it.
WEIGHTS = (
    *("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json", "pruned.safetensors"),
    *("pytorch_model.bin", "pytorch_model-*-of-*.bin", "pytorch_model.bin.index.json"),
    *("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"),
)
MODEL_KEYS = ("model_type", "architectures", "architecture", "pretrained_cfg")
CARD, OTHER_CARD = "README.md", "README.prunelab.md"
TEMPLATES = "additional_chat_templates."  # A folder's files are named with a dot in place of the slash.
MANIFEST = ".files.json"  # It lists a draft's files, and so marks the draft as finished.
MOVES = ".moves.json"  # It holds a draft's `Moves`, and so marks that they have begun.


@dataclass
class Moves:
    """How a draft goes into place. It is saved before the first file moves, so that a resume can finish the job."""

    targets: dict[str, str] = field(default_factory=dict)  # for each file of the draft, its name in the folder
    stale: list[str] = field(default_factory=list)  # the earlier model's files that no new one replaces
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Destination:
    """A draft lies inside `out` if that exists, since it may be a mount point; else beside it, to be renamed whole."""

    out: Path
    run: str
    overwrite: bool = False

    def _drafts(self) -> list[Path]:
        inside = self.out / f".prunelab-{self.run}.partial"
        beside = self.out.parent / f".{self.out.name}.{self.run}.partial"
        return [inside, beside]

    @property
    def finished_draft(self) -> Path | None:
        return next((draft for draft in self._drafts() if (draft / MANIFEST).exists()), None)

    @property
    def record(self) -> Path:
        return self.out / RECORD

    @property
    def _is_published(self) -> bool:
        return self.out.exists() and json_object_in(self.record).get("run") == self.run

    @property
    def is_written(self) -> bool:
        # These are asked in the order in which they come about.
        return bool(self.finished_draft or self._is_published or self._set_aside)

    @property
    def is_half_moved(self) -> bool:
        """Whether a kill left the new model partly in its draft and partly in place."""
        if not (draft := self.finished_draft):
            return False
        return (draft / MOVES).exists() or not all((draft / name).exists() for name in read_json(draft / MANIFEST))

    def _spare_folders(self) -> list[Path]:
        """Return the places for a model that must not replace `out`. The second serves if `out` is a mount point."""
        return [self.out.parent / f"{self.out.name}.unmet-{self.run}", self.out / f"unmet-{self.run}"]

    @property
    def _set_aside(self) -> Path | None:
        return next((folder for folder in self._spare_folders() if folder.is_dir()), None)

    def check(self) -> None:
        """Refuse, before any work, a folder that must not or cannot be written to."""
        self.check_contents()
        try:
            trial = self._new_draft().with_suffix(".trial")
            trial.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):  # Another worker of this run may have removed it.
                trial.rmdir()
        except OSError as error:
            raise InputError(f"Cannot write to {self.out}: {error.strerror}. Choose another --out.") from error

    @property
    def _is_taken(self) -> bool:
        if not self.out.is_dir():
            return self.out.exists()
        return any(path.name != "lost+found" and not path.name.startswith(".prunelab-") for path in self.out.iterdir())

    def check_contents(self) -> None:
        """Refuse to replace anything without --overwrite, and anything but a model with it. This writes nothing."""
        out = self.out
        if out.is_file():
            raise InputError(f"{out} is a file. Give --out a new folder.")
        if self._is_published or not self._is_taken:
            return
        if not self.overwrite:
            raise InputError(f"{out} already exists. Choose another --out, or add --overwrite.")
        is_adapter = (out / "adapter_config.json").exists() and not (out / "config.json").exists()
        has_model_config = any(key in json_object_in(out / "config.json") for key in MODEL_KEYS)
        if not (is_adapter or has_model_config or "run" in json_object_in(self.record)):
            raise InputError(f"{out} is not a model folder, so --overwrite will not write to it. Choose another --out.")

    def _new_draft(self) -> Path:
        return self._drafts()[0 if self.out.is_dir() else 1]

    def drafts(self) -> list[Path]:
        """Return every place where this run may have left a draft."""
        # The first release named its drafts at random.
        random = self.out.parent.glob(f".{glob.escape(self.out.name)}.{'[0-9a-f]' * 8}.partial")
        return [*self._drafts(), *random]

    def discard(self) -> None:
        for draft in self.drafts():
            shutil.rmtree(draft, ignore_errors=True)

    @contextmanager
    def drafting(self) -> Iterator[Path]:
        """Yield an empty folder, which is ready to be published if the block succeeds."""
        self.discard()
        draft = self._new_draft()
        draft.mkdir(parents=True)
        try:
            yield draft
            for weights in draft.glob("*.safetensors"):
                inherit_permissions(weights)
            write_json(draft / MANIFEST, [str(path.relative_to(draft)) for path in draft.rglob("*") if path.is_file()])
        except BaseException:
            self.discard()
            raise

    def publish(self) -> list[str]:
        """Move the draft in. After a kill it goes on where it was. Return notes on files that were in the way."""
        notes = []
        if draft := self.finished_draft:
            notes = self._move_in(draft)
            (draft / MANIFEST).unlink(missing_ok=True)
        elif not self._is_published:
            raise InputError(f"The draft of {self.out} was deleted. Resume the run to make it again.")
        if self.out.is_dir():
            (self.out / MANIFEST).unlink(missing_ok=True)
        self.discard()
        return notes

    def publish_without_replacing(self) -> tuple[Path, list[str]]:
        """Publish at `out` if that is free, and else in a new folder beside it. Return the model's path, and notes."""
        draft = self.finished_draft
        if draft and not self.is_half_moved and self._is_taken:
            beside, inside = self._spare_folders()
            try:
                draft.rename(beside)
            except OSError:
                if draft.parent != self.out:
                    raise
                draft.rename(inside)
        if folder := self._set_aside:
            (folder / MANIFEST).unlink(missing_ok=True)
            return folder / self.out.relative_to(self._folder), []
        return self.out, replace(self, overwrite=False).publish()

    @property
    def _folder(self) -> Path:
        """The folder that the draft's files go to."""
        return self.out

    def _move_in(self, draft: Path) -> list[str]:
        if not self._folder.exists():
            draft.rename(self._folder)
            return []
        if not self.is_half_moved:
            self.check_contents()
        if not (draft / MOVES).exists():
            plan = self._plan(draft, [name for name in read_json(draft / MANIFEST) if (draft / name).exists()])
            if self.is_half_moved:  # An earlier release began this, and deleted the stale files first.
                plan.stale.clear()
            write_json(draft / MOVES, asdict(plan))
        moves = Moves(**read_json(draft / MOVES))
        # The weights come first and the old ones go only then, so the folder is never without any.
        for name in sorted(moves.targets.keys() - {RECORD}, key=lambda name: (not self._holds_weights(name), name)):
            self._move(draft / name, self._folder / moves.targets[name])
        for path in (self._folder / name for name in moves.stale):
            path.unlink(missing_ok=True)
            if path.parent != self._folder and path.parent.is_dir() and not any(path.parent.iterdir()):
                path.parent.rmdir()
        self._move(draft / RECORD, self.record)  # It goes last, since it marks a finished export.
        return moves.notes

    def _move(self, new: Path, target: Path) -> None:
        if not new.exists():  # It was moved before a kill.
            return
        if target.parent != self._folder and target.parent.is_symlink():
            target.parent.unlink()  # The files that it leads to are another folder's.
        target.parent.mkdir(parents=True, exist_ok=True)
        new.replace(target)

    def _holds_weights(self, name: str) -> bool:
        endings = (entry.ending + data for entry in single_files().values() for data in ("", entry.data_ending))
        return name.endswith((".safetensors", ".safetensors.index.json", *endings))

    def _plan(self, draft: Path, names: list[str]) -> Moves:
        out, earlier = self.out, self._earlier_files()
        moves = Moves()
        needed = model_side_files(draft)
        for name in names:
            new, target = draft / name, out / name
            is_users = target.exists() and name not in earlier and not is_model_card(target)
            if not is_users or name in needed or self._holds_weights(name):
                moves.targets[name] = name
            elif name == CARD:
                moves.targets[name] = OTHER_CARD
                moves.notes.append(f"{CARD} in {out} is kept. The model card is {OTHER_CARD}.")
            elif not filecmp.cmp(new, target, shallow=False):
                moves.notes.append(f"{name} in {out} is not the model's, so it is kept.")
        moves.stale = sorted(earlier - {*names, *moves.targets.values()})
        return moves

    def _earlier_files(self) -> set[str]:
        """Return the names of the files in `out` that belong to the model that is there."""
        out = self.out
        patterns: tuple[str, ...] = (*WEIGHTS, RECORD)
        # A single file is the earlier model's only if prunelab wrote it.
        record, present, names = json_object_in(self.record), [path.name for path in out.iterdir()], set[str]()
        if entry := FORMATS.get(BESIDE_DEFAULT if _has_second_format(out) else str(record.get("export"))):
            patterns += entry.side_files
            files = strings_in(record.get("files", entry.file_name))
            names = {name for file in files for name in present if _is_part_of(entry, file, name)}
        names |= {name for name in present if matches(name, patterns)}
        names |= {name for name in (CARD, OTHER_CARD) if is_model_card(out / name)}
        linked = tuple(f"{path.name}/" for path in out.iterdir() if path.is_symlink())
        return names | {name for name in model_side_files(out) if not name.startswith(linked)}


def _is_part_of(entry: Format, file_name: str, name: str) -> bool:
    """Return whether `name` holds weights of this file, or is the record that lies beside those."""
    return entry.holds_weights(file_name, name.removesuffix(f".{RECORD}"))


def _has_second_format(out: Path) -> bool:
    """Return whether the export in `out` was made with --onnx, which only its card tells."""
    return any(is_model_card(card) and "\nonnx = true\n" in card.read_text("utf-8") for card in out.glob("README*.md"))


@dataclass(frozen=True)
class SingleFile(Destination):
    """An export that is one file. What goes with it lies beside it, under names that begin with its own."""

    others: tuple[str, ...] = ()  # the names of the files of further types

    @property
    def _format(self) -> Format:
        return single_files()[self.out.suffix.casefold()]

    @property
    def record(self) -> Path:
        return self._beside(RECORD)

    @property
    def _folder(self) -> Path:
        return self.out.parent

    def _beside(self, name: str) -> Path:
        return self.out.with_name(f"{self.out.name}.{name}")

    def _holds_weights(self, name: str) -> bool:
        return any(_is_part_of(self._format, file, name) for file in (self.out.name, *self.others))

    def _earlier_files(self) -> set[str]:
        """Return the names of the file and of the side files that an export to it would replace or leave stale."""
        if not self._folder.is_dir():
            return set()
        prefix = f"{self.out.name}."
        names = set()
        for path in self._folder.iterdir():
            side = path.name.removeprefix(prefix) if path.name.startswith(prefix) else ""
            if (
                self._holds_weights(path.name)
                or side in (RECORD, OTHER_CARD, *self._format.side_files)
                or side.startswith(TEMPLATES)
                or is_standard_file(side)
                or (side == CARD and is_model_card(path))
            ):
                names.add(path.name)
        return names

    @property
    def _is_taken(self) -> bool:
        return bool(self._earlier_files())

    def check_contents(self) -> None:
        out = self.out
        if not out.name.isprintable():  # A Modelfile has no way to write it.
            raise InputError(f"The name {out.name!r} holds a character that cannot be printed. Choose another --out.")
        if self._is_published or not (taken := sorted(self._earlier_files())):
            return
        if not self.overwrite:
            raise InputError(f"{out.with_name(taken[0])} already exists. Choose another --out, or add --overwrite.")
        for file in map(out.with_name, (out.name, *self.others)):
            if file.is_dir() or (file.exists() and not _starts_with(file, self._format.signature)):
                raise InputError(f"{file} is not a model, so --overwrite will not replace it. Choose another --out.")

    def _plan(self, draft: Path, names: list[str]) -> Moves:
        earlier, moves = self._earlier_files(), Moves()
        for name in names:
            target = name if self._holds_weights(name) else self._beside(name.replace("/", ".")).name
            is_users = target not in earlier and os.path.lexists(self._folder / target)
            if name == MODELFILE and self._may_write_modelfile(draft / name):
                moves.targets[name] = MODELFILE
            elif name == MODELFILE:
                moves.targets[name] = target
                moves.notes.append(f"{MODELFILE} in {self._folder} is kept. This model's is {target}.")
            elif not is_users:
                moves.targets[name] = target
            elif name == CARD:
                moves.targets[name] = self._beside(OTHER_CARD).name
                moves.notes.append(f"{target} is kept. The model card is {moves.targets[name]}.")
            else:
                moves.notes.append(f"{target} is not the model's, so it is kept.")
        moves.stale = sorted(earlier - set(moves.targets.values()))
        return moves

    def _may_write_modelfile(self, new: Path) -> bool:
        """Return whether the name is free. With --overwrite, ours for the same file is the earlier export's."""
        if not os.path.lexists(path := self._folder / MODELFILE):
            return True
        if not path.is_file():
            return False
        is_earlier = path.read_bytes().splitlines()[:2] == new.read_bytes().splitlines()[:2]
        return (self.overwrite and is_earlier) or filecmp.cmp(path, new, shallow=False)


def _starts_with(path: Path, signature: bytes) -> bool:
    """Return whether a file opens with these bytes, or is empty."""
    with path.open("rb") as file:
        return file.read(len(signature)) in (b"", signature)


def destination_for(spec: Spec, run: str) -> Destination | None:
    """Return where a run of this spec exports to, if anywhere."""
    if not (out := getattr(spec, "out", None)):
        return None
    overwrite = getattr(spec, "overwrite", False)
    if not (name := getattr(spec, "file_format", None)):
        return Destination(Path(out), run, overwrite)
    first, *others = FORMATS[name].file_names(Path(out).name, getattr(spec, "types", []))
    return SingleFile(Path(out).with_name(first), run, overwrite, tuple(others))
