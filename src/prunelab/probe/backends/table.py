"""The table of backends, by the library that holds the model."""

from collections.abc import Callable

from prunelab.models.language import LanguageModel
from prunelab.probe.backends.base import Backend
from prunelab.probe.backends.in_process import InProcess

BACKENDS: dict[str, Callable[[LanguageModel], Backend]] = {"transformers": InProcess}


def backend_for(model: LanguageModel) -> Backend:
    return BACKENDS[model.library](model)
