"""Encoder-decoders, calibrated on their own replies: text is scored by chrF, and speech by its error rate."""

import unicodedata
from abc import abstractmethod
from collections.abc import Sequence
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
from prunelab.models.inputs import Input, same_shapes
from prunelab.models.kinds.encoder_decoders import EncoderDecoder, SpeechModel
from prunelab.specs.tasks import TASK_RULES
from prunelab.tasks.compared import Judged, Shown
from prunelab.tasks.text import TextTask
from prunelab.tasks.towers import COUNTED_TEXTS, TowersTask, in_batches

TIMED_REPLIES = 8
WITHOUT_SPACES = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]")


def chrf_of_each(said: Sequence[str], golds: Sequence[str]) -> np.ndarray:
    """From 0 to 1 (Popović, 2015)."""
    from sacrebleu.metrics import CHRF

    metric, pairs = CHRF(), zip(said, golds, strict=True)
    return np.array([1.0 if text == gold else metric.sentence_score(text, [gold]).score / 100 for text, gold in pairs])


def has_no_word_spaces(transcript: str) -> bool:
    """Return whether most of its words are in a script that puts no spaces between words."""
    return len(WITHOUT_SPACES.findall(transcript)) > len(regex.findall(r"\w+", WITHOUT_SPACES.sub(" ", transcript)))


def transcript_errors(
    said: Sequence[str], golds: Sequence[str], *, by_character: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Return each transcript's errors and its length, in words or characters, without case or punctuation."""
    import jiwer

    plain = jiwer.Compose([jiwer.ToLowerCase(), jiwer.RemovePunctuation()])

    def units(text: str) -> str:
        words = plain(unicodedata.normalize("NFC", text)).split()
        return " ".join("".join(words) if by_character else words)

    found = [jiwer.process_words(units(gold), units(text)) for text, gold in zip(said, golds, strict=True)]
    errors = [each.substitutions + each.deletions + each.insertions for each in found]
    return np.array(errors), np.array([each.hits + each.substitutions + each.deletions for each in found])


class EncoderDecoderTask(TowersTask):
    held_out: list[Any]
    development: list[Any]

    @abstractmethod
    def sources(self, model: Any, examples: Sequence[Any]) -> list[dict[str, Tensor]]:
        """What the encoder is given."""

    def batches_of(self, sources: Sequence[dict[str, Tensor]], size: int) -> list[list[int]]:
        return same_shapes(sources, size)

    def with_replies(self, model: EncoderDecoder, examples: Sequence[Any], stage: str) -> list[dict[str, Tensor]]:
        """With the model's own reply for the decoder."""
        sources = self.sources(model, examples)

        def attempt(size: int) -> dict[int, Tensor]:
            replies: dict[int, Tensor] = {}
            for places in self.batches_of(sources, size):
                self.workspace.progress.stage(stage, len(replies), len(sources))
                replies |= zip(places, model.replies([sources[place] for place in places]), strict=True)
            return replies

        replies = self.within_memory(attempt)
        return [source | {"decoder_input_ids": replies[place]} for place, source in enumerate(sources)]

    def generated_texts(self, model: EncoderDecoder) -> list[str]:
        rows, part = [], 8 * self.batch_size  # in parts, since the features of a recording are large
        for start in range(0, len(self.held_out), part):
            answered = self.with_replies(
                model,
                self.held_out[start : start + part],
                f"Testing, part {start // part + 1} of {-(-len(self.held_out) // part)}",
            )
            rows += [each["decoder_input_ids"] for each in answered]
        return [text.strip() for text in model.tokenizer.batch_decode(rows, skip_special_tokens=True)]

    @cached_property
    def _timed(self) -> list[dict[str, Tensor]]:
        return self.with_replies(self.model, self.held_out[:TIMED_REPLIES], "Asking the dense model")

    def timed_batches(self, model: Any) -> list[Input]:
        """Both read the dense model's replies, so that a shorter reply does not pass for speed."""
        return in_batches(
            list(map(model.spelling.example, self._timed)) if model.spelling else self._timed, self.batch_size
        )

    def agreements(self, dense: Sequence[str], pruned: Sequence[str]) -> tuple[str, np.ndarray]:
        return "chrF", chrf_of_each(pruned, dense)

    def hold_out_development(self) -> None:
        self.held_out = self.development

    def held_out_inputs(self, count: int) -> Calibration:
        return Calibration(
            self.with_replies(self.model, self.held_out[:count], "Asking the dense model"), self.batch_size
        )

    @property
    def test_size(self) -> int:
        return len(self.held_out)


class TextToTextTask(EncoderDecoderTask, TextTask):
    rules, model_class = TASK_RULES["text_to_text"], EncoderDecoder

    def sources(self, model: Any, examples: Sequence[Example]) -> list[dict[str, Tensor]]:
        return [{"input_ids": each["input_ids"]} for each in self.encoded(model, examples)]

    def batches_of(self, sources: Sequence[dict[str, Tensor]], size: int) -> list[list[int]]:
        order = sorted(range(len(sources)), key=lambda place: len(sources[place]["input_ids"]))
        return [order[start : start + size] for start in range(0, len(order), size)]

    def read_calibration(self, name: str | None, count: int) -> tuple[list[dict[str, Tensor]], None]:
        return self.with_replies(self.model, self.free(name)[:count], "Asking the dense model"), None

    def all_text(self, name: str | None) -> Calibration:
        """The sources and the gold targets, and the model's own replies to some."""
        if (name, 0) not in self._calibrations:
            examples = self.free(name)[:COUNTED_TEXTS]
            texts = [*examples, *(Example(each.gold) for each in examples if each.gold)]
            self._calibrations[name, 0] = Calibration(
                [*self.calibration(name).inputs, *self.sources(self.model, texts)]
            )
        return self._calibrations[name, 0]

    def judge(self, model: Any) -> Judged:
        said = self.generated_texts(model)
        if not self.is_labelled:
            return Judged(said)
        scores = chrf_of_each(said, [each.gold for each in self.held_out])
        return Judged(said, None, "chrf", lambda counts: float(np.average(scores, weights=counts)))


class SpeechTask(EncoderDecoderTask):
    rules, model_class, noun = TASK_RULES["speech"], SpeechModel, "recordings"
    usual_batch: ClassVar[dict[str, int]] = {"cpu": 4, "gpu": 16}

    def read_data(self) -> None:
        data = load_audio(self.data_name, self.spec.encoding, self.spec.columns, self.workspace.pinned("data"))
        note, limit = self.workspace.progress.note, self.model.longest_seconds
        self.workspace.pin("data", self.data_name, data.fingerprint)
        train, test = ([each for each in split if each.seconds <= limit] for split in (data.train, data.test))
        for text in data.notes:
            note(text)
        if long := len(data.train) + len(data.test) - len(train) - len(test):
            note(f"{long:,} recordings are left out, since the model hears at most {limit:g} seconds at once.")
        if not test:
            raise InputError(f"{self.data_name} has no recording of at most {limit:g} seconds to test on. Split them.")
        # One such transcript would count as a single word, so it decides the measure for all.
        self.by_character = any(has_no_word_spaces(each.transcript or "") for each in (*train, *test))
        roles = self.divided(train, test)
        self.held_out = first_readable(roles.held_out, len(roles.held_out), note)
        self.development = first_readable(roles.development, len(roles.development), note)
        self.spare = self.unseen(roles.spare, self.held_out, lambda each: each.content)

    def shown(self, place: int) -> Shown:
        return Shown(Path(self.held_out[place].path).name, self.held_out[place].transcript)

    def sources(self, model: Any, examples: Sequence[Recording]) -> list[dict[str, Tensor]]:
        return [model.features(each.samples(model.processor.sampling_rate)) for each in examples]

    def read_calibration(self, name: str | None, count: int) -> tuple[list[dict[str, Tensor]], None]:
        recordings = first_readable(self.spare, count, self.workspace.progress.note) or self.held_out[:1]
        return self.with_replies(self.model, recordings, "Asking the dense model"), None

    def judge(self, model: Any) -> Judged:
        said = self.generated_texts(model)
        if self.held_out[0].transcript is None:
            return Judged(said)
        golds = [each.transcript for each in self.held_out]
        errors, lengths = transcript_errors(said, golds, by_character=self.by_character)
        measure = "character_error_rate" if self.by_character else "word_error_rate"
        return Judged(said, None, measure, lambda counts: float(counts @ errors / max(1, counts @ lengths)))
