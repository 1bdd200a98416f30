"""Each structure's selection problem. specs/studies.py names its scorers."""

from collections.abc import Callable
from typing import Any

from prunelab.specs.jobs import StudySpec
from prunelab.study.problems.base import Problem, StudyTask
from prunelab.study.problems.cache import KVCacheProblem
from prunelab.study.problems.channels import ChannelProblem
from prunelab.study.problems.experts import ExpertProblem
from prunelab.study.problems.heads import HeadProblem
from prunelab.study.problems.tokens import TokenProblem

PROBLEMS: dict[str, Callable[..., Problem[Any]]] = {
    "channels": ChannelProblem,
    "heads": HeadProblem,
    "tokens": TokenProblem,
    "cache": KVCacheProblem,
    "experts": ExpertProblem,
}


def problem_of(task: StudyTask, spec: StudySpec) -> Problem[Any]:
    settings = {"repair": spec.repair} if spec.structure == "channels" else {}
    return PROBLEMS[spec.structure](task, **settings)
