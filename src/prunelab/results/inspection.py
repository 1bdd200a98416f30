"""What `inspect` returns."""

from prunelab.results.base import Result, optional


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
