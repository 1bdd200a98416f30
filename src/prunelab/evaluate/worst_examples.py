"""The held-out classes and examples on which a smaller model lost most."""

import base64
import io
from collections.abc import Callable, Sequence

import numpy as np
from PIL.Image import Image

from prunelab.results.prune import ClassDrop, Harm, HarmedExample

MAX_LISTED = 200
MAX_CHARACTERS = 400
THUMBNAIL_SIZE = (96, 96)


def worst_examples(
    noun: str, losses: np.ndarray, describe: Callable[[int], HarmedExample], classes: Sequence[ClassDrop] = ()
) -> Harm:
    """List the examples with a positive loss and the classes that lost recall, worst first."""
    lost_recall = np.array([recall.dense - recall.pruned for recall in classes])
    return Harm(
        noun=noun,
        classes=[classes[index] for index in _worst_indices(lost_recall)],
        examples=[describe(index) for index in _worst_indices(losses)],
        total=int((losses > 0).sum()),
    )


def _worst_indices(losses: np.ndarray) -> list[int]:
    order = np.argsort(-losses, kind="stable")
    return [index for index in order[:MAX_LISTED].tolist() if losses[index] > 0]


def clipped(text: str) -> str:
    return text if len(text) <= MAX_CHARACTERS else f"{text[:MAX_CHARACTERS]}…"


def thumbnail(image: Image) -> str:
    """Shrink the image in place, and return it as a JPEG in base 64."""
    file = io.BytesIO()
    image.thumbnail(THUMBNAIL_SIZE)
    image.save(file, "JPEG", quality=85)
    return base64.b64encode(file.getvalue()).decode()
