"""How work reports on itself, and learns that it should stop."""

from prunelab.results.events import Event


class Progress:
    """A reporter that tells nobody. A run's subclass writes to its events."""

    def emit(self, event: Event) -> None:
        pass

    def check_stop(self) -> None:
        pass

    def stage(self, name: str, done: int = 0, total: int = 0) -> None:
        pass

    def note(self, text: str) -> None:
        pass

    def warn(self, text: str) -> None:
        """Add a note that puts the result in doubt, and so is shown before it."""
        self.note(text)

    def quietly(self) -> "Progress":
        """Return a reporter for a small part of the work, whose own stages would only flicker."""
        return Quiet(self)

    def block(self, index: int, error: float) -> None:
        self.emit({"event": "block", "block": index, "error": error})

    def loss(self, step: int, loss: float) -> None:
        self.emit({"event": "loss", "step": step, "loss": loss})

    def search(self, label: str, step: int, best: float, plateau: float | None = None) -> None:
        self.emit({"event": "search", "label": label, "step": step, "best": best, "plateau": plateau})


class Quiet(Progress):
    def __init__(self, outer: Progress) -> None:
        self.outer = outer

    def check_stop(self) -> None:
        self.outer.check_stop()

    def stage(self, name: str, done: int = 0, total: int = 0) -> None:
        self.outer.check_stop()

    def note(self, text: str) -> None:
        self.outer.note(text)

    def warn(self, text: str) -> None:
        self.outer.warn(text)


SILENT = Progress()
