"""What `fetch` returns, and what a login node learns before it submits a run."""

from prunelab.results.base import Result


class Fetched(Result):
    role: str
    name: str
    summary: str
    cache: str | None  # where it is kept; None for what does not come from the hub


class FetchResult(Result):
    fetched: list[Fetched]
    notes: list[str] = []


class Prepared(Result):
    """What a login node learns before it submits a run."""

    caches: list[str] = []  # empty unless everything was fetched
    memory: int | None = None  # bytes for a worker
    notes: list[str] = []
    refusal: str | None = None  # of a spec that would fail on any node
