"""Installed as `sitecustomize` in a test's ranks: it logs each one's share, and holds or breaks it on request."""

import os
import sys
import time
from pathlib import Path

FOLDER = Path(__file__).parent


def install():
    from prunelab import ranks
    from prunelab.jobs import team

    share, divided = ranks.Ranks.share, ranks.Ranks.divided
    team.GRACE_SECONDS = 3

    def log(self, kind, own, total):
        if self.count > 1:
            with (FOLDER / f"shares-{self.index}").open("a") as file:
                file.write(f"{kind} {own} {total}\n")

    def logged_share(self, count):
        log(self, "batches", len(share(self, count)), count)
        return share(self, count)

    def logged_divided(self, items, compute, *cost):
        if self.count > 1 and any(Path(os.environ["PRUNELAB_RUNS"]).glob("*/checkpoints/**/*.safetensors")):
            while (FOLDER / f"hold-{self.index}").exists():
                (FOLDER / "holding").touch()
                time.sleep(0.02)
            if (FOLDER / f"exhaust-{self.index}").exists():
                raise MemoryError
        own = []
        results = divided(self, items, lambda item: own.append(item) or compute(item), *cost)
        log(self, "solves", len(own), len(items))
        return results

    ranks.Ranks.share, ranks.Ranks.divided = logged_share, logged_divided


class AtImport:
    """Only a process that works imports torch, and so only that one pays for this."""

    def find_spec(self, name, *_):
        if name == "prunelab.jobs.dispatch":
            sys.meta_path.remove(self)
            install()


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, AtImport())
