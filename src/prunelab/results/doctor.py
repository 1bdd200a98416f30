"""What the commands that start no run return: `doctor`, `inspect` and `fetch`."""

from prunelab.results.base import Result, optional


class Folder(Result):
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
    folders: dict[str, Folder]
    hub_offline: bool
    slurm: bool
    logout_kills_work: bool
    warnings: list[str]
    checks: list[CheckResult] | None = optional()
    bug_report: str | None = optional()
