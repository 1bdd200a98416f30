"""An export that is one file. What goes with it lies beside it, under names that begin with its own."""

from dataclasses import dataclass
from pathlib import Path

from prunelab.errors import InputError
from prunelab.files import MODELFILE, RECORD, read_json
from prunelab.runs.destination import MANIFEST, Destination

STARTS = {".gguf": b"GGUF", ".onnx": b"\x08"}  # ONNX opens with the number of its version


@dataclass(frozen=True)
class SingleFile(Destination):
    @property
    def record(self) -> Path:
        return self._beside(RECORD)

    def _beside(self, name: str) -> Path:
        return self.out.with_name(f"{self.out.name}.{name}")

    def _check_contents(self) -> None:
        out = self.out
        if not out.exists() or self._is_published:
            return
        if not self.overwrite:
            raise InputError(f"{out} already exists. Choose another --out, or add --overwrite.")
        with out.open("rb") as file:
            if (start := file.read(4)) and not start.startswith(STARTS[out.suffix.casefold()]):
                raise InputError(f"{out} is not a model, so --overwrite will not replace it. Choose another --out.")

    def _move_in(self, draft: Path) -> list[str]:
        if (draft / self.out.name).exists():
            self._check_contents()
        notes = []
        # The record marks a finished export, so it comes last.
        for name in sorted(read_json(draft / MANIFEST), key=lambda name: (name != self.out.name, name == RECORD)):
            if not (new := draft / name).exists():
                continue
            target = (
                self.out.with_name(name) if name.startswith(self.out.name) else self._beside(name.replace("/", "."))
            )
            if name == MODELFILE and _is_free_for(plain := self.out.with_name(name), new):
                target = plain
            elif name == MODELFILE:
                notes.append(f"{MODELFILE} in {self.out.parent} is another model's. This one's is {target.name}.")
            new.replace(target)
        return notes


def _is_free_for(path: Path, new: Path) -> bool:
    """Whether it is absent, or opens as the new one does: with our mark, and the same file's name."""
    return not path.exists() or (
        path.is_file() and path.read_bytes().splitlines()[:2] == new.read_bytes().splitlines()[:2]
    )
