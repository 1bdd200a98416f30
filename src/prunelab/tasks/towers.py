"""What the tasks share whose models take several named tensors: loading, and which examples have which role."""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from pathlib import Path
from typing import ClassVar, TypeVar

import numpy as np
from torch import Tensor

from prunelab.calibration.batches import Calibration
from prunelab.data.overlap import distinct
from prunelab.data.tables.class_labels import Head
from prunelab.data.text.examples import Example, ExampleData, load_examples
from prunelab.errors import InputError
from prunelab.evaluate.splits import Divided, E, divided, shuffled
from prunelab.files import Json
from prunelab.hardware.devices import dtype_name, pick_dtype
from prunelab.models.base import Model
from prunelab.models.inputs import Input, same_shapes, stacked
from prunelab.models.kinds.class_mapping import CHECKED_EXAMPLES, checked_pairing
from prunelab.models.kinds.encoders import TextClassifier
from prunelab.models.kinds.towers import Towers
from prunelab.models.source import Source
from prunelab.specs.jobs import IMAGE_ROLES, PruneSpec, RecipeSettings
from prunelab.specs.sugar import calibration_size, recipes_of
from prunelab.specs.tasks import Gold
from prunelab.tasks.base import Workspace
from prunelab.tasks.compared import ComparedTask
from prunelab.tasks.inspection import block_facts

T = TypeVar("T")
COUNTED_TEXTS = 100_000  # to choose a vocabulary by


class TowersTask(ComparedTask):
    model_class: ClassVar[type[Towers]]
    usual_batch: ClassVar[dict[str, int]] = {"cpu": 32, "gpu": 128}

    def __init__(self, workspace: Workspace, spec: PruneSpec, source: Source | None, development: int = 0) -> None:
        assert source is not None and spec.data is not None
        self.development_size = development
        self.spec, self.data_name, device = spec, spec.data, workspace.device
        dtype = pick_dtype("float32" if spec.dtype == "auto" else spec.dtype, device)
        super().__init__(workspace, source, dtype, casts=spec.dtype != "auto")
        workspace.progress.stage("Loading the model")
        key = (self.fingerprint, dtype, device, self.rules.name)
        self.model = workspace.cache.get("model", key, lambda: self.model_class.load(source).ready(device, dtype))
        self.model.source = source  # the cached model may have come from a copy of these files
        self.batch_size = spec.batch_size or self.usual_batch["cpu" if device.type == "cpu" else "gpu"]
        self._calibrations: dict[tuple[str | None, int], Calibration] = {}
        workspace.record(dtype=dtype_name(dtype))
        workspace.progress.stage(f"Reading the {self.noun}")
        self.read_data()

    @abstractmethod
    def read_data(self) -> None: ...

    @abstractmethod
    def read_calibration(self, name: str | None, count: int) -> tuple[list[dict[str, Tensor]], Tensor | None]:
        """Examples, and their classes if they have any."""

    @classmethod
    def open(cls, source: Source) -> Model:
        return cls.model_class.load(source)

    @classmethod
    def inspect(cls, source: Source | None, settings: RecipeSettings) -> tuple[Model, Json]:
        assert source is not None
        model = cls.model_class.load(source, weights=False)
        return model, block_facts(model, cls.rules)

    @cached_property
    def calibrates_on_data(self) -> bool:
        return any(step.reads_data and not step.calibration for step in recipes_of(self.spec, self.rules)[0].steps)

    def divided(self, train: Sequence[E], test: Sequence[E]) -> Divided[E]:
        """Return distinct held-out, development and calibration examples, and note what was left out."""
        named = [self.spec.calibration, *(step.calibration for step in recipes_of(self.spec, self.rules)[0].steps)]
        names_data = any(name and Path(name).resolve() == Path(self.data_name).resolve() for name in named)
        spares_some = self.calibrates_on_data or names_data
        roles = divided(train, test, self.spec.test_size, spares_some=spares_some, development=self.development_size)
        for note in roles.notes:
            self.workspace.progress.note(note)
        return roles

    def calibration(self, name: str | None, samples: int | None = None) -> Calibration:
        if (key := (name, samples or calibration_size(self.spec, self.rules))) not in self._calibrations:
            examples, labels = self.read_calibration(*key)
            if len(examples) < key[1] and not samples and (name or self.calibrates_on_data):
                self.workspace.progress.note(f"Only {len(examples):,} {self.noun} are available for calibration.")
            self._calibrations[key] = Calibration(examples, self.batch_size, self.batch_size, labels)
        return self._calibrations[key]

    @property
    def _head(self) -> Head | None:
        if not isinstance(self.model, TextClassifier) or len(self.model.labels) < 2:
            return None
        return Head(self.model.labels, self.model.module.config.problem_type == "multi_label_classification")

    def texts_in(self, name: str, gold: Gold, role: str) -> ExampleData:
        # --columns names those of --data, unless that holds no texts.
        columns = self.spec.columns if name == self.data_name or self.rules.data != "texts" else {}
        if self.rules.data == "images":
            columns = {role: column for role, column in columns.items() if role not in IMAGE_ROLES}
        data = load_examples(name, gold, self.spec.encoding, columns, self._head)
        self.workspace.pin(role, name, data.fingerprint)
        for note in data.notes:
            self.workspace.progress.note(note)
        return data

    def other_texts(self, name: str, gold: Gold) -> list[Example]:
        data = self.texts_in(name, gold, f"calibration texts {name}")
        return distinct(shuffled(data.train or data.test), lambda each: each.content)

    def checked_classes(
        self, classes: Sequence[str], guess: tuple[list[int], list[str]], examples: Sequence[Example]
    ) -> tuple[list[int], list[str]]:
        """Return what `match_classes` found, once the original model's predictions have tested any guess in it."""
        if not guess[1]:
            return guess
        examples = [each for each in examples if each.gold is not None][:CHECKED_EXAMPLES]
        seconds = [each.second or "" for each in examples] if examples[0].second else None
        logits = self.outputs(self.model.logits, self.model.encoded([each.text for each in examples], seconds))
        truth = np.array([classes.index(each.gold) for each in examples])
        return checked_pairing(self.model.labels, classes, guess, truth, logits.argmax(1).numpy())

    def unseen(self, spare: Sequence[T], held_out: Sequence[T], key: Callable[[T], Hashable]) -> list[T]:
        """Those that repeat no example that a model is judged on."""
        seen = set(map(key, held_out))
        free = [each for each in spare if key(each) not in seen]
        if repeats := len(spare) - len(free):
            self.workspace.progress.note(
                f"Calibration leaves out {repeats:,} of the {self.noun}, since the model is also tested on them."
            )
        if not free and (spare or self.calibrates_on_data):
            raise InputError(f"No {self.noun} are left to calibrate on. Give more, or lower --test-size.")
        return free


def in_batches(examples: Sequence[dict[str, Tensor]], size: int) -> list[Input]:
    return [stacked([examples[place] for place in each]) for each in same_shapes(examples, size)]
