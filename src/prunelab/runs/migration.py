"""What it takes to go on with a run that an earlier release began."""

from contextlib import suppress

from prunelab.runs.events import EventReader
from prunelab.runs.folder import Attempt, Run


def adopt_cell(run: Run, label: str, key: str) -> None:
    """Give the cell's new key to what was saved under the key that the run's events have for its label."""
    if Attempt(run.path / "attempts" / "0001").environment:  # which the first release did not record
        return
    for event in EventReader(run.path / "events").read():
        if (event["event"] == "cell_started" or event["event"] == "cell") and event["label"] == label:
            for name in ("cells/{}.json", "checkpoints/{}"):
                if not (new := run.path / name.format(key)).exists():
                    with suppress(FileNotFoundError):
                        (run.path / name.format(event["key"])).rename(new)
