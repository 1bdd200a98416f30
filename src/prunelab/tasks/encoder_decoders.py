"""Encoder-decoders, calibrated on their own replies: text is scored by chrF, and speech by its error rate."""

import math
import unicodedata
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import regex
from torch import Tensor

from prunelab.calibration.batches import Calibration
from prunelab.data.audio.loading import Recording, first_readable, load_audio
from prunelab.data.text.examples import Example
from prunelab.errors import InputError
from prunelab.models.inputs import Input, batches_by_shape
from prunelab.models.kinds.encoder_decoders import EncoderDecoder, SpeechModel
from prunelab.models.source import Source
from prunelab.specs.inputs import TaskInputs
from prunelab.specs.jobs import ShrinkSpec
from prunelab.specs.tasks import TASK_RULES
from prunelab.tasks.base import FetchedData
from prunelab.tasks.compared import RANKING_EXAMPLES, ExampleView, Metric, ModelResults
from prunelab.tasks.multi_input import Features, MultiInputTask
from prunelab.tasks.text import COUNTED_TEXTS, TextTask, encoded

TIMED_REPLIES = 8
UNRELATED_CHRF = 0.15  # Any two texts in one language share about this much.
WITHOUT_SPACES = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]")


def chrf_of_each(texts: Sequence[str], golds: Sequence[str]) -> np.ndarray:
    """Return each text's chrF (Popović, 2015), from 0 to 1."""
    from sacrebleu.metrics import CHRF

    metric = CHRF()
    scores = np.ones(len(texts))
    for index, (text, gold) in enumerate(zip(texts, golds, strict=True)):
        if text != gold:  # Two empty texts would score 0.
            scores[index] = metric.sentence_score(text, [gold]).score / 100
    return scores


def has_no_word_spaces(transcript: str) -> bool:
    """Return whether most of its words are in a script that puts no spaces between words."""
    spaced_words = regex.findall(r"\w+", WITHOUT_SPACES.sub(" ", transcript))
    return len(WITHOUT_SPACES.findall(transcript)) > len(spaced_words)


def transcript_errors(
    texts: Sequence[str], golds: Sequence[str], *, by_character: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Return each transcript's errors and its length, in words or characters, without case or punctuation."""
    import jiwer

    plain = jiwer.Compose([jiwer.ToLowerCase(), jiwer.RemovePunctuation()])

    def units(text: str) -> str:
        words = plain(unicodedata.normalize("NFC", text)).split()
        return " ".join("".join(words) if by_character else words)

    edits = [jiwer.process_words(units(gold), units(text)) for text, gold in zip(texts, golds, strict=True)]
    errors = [edit.substitutions + edit.deletions + edit.insertions for edit in edits]
    lengths = [edit.hits + edit.substitutions + edit.deletions for edit in edits]
    return np.array(errors), np.array(lengths)


class EncoderDecoderTask(MultiInputTask):
    @abstractmethod
    def encoder_inputs(self, model: Any, examples: Sequence[Any]) -> list[Features]: ...

    def generation_batches(self, rows: Sequence[Features], size: int) -> list[list[int]]:
        return batches_by_shape(rows, size)

    def with_replies(
        self, model: EncoderDecoder, examples: Sequence[Any], stage: str = "Asking the original model"
    ) -> list[Features]:
        """Return each example's inputs, with the model's own reply as the decoder's."""
        rows = self.encoder_inputs(model, examples)

        def attempt(size: int) -> dict[int, Tensor]:
            replies: dict[int, Tensor] = {}
            for batch in self.generation_batches(rows, size):
                self.progress.stage(stage, len(replies), len(rows))
                replies |= zip(batch, model.replies([rows[index] for index in batch]), strict=True)
            return replies

        replies = self.batch.run(attempt)
        return [row | {"decoder_input_ids": replies[index]} for index, row in enumerate(rows)]

    def generated_texts(self, model: EncoderDecoder) -> list[str]:
        replies = []
        size = 8 * self.batch.size  # It works in parts, since the features of a recording are large.
        parts = math.ceil(self.test_size / size)
        for part in range(parts):
            examples = self.test_split[part * size : (part + 1) * size]
            rows = self.with_replies(model, examples, f"Testing, part {part + 1} of {parts}")
            replies += [row["decoder_input_ids"] for row in rows]
        return [text.strip() for text in model.tokenizer.batch_decode(replies, skip_special_tokens=True)]

    @cached_property
    def _timed(self) -> Calibration:
        return Calibration(self.with_replies(self.model, self.test_split[:TIMED_REPLIES]))

    def timed_batches(self, model: Any) -> list[Input]:
        # Every model reads the original's replies, so that a shorter reply does not pass for speed.
        examples = self._timed.spelled(model.spelling) if model.spelling else self._timed
        return examples.input_batches(self.batch.size)

    def agreements(self, original: Sequence[str], pruned: Sequence[str]) -> tuple[str, np.ndarray]:
        return "chrF", chrf_of_each(pruned, original)

    def test_inputs(self) -> Calibration:
        return Calibration(self.with_replies(self.model, self.test_split[:RANKING_EXAMPLES]), self.batch.size)


class TextToTextTask(EncoderDecoderTask, TextTask):
    rules = TASK_RULES["text_to_text"]
    open = EncoderDecoder.load

    def encoder_inputs(self, model: Any, examples: Sequence[Example]) -> list[Features]:
        return [{"input_ids": row["input_ids"]} for row in encoded(model, examples)]

    def generation_batches(self, rows: Sequence[Features], size: int) -> list[list[int]]:
        order = sorted(range(len(rows)), key=lambda index: len(rows[index]["input_ids"]))
        return [order[start : start + size] for start in range(0, len(order), size)]

    def read_calibration(self, name: str | None, count: int) -> tuple[list[Features], None]:
        return self.with_replies(self.model, self.calibration_examples(name)[:count]), None

    def all_text(self, name: str | None) -> Calibration:
        """Return the source texts and the gold targets, and the model's own replies to some."""
        examples = self.calibration_examples(name)[:COUNTED_TEXTS]
        texts = [*examples, *(Example(example.gold) for example in examples if example.gold)]
        return Calibration([*self.calibration(name).inputs, *self.encoder_inputs(self.model, texts)])

    def evaluate(self, model: Any) -> ModelResults:
        texts = self.generated_texts(model)
        if not self.is_labelled:
            return ModelResults(texts)
        scores = chrf_of_each(texts, [example.gold or "" for example in self.test_split])
        metric = Metric("chrf", lambda counts: float(np.average(scores, weights=counts)), UNRELATED_CHRF)
        return ModelResults(texts, metric=metric)


class SpeechTask(EncoderDecoderTask):
    rules = TASK_RULES["speech"]
    open = SpeechModel.load
    noun = "recordings"
    usual_batch: ClassVar[dict[str, int]] = {"cpu": 4, "gpu": 16}

    @classmethod
    def fetch_data(cls, inputs: TaskInputs, source: Source | None, pinned: str | None) -> Iterator[FetchedData]:
        data = load_audio(inputs.data, inputs.encoding, inputs.columns, pinned)
        yield FetchedData(cls.noun, inputs.data, f"{len(data.train) + len(data.test):,} recordings")

    @classmethod
    def example_kind(cls, spec: ShrinkSpec) -> str:
        return cls.noun

    def read_data(self) -> None:
        name = self.inputs.data
        limit = self.model.longest_seconds
        data = load_audio(name, self.inputs.encoding, self.inputs.columns, self.workspace.pinned("data"))
        self.workspace.pin("data", name, data.fingerprint)
        train, test = ([clip for clip in split if clip.seconds <= limit] for split in (data.train, data.test))
        for note in data.notes:
            self.note(note)
        if long := len(data.train) + len(data.test) - len(train) - len(test):
            self.note(f"{long:,} recordings are left out, since the model hears at most {limit:g} seconds at once.")
        if not test:
            raise InputError(f"{name} has no recording of at most {limit:g} seconds to test on. Split them.")
        # One such transcript would count as a single word, so it decides the measure for all.
        self.by_character = any(has_no_word_spaces(clip.transcript or "") for clip in (*train, *test))
        spare = self.split_examples(train, test)
        self.test_split = first_readable(self.test_split, self.test_size, self.note)
        self.development_split = first_readable(self.development_split, len(self.development_split), self.note)
        self.spare = self.unseen(spare, self.test_split)

    def view(self, index: int) -> ExampleView:
        return ExampleView(Path(self.test_split[index].path).name, self.test_split[index].transcript)

    def encoder_inputs(self, model: Any, examples: Sequence[Recording]) -> list[Features]:
        return [model.features(clip.samples(model.processor.sampling_rate)) for clip in examples]

    def read_calibration(self, name: str | None, count: int) -> tuple[list[Features], None]:
        # None may be left if no step reads data, but such a step still takes one example.
        clips = first_readable(self.spare, count, self.note) or self.test_split[:1]
        return self.with_replies(self.model, clips), None

    def evaluate(self, model: Any) -> ModelResults:
        texts = self.generated_texts(model)
        golds = [clip.transcript for clip in self.test_split]
        if golds[0] is None:
            return ModelResults(texts)
        errors, lengths = transcript_errors(texts, golds, by_character=self.by_character)
        key = "character_error_rate" if self.by_character else "word_error_rate"
        metric = Metric(key, lambda counts: float(counts @ errors / max(1, counts @ lengths)), chance=1)
        return ModelResults(texts, metric=metric)
