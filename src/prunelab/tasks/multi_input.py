"""What the tasks share whose models take several named tensors: reading texts, splitting, and calibration."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from torch import Tensor

from prunelab.calibration.batches import Calibration
from prunelab.data.overlap import distinct
from prunelab.data.tables.class_labels import HeadLabels
from prunelab.data.text.examples import Example, ExampleData, load_examples
from prunelab.errors import InputError
from prunelab.evaluate.splits import E, shuffled
from prunelab.evaluate.splits import split_examples as divided
from prunelab.files import Json
from prunelab.models.base import Model
from prunelab.models.source import Source
from prunelab.specs.inputs import TaskInputs
from prunelab.specs.settings import RecipeSettings
from prunelab.specs.tasks import Gold
from prunelab.structure.layers import any_index, is_layer, parameter_bytes, parameter_count, weight_of
from prunelab.tasks.base import FetchedData, matrix_lines
from prunelab.tasks.compared import ComparedTask

Features = dict[str, Tensor]  # one example, as a model takes it


class MultiInputTask(ComparedTask):
    head: HeadLabels | None = None  # The texts' labels must be among its classes.
    gold: Gold | None = None  # If it is set, it replaces that of the rules.

    @classmethod
    def describe(cls, model: Model, settings: RecipeSettings) -> Json:
        shapes = Counter(
            (any_index(name), *weight_of(layer).shape[:2])
            for prefix, block in model.blocks.items()
            for name, layer in block.named_modules(prefix=prefix)
            if is_layer(layer)
        )
        exception = ", but for --structure vocabulary" if "vocabulary" in cls.rules.structures else ""
        size = parameter_bytes(model.module)
        return {
            "structure": ", ".join(cls.rules.structures),
            "blocks": len(model.blocks),
            "prunable_parameters": sum(map(parameter_count, model.blocks.values())),
            "pruned": matrix_lines(shapes),
            "left_dense": [f"all outside the blocks{exception}"],
            "memory": {"weights": size, "fine-tuning": 4 * size},
        }

    @classmethod
    def fetch_data(cls, inputs: TaskInputs, source: Source | None, pinned: str | None) -> Iterator[FetchedData]:
        names = [inputs.data] if cls.rules.data == "texts" else []
        for name in dict.fromkeys([*names, *inputs.calibration_sources]):
            texts = load_examples(name, cls.rules.gold, inputs.encoding, cls.text_columns(inputs, name))
            yield FetchedData("texts", name, f"{len(texts.train) + len(texts.test):,} texts")

    @classmethod
    def text_columns(cls, inputs: TaskInputs, name: str) -> dict[str, str]:
        """Return the entries of --columns that apply to this file of texts."""
        return inputs.columns if name == inputs.data else {}

    def read_texts(self, name: str, role: str) -> ExampleData:
        columns = self.text_columns(self.inputs, name)
        data = load_examples(name, self.gold or self.rules.gold, self.inputs.encoding, columns, self.head)
        self.workspace.pin(role, name, data.fingerprint)
        for note in data.notes:
            self.note(note)
        return data

    def calibration_texts(self, name: str) -> list[Example]:
        data = self.read_texts(name, f"calibration texts {name}")
        return distinct(shuffled(data.train or data.test), lambda example: example.content)

    def split_examples(self, train: Sequence[E], test: Sequence[E]) -> list[E]:
        """Set the test and development splits, and return the examples that are left to calibrate on."""
        inputs = self.inputs
        named = {Path(name).resolve() for name in (inputs.calibration, *inputs.calibration_sources)}
        spares_some = inputs.calibrates_on_data or Path(inputs.data).resolve() in named
        splits = divided(train, test, inputs.test_size, spares_some=spares_some, development=inputs.development_size)
        for note in splits.notes:
            self.note(note)
        self.test_split = splits.held_out
        self.development_split = splits.development
        return splits.spare

    def unseen(self, spare: Sequence[E], tested: Sequence[E]) -> list[E]:
        """Return the spare examples that repeat none that a model is tested on."""
        seen = {example.content for example in tested}
        unseen = [example for example in spare if example.content not in seen]
        if repeats := len(spare) - len(unseen):
            self.note(f"Calibration leaves out {repeats:,} of the {self.noun}, since the model is also tested on them.")
        if not unseen and (spare or self.inputs.calibrates_on_data):
            raise InputError(f"No {self.noun} are left to calibrate on. Give more, or lower --test-size.")
        return unseen

    @abstractmethod
    def read_calibration(self, name: str | None, count: int) -> tuple[list[Features], Tensor | None]:
        """Return examples, and their classes if they have any."""

    def calibration(self, name: str | None, samples: int | None = None) -> Calibration:
        count = samples or self.inputs.calibration_size
        if (name, count) not in self._calibrations:
            examples, labels = self.read_calibration(name, count)
            if len(examples) < count and not samples and (name or self.inputs.calibrates_on_data):
                self.note(f"Only {len(examples):,} {self.noun} are available for calibration.")
            self._calibrations[name, count] = Calibration(examples, self.batch.size, self.batch.size, labels)
        return self._calibrations[name, count]
