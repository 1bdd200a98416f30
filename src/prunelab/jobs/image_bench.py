"""An image model set up with its data: what `study` and `prune` both work on."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from prunelab.channels.evaluator import Candidate, Evaluator, Images, Outcome
from prunelab.channels.race import Race
from prunelab.data.images import Split
from prunelab.data.roles import assign_roles
from prunelab.features.fusion import Selection
from prunelab.files import Json, digest, read_json, write_json
from prunelab.jobs.channel_pruner import ChannelPruner
from prunelab.jobs.context import Context
from prunelab.jobs.finetune import fitted_source, image_data
from prunelab.models.devices import HOST, dtype_name, storage_for
from prunelab.models.image import ImageModel, load_image_model, match_classes
from prunelab.models.memory import fingerprint_of
from prunelab.search.optimizers import RandomSearch
from prunelab.specs.jobs import PruneSpec, StudySpec

DECODE_BATCH = 256
RACE_BATCH = {"cpu": 16, "gpu": 32}
GPU_LAUNCH = 8


class ImageBench:
    def __init__(self, context: Context, spec: StudySpec | PruneSpec, dtype: torch.dtype, *, searches: bool) -> None:
        assert spec.data is not None
        self.context, self.spec, self.on_cpu = context, spec, context.device.type == "cpu"
        given = context.shelf.given
        self.source = None if given else fitted_source(context, spec.model, spec.data, spec.finetune)
        self.record = self.source.record if self.source else {}
        fingerprint = self.source.fingerprint if self.source else fingerprint_of(given.module)
        context.progress("Loading the model")
        self.model: ImageModel = context.shelf.get(
            "model",
            (fingerprint, dtype, context.device),
            lambda: (load_image_model(self.source) if self.source else given.copy()).ready(context.device, dtype),
        )
        self.data = image_data(context, spec.data)
        context.pin("data", spec.data, self.data.fingerprint)
        self.outputs, by_order = match_classes(self.model, self.data.classes, spec.model)
        if by_order:
            context.note("The model's outputs and the data's classes share no names, so they are paired in order.")
        sizes = (spec.test_size, spec.calibration_size, spec.proxy_size * searches)
        self.roles = assign_roles(self.data, self.record.get("training"), *sizes)
        for text in self.roles.notes:
            context.note(text)
        self.identity = digest(fingerprint, self.data.fingerprint, dtype_name(dtype), sizes, spec.batch_size)
        context.record(dtype=dtype_name(dtype), held_out=digest(self.data.fingerprint, len(self.roles.held_out)))
        self.pruner = ChannelPruner(
            context,
            self.model.logits,
            self.model.groups,
            lambda: self.calibration.pixels,
            self._loss,
            spec.batch_size or (64 if self.on_cpu else 256),
            spec.least_width,
            spec.round_to if isinstance(spec, PruneSpec) else 1,
        )

    @property
    def chance(self) -> float:
        """The accuracy of always naming the commonest held-out class."""
        return float(np.bincount(self.roles.held_out.labels).max() / len(self.roles.held_out))

    @property
    def held_out(self) -> Images:
        return self._images("held out", self.roles.held_out)

    @property
    def calibration(self) -> Images:
        return self._images("calibration", self.roles.calibration)

    def _images(self, slot: str, split: Split) -> Images:
        def decode() -> Images:
            shape, dtype = (len(split), *self.model.example.shape[1:]), self.model.dtype
            pixels = torch.empty(shape, dtype=dtype, device=HOST)
            for start in range(0, len(split), DECODE_BATCH):
                self.context.check_stop()
                part = slice(start, start + DECODE_BATCH)
                pixels[part] = self.model.preprocess(split.take(part).images())
            labels = torch.tensor(self.outputs)[torch.as_tensor(split.labels)]
            return Images(pixels.to(storage_for(pixels.nbytes, self.context.device)), labels)

        return self.context.shelf.get(slot, (self.identity, split.rows.tobytes()), decode)

    def _loss(self, logits: Tensor, part: slice) -> Tensor:
        return functional.cross_entropy(
            logits.float(), self.calibration.labels[part].to(logits.device), reduction="sum"
        )

    def score(self, candidate: Candidate, images: Images) -> Outcome:
        return self.pruner.within_memory(
            lambda size: Evaluator(self.model, images, size).score(candidate, self.context.check_stop)
        )

    def proxy(self, seed: int) -> Images:
        return self._images("proxy", self.roles.proxy(seed))

    def search(
        self,
        label: str,
        optimizer: Callable[[], RandomSearch],
        select: Callable[[np.ndarray], Selection],
        how: str,
        seed: int,
        checkpoint: Path,
        *,
        racing: bool = True,
        reference: float | None = None,
    ) -> tuple[np.ndarray, Json]:
        """The best point that the optimizer finds on the proxy set, and what it took. Saves after each step."""

        def attempt(batch_size: int) -> tuple[np.ndarray, Json]:
            size = min(batch_size, RACE_BATCH["cpu" if self.on_cpu else "gpu"]) if racing else batch_size
            race = Race(
                Evaluator(self.model, self.proxy(seed), size, repeated=True),
                partial(self.pruner.repaired, how=how, quickly=True),
                racing=racing,
                launch=1 if self.on_cpu else max(1, min(GPU_LAUNCH, batch_size // size)),
                after_batch=self.context.check_stop,
            )
            search = optimizer()
            saved: Json = (
                read_json(checkpoint) if checkpoint.exists() else {"costs": [], "curve": [], "race": race.state()}
            )
            race.restore(saved["race"])
            for costs in saved["costs"]:
                search.tell(costs)
            while not search.done:
                self.context.progress(label, search.step, search.steps + 1)
                saved["costs"].append(race.costs([select(point) for point in search.ask()]))
                saved["curve"].append(race.leader_accuracy)
                write_json(checkpoint, saved | {"race": race.state()})
                self.context.emit("search", label=label, step=search.step, best=race.leader_accuracy, plateau=reference)
                search.tell(saved["costs"][-1])
            work = {
                "curve": saved["curve"],
                "distinct_candidates": len(race.known),
                "images_scored": race.images_scored,
            }
            return search.best, work

        return self.pruner.within_memory(attempt)
