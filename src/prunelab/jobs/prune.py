"""`prune`: one pruned model, measured beside the dense one, and exported on request."""

from pathlib import Path

from prunelab.errors import InputError, unknown_name
from prunelab.files import Json
from prunelab.jobs.context import Context
from prunelab.models.export import check_destination
from prunelab.models.image import ImageModel
from prunelab.specs.catalogue import CHANNEL_METHODS, DIGITS_MODEL, WEIGHT_METHODS
from prunelab.specs.jobs import PruneSpec

IMAGE_ONLY = ("max_drop", "onnx", "finetune")
LANGUAGE_ONLY = ("perplexity", "calibration_questions")
WEIGHTS_ONLY = ("pattern", "allocation", "block_sparsity", "include", "skip")
CHANNELS_ONLY = ("repair", "widths", "round_to", "pad")


def run(context: Context, spec: PruneSpec) -> Json:
    if spec.out:
        check_destination(Path(spec.out), context.run.id, overwrite=spec.overwrite)
    if context.shelf.given:
        is_image = isinstance(context.shelf.given, ImageModel)
    else:
        is_image = spec.model == DIGITS_MODEL or context.locate(spec.model).is_image
    structure = spec.structure or ("channels" if is_image else "weights")
    _check_fit(spec, structure, is_image=is_image)
    if is_image:
        from prunelab.jobs.prune_image import prune_image

        return prune_image(context, spec)
    from prunelab.jobs.prune_language import prune_language

    return prune_language(context, spec, structure)


def _check_fit(spec: PruneSpec, structure: str, *, is_image: bool) -> None:
    """A setting that would have no effect is refused, not ignored."""
    what = f"the {structure} of {'an image' if is_image else 'a language'} model"
    if is_image and structure == "weights":
        raise InputError("Image models are pruned by channels. Drop --structure weights.")
    methods = list(WEIGHT_METHODS if structure == "weights" else CHANNEL_METHODS)
    methods = [name for name in methods if is_image or structure == "weights" or name != "auto"]
    if spec.method not in methods:
        other = " Or add --structure channels." if structure == "weights" else ""
        raise InputError(f"For {what}: {unknown_name('method', spec.method, methods)}{other}")
    idle = (LANGUAGE_ONLY if is_image else IMAGE_ONLY) + (CHANNELS_ONLY if structure == "weights" else WEIGHTS_ONLY)
    given = spec.model_dump(exclude_defaults=True)
    if spec.data and not is_image and spec.method != "auto":
        raise InputError("A language model is calibrated on --calibration text, not on --data.")
    if unused := [key for key in idle if key in given]:
        raise InputError(f"--{unused[0].replace('_', '-')} does not apply to {what}. Drop it.")
    if is_image and not spec.data:
        raise InputError("An image model needs --data: images to calibrate and test it on.")
