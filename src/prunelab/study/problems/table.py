"""Each structure's selection problem. specs/studies.py names its scorers."""

from collections.abc import Callable
from typing import Any

from prunelab.specs.jobs import StudySpec
from prunelab.study.problems.base import Problem, StudyTask
from prunelab.study.problems.cache import Cache
from prunelab.study.problems.channels import Channels
from prunelab.study.problems.experts import Experts
from prunelab.study.problems.heads import Heads
from prunelab.study.problems.tokens import Tokens

PROBLEMS: dict[str, Callable[..., Problem[Any]]] = {
    "channels": Channels,
    "heads": Heads,
    "tokens": Tokens,
    "cache": Cache,
    "experts": Experts,
}


def problem_of(task: StudyTask, spec: StudySpec) -> Problem[Any]:
    settings = {"repair": spec.repair} if spec.structure == "channels" else {}
    return PROBLEMS[spec.structure](task, **settings)
