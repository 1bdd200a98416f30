"""Which held-out classes and examples a smaller model broke."""

import base64
import io
from collections.abc import Sequence

import numpy as np
from PIL.Image import Image

from prunelab.models.base import Model
from prunelab.results.harm import ClassDrop, Harm, Harmed
from prunelab.tasks.compared import ComparedTask, Judged

KEPT = 200  # examples or classes
SHOWN_CHARACTERS = 400
THUMBNAIL = 96


def clipped(text: str) -> str:
    return text[:SHOWN_CHARACTERS] + "…" * (len(text) > SHOWN_CHARACTERS)


def most_harmed(harm: np.ndarray) -> list[int]:
    return [place for place in np.argsort(-harm, kind="stable")[:KEPT].tolist() if harm[place] > 0]


def harm_of(task: ComparedTask, model: Model) -> Harm:
    before, after = task.both_judged(model)
    measure, agreements = task.agreements(before.outputs, after.outputs)
    harm = 1 - agreements
    if task.model.output == "classes":  # the surer the dense model was, the worse
        harm = harm * before.outputs.softmax(-1).amax(-1).numpy()
    if before.correct is not None and after.correct is not None:
        harm = harm * (before.correct & ~after.correct)

    def harmed(place: int) -> Harmed:
        shown = task.shown(place)
        dense, pruned = (
            _answer(task.model, judged, place, measure, agreement)
            for judged, agreement in ((before, 1), (after, agreements[place]))
        )
        thumbnail = _thumbnail(shown.image) if shown.image else None
        return Harmed(example=clipped(shown.name), gold=shown.gold, dense=dense, pruned=pruned, thumbnail=thumbnail)

    return Harm(
        noun=task.noun,
        classes=_class_drops(task.classes_held_out(), before.correct, after.correct),
        examples=list(map(harmed, most_harmed(harm))),
        total=int((harm > 0).sum()),
    )


def _answer(model: Model, judged: Judged, place: int, measure: str, agreement: float) -> str:
    if measure == "cosine":  # an embedding cannot be shown, and CLIP's outputs are not even in rows
        return f"cosine {agreement:.3f}"
    output = judged.outputs[place]
    if isinstance(output, str):
        return clipped(output)
    if model.output == "classes":
        return _class_name(getattr(model, "labels", None), int(output.argmax()))
    return f"{float(output):.3g}"


def _class_name(labels: Sequence[str] | None, number: int) -> str:
    return labels[number] if labels else f"class {number}"


def _class_drops(names: list[str], before: np.ndarray | None, after: np.ndarray | None) -> list[ClassDrop]:
    if before is None or after is None:
        return []
    members = {name: np.equal(names, name) for name in sorted(set(names))}
    drops = [
        ClassDrop(name=name, count=int(own.sum()), dense=before[own].mean(), pruned=after[own].mean())
        for name, own in members.items()
    ]
    return [drops[place] for place in most_harmed(np.array([each.dense - each.pruned for each in drops]))]


def _thumbnail(image: Image) -> str:
    image.thumbnail((THUMBNAIL, THUMBNAIL))
    image.save(file := io.BytesIO(), "JPEG", quality=85)
    return base64.b64encode(file.getvalue()).decode()
