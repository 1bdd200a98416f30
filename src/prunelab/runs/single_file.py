"""An export that is one file. What goes with it lies beside it, under names that begin with its own."""

import filecmp
import os
from dataclasses import dataclass
from pathlib import Path

from prunelab.errors import InputError
from prunelab.files import MODELFILE, RECORD, is_card
from prunelab.formats import Format, single_files
from prunelab.model_files import is_standard_file
from prunelab.runs.destination import CARD, OTHER_CARD, Destination, Moves

TEMPLATES = "additional_chat_templates."  # A folder's files are named with a dot in place of the slash.


@dataclass(frozen=True)
class SingleFile(Destination):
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

    def _model_in(self, folder: Path) -> Path:
        return folder / self.out.name

    def _holds_weights(self, name: str) -> bool:
        return name.startswith(self.out.name)

    def _earlier_files(self) -> set[str]:
        """Return the names of the file and of the side files that an export to it would replace or leave stale."""
        if not self._folder.is_dir():
            return set()
        prefix, names = f"{self.out.name}.", set[str]()
        for path in self._folder.iterdir():
            side = path.name.removeprefix(prefix) if path.name.startswith(prefix) else ""
            if (
                path.name in self._format.weight_files(self.out.name)
                or side in (RECORD, MODELFILE, OTHER_CARD)
                or side.startswith(TEMPLATES)
                or is_standard_file(side)
                or (side == CARD and is_card(path))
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
        if out.is_dir() or (out.exists() and not _starts_with(out, self._format.signature)):
            raise InputError(f"{out} is not a model, so --overwrite will not replace it. Choose another --out.")

    def _plan(self, draft: Path, names: list[str]) -> Moves:
        earlier, moves = self._earlier_files(), Moves()
        for name in names:
            target = name if name.startswith(self.out.name) else self._beside(name.replace("/", ".")).name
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
        """With --overwrite, a Modelfile that opens with our mark and names the same file is the earlier export's."""
        if not os.path.lexists(path := self._folder / MODELFILE):
            return True
        if not path.is_file():
            return False
        is_earlier = path.read_bytes().splitlines()[:2] == new.read_bytes().splitlines()[:2]
        return (self.overwrite and is_earlier) or filecmp.cmp(path, new, shallow=False)


def _starts_with(path: Path, signature: bytes) -> bool:
    """An empty file counts too."""
    with path.open("rb") as file:
        return file.read(len(signature)) in (b"", signature)
