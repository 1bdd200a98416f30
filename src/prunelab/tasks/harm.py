"""Which held-out classes and examples a smaller model broke."""

import numpy as np

from prunelab.evaluate.worst_examples import clipped, thumbnail, worst_examples
from prunelab.models.base import Model
from prunelab.results.harm import Harm, Harmed
from prunelab.tasks.compared import ComparedTask, Judged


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
            _answer(task, judged, place, measure, agreement)
            for judged, agreement in ((before, 1), (after, agreements[place]))
        )
        image = thumbnail(shown.image) if shown.image else None
        return Harmed(example=clipped(shown.name), gold=shown.gold, dense=dense, pruned=pruned, thumbnail=image)

    classes = task.recalls(before, after) or task.recalls_of_predictions(before, after)
    return worst_examples(task.noun, harm, harmed, classes)


def _answer(task: ComparedTask, judged: Judged, place: int, measure: str, agreement: float) -> str:
    if measure == "cosine":  # an embedding cannot be shown, and CLIP's outputs are not even in rows
        return f"cosine {agreement:.3f}"
    output = judged.outputs[place]
    if isinstance(output, str):
        return clipped(output)
    if (chosen := task.predictions(judged)) is not None:
        return ", ".join(task.class_names[number] for number in np.flatnonzero(chosen[place])) or "no label"
    return f"class {int(output.argmax())}" if task.model.output == "classes" else f"{float(output):.3g}"
