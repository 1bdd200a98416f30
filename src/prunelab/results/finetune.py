"""What `finetune` returns."""

from typing import Literal

from prunelab.results.base import Result


class FinetuneResult(Result):
    accuracy: float
    interval: list[float]
    classes: list[str]
    out: str
    train_size: int
    test_size: int
    warnings: list[str] = []
    notes: list[str] = []


class CachedFinetune(Result):
    """A fine-tuning before another job, whose model goes to the cache."""

    role: Literal["finetune"] = "finetune"
