"""A fine-tuned model with its calibration, proxy and held-out images, as the jobs divide them."""

import torch

from prunelab.data.images.loading import load_images
from prunelab.evaluate.image_splits import split_images
from prunelab.hardware.devices import pick_device
from prunelab.models.kinds.image import load_image_model
from prunelab.models.source import locate
from prunelab.tasks.image_evaluator import LabelledImages


def open_bench(model_name, data_name, dtype="float32"):
    """The model, the roles of the images, and a function that decodes a part of them."""
    source = locate(model_name)
    model = load_image_model(source).ready(pick_device("auto"), getattr(torch, dtype))
    roles = split_images(load_images(data_name), source.record["training"], 2000, 256, 256)

    def decoded(split):
        return LabelledImages(
            model.preprocess(split.images()).to(model.device, model.dtype), torch.as_tensor(split.labels)
        )

    return model, roles, decoded
