"""What the commands that start no run return: `doctor`, `inspect` and `fetch`."""

from prunelab.results.base import Result, optional


class FolderSpace(Result):
    path: str
    free_bytes: int


class CheckResult(Result):
    name: str
    passed: bool
    difference: float | None  # from the CPU's result, as a share of it; None if there was nothing to compare
    allowed: float
    error: str | None
    seconds: float


class Machine(Result):
    default_device: str
    devices: dict[str, int]  # their bytes of memory
    versions: dict[str, str | None]
    folders: dict[str, FolderSpace]
    hub_offline: bool
    slurm: bool
    logout_kills_work: bool
    warnings: list[str]
    checks: list[CheckResult] | None = optional()
    bug_report: str | None = optional()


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
    takes_ranks: bool = False  # whether several workers must start together
    notes: list[str] = []
    refusal: str | None = None  # of a spec that would fail on any node


class Footprint(Result):
    """What a job on a language model is estimated to take, on one device."""

    device: str
    streamed: bool
    host_bytes: int
    device_bytes: int | None  # None on a CPU
    disk_bytes: int  # for the checkpoints, temporary files and the export
    download_bytes: int
    seconds: int


class Inspection(Result):
    model: str
    architecture: str
    parameters: int
    dtype: str
    structure: str
    blocks: int
    prunable_parameters: int
    pruned: list[str]
    left_dense: list[str]
    mlp_widths: list[int] | None = optional()
    window: int | None = optional()
    memory: dict[str, int]
    footprints: dict[str, Footprint] | None = optional()  # by the flags of a `prune`
