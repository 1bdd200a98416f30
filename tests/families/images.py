"""A random checkpoint of the smallest model of each timm family, at the smallest input that it takes."""

import contextlib

import timm
import torch

from prunelab.models.kinds.image import wrap_image_model
from tests import tiny

SIDES = (32, 64, 96, 128, 126)  # the last for patches of 14
# Tried in turn, for the families whose smallest member is still large.
SMALLER = ({"depth": 2}, {"depths": (1, 1, 1, 1)}, {"layers": (1, 1, 1, 1)}, {})
SMALL_WORDS = ("test", "atto", "femto", "pico", "nano", "xxs", "xs", "tiny", "micro", "mini", "small", "b0", "18", "26")


def families():
    return [name for name in timm.list_modules() if timm.list_models(module=name)]


def _size(name, **settings):
    with contextlib.suppress(Exception), torch.device("meta"):
        return sum(each.numel() for each in timm.create_model(name, num_classes=10, **settings).parameters())
    return float("inf")


def _smallest(family):
    names = [name for name in timm.list_models(module=family) if not name.endswith("_enc")]  # those have no head
    likely = sorted(names, key=lambda name: next((n for n, word in enumerate(SMALL_WORDS) if word in name), 99))
    name = min(likely[:4], key=_size)
    return name, sorted(SMALLER, key=lambda settings: (_size(name, **settings), len(settings)))


def store(family, folder):
    name, reductions = _smallest(family)
    usual = timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    for settings in reductions:
        for side in (*SIDES, usual.input_size[-1]):
            torch.manual_seed(0)
            shape = (usual.input_size[0], side, side)
            with contextlib.suppress(Exception), torch.no_grad():
                module = timm.create_model(
                    name, num_classes=10, pretrained_cfg_overlay={"input_size": shape}, **settings
                )
                assert module.eval()(torch.randn(2, *shape)).shape == (2, 10)
                wrap_image_model(module, labels=tiny.DIGITS).save(folder)
                return timm.create_model(f"local-dir:{folder}", pretrained=True)
    raise ValueError(f"{name} runs at none of these sizes.")
