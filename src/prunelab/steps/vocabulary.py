"""Step `vocabulary`: tokens that the user's text does not need leave the embeddings, the head and the tokenizer."""

import math
import re
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from prunelab.calibration.batches import Calibration
from prunelab.calibration.block_loop import outputs_of
from prunelab.calibration.replay import can_replay
from prunelab.data.text.windows import general_texts
from prunelab.errors import InputError
from prunelab.exports.safetensors.tokenizer import named_ids, renumbered, stale_files
from prunelab.files import Json
from prunelab.hardware.devices import upload
from prunelab.models.base import Model, TextModel
from prunelab.models.configs import Edits, settings_named
from prunelab.models.tokenizer.mapping import TokenMapping
from prunelab.models.tokenizer.vocabulary import Vocabulary
from prunelab.results.prune import StepResult
from prunelab.specs.steps import VocabularySpec
from prunelab.steps.base import Scope, Step
from prunelab.steps.candidates import SHARES, CandidateRequest, Candidates, Phase, StepCandidate
from prunelab.structure.cuts import Changes, install, installed
from prunelab.structure.layers import suppress_failure

ANY_KEY = re.compile("")
SIZE_KEY = re.compile("^vocab_size(_per_layer_input)?$")
OTHER_TOWER = re.compile("vision|audio|vq")
ROUND_TO = 64  # rows of a large vocabulary, for faster kernels
PREDICTED_TOKENS, PREDICTED_WINDOW = 8192, 128
ANSWER_WEIGHT = 16.0
TEXT_PARTS = 10  # The growth in tokens is measured on the last of this many parts of the text.


class VocabularyStep(Step[VocabularySpec]):
    def check(self, model: Model, earlier: set[str]) -> Scope:
        assert isinstance(model, TextModel)
        model.require_token_head("step vocabulary")
        vocabulary, rows = Vocabulary(model.tokenizer), _rows(model)
        required = np.array(sorted(vocabulary.required(_named_ids(model))))
        if self._count(model) < len(required):
            raise InputError(
                f"{len(required):,} of the {rows:,} tokens must stay, so that any text can be spelt. "
                f"Give a sparsity of {int(100 * (1 - len(required) / rows)) / 100:g} or less."
            )
        vocabulary.cut(required)
        if not _cut_equals_original(model, torch.from_numpy(required[required < rows])):
            raise InputError(
                f"The vocabulary of {type(model.module).__name__} cannot be cut, because the model uses the "
                "tokens' ids outside its embeddings too."
            )
        stale = stale_files(model.source.path) if model.source else []
        notes = [f"The export will lack {', '.join(stale)}, since only tokenizer.json can be cut."] if stale else []
        return Scope(set(_token_axes(model)), notes)

    def _count(self, model: TextModel) -> int:
        rows = _rows(model)
        step = ROUND_TO if rows >= 100 * ROUND_TO and self.spec.sparsity else 1
        return step * round((1 - (self.spec.sparsity or 0)) * rows / step)

    def apply(self, model: Model, tensors: set[str]) -> StepResult:
        assert isinstance(model, TextModel)
        self.inputs.progress.stage("Choosing the tokens")
        vocabulary, rows, named = Vocabulary(model.tokenizer), _rows(model), _named_ids(model)
        text = torch.cat(self.inputs.calibration().token_rows())
        split = len(text) - max(1, len(text) // TEXT_PARTS)
        expected = self._predicted_shares(model, text[:split])
        spare = max(0, vocabulary.size - rows)  # Special tokens without a row, as Gemma 3's for images, stay last.

        def chosen(tokens: Tensor) -> np.ndarray:
            counts = functional.pad(tokens.bincount(minlength=rows) + len(tokens) * expected, (0, spare))
            return vocabulary.choose(counts.numpy(), self._count(model) + spare, named)

        lengths = torch.tensor(list(map(len, vocabulary.pieces(chosen(text[:split])))))
        growth = float(lengths[text[split:]].float().mean()) - 1
        before = _general_token_counts(model)
        kept = np.array(self.inputs.checkpoints.remembered("kept", list[int], lambda: chosen(text).tolist()))
        changes, edits = _changes(model, torch.from_numpy(kept[kept < rows]))
        install(changes)
        model.edit_config(edits)
        if generation := _generation(model):
            for name, value in renumbered(generation, _new_ids(kept)).items():
                if value != generation[name]:
                    setattr(model.module.generation_config, name, value)
        spelling = TokenMapping.of(vocabulary.pieces(kept), torch.from_numpy(kept), model.position_limit)
        model.spelling = model.spelling.then(spelling) if model.spelling else spelling
        model.tokenizer = vocabulary.cut(kept)
        vars(model).pop("example", None)  # It may be cached in the old tokens.
        others = ", ".join(
            f"{count / before[kind] - 1:.0%} for {kind}" for kind, count in _general_token_counts(model).items()
        )
        summary = (
            f"{_rows(model):,} of the {rows:,} tokens stay. New text like yours takes {growth:.1%} more tokens. "
            f"In general text that is {others}."
        )
        return self.result(summary, sparsity=1 - _rows(model) / rows, token_growth=growth)

    @torch.no_grad()
    def _predicted_shares(self, model: Model, text: Tensor) -> Tensor:
        """Return the mean probability that a language model gives each token, on the recipe's answers or else the text.

        This keeps tokens that the model writes but the text lacks, such as the start of a name that opens a reply.
        """
        inputs = self.inputs
        is_elsewhere = model.device.type != inputs.device.type
        if not inputs.calibration().is_token_rows or (is_elsewhere and not can_replay(model)):
            return torch.zeros(_rows(model))
        window = max(1, min(PREDICTED_WINDOW, len(text)))
        windows = Calibration(text[: len(text) // window * window].view(-1, window))
        calibrations = (inputs.calibration(), *inputs.later_calibrations())
        data = next((data for data in calibrations if data.is_answer is not None), windows)
        name = f"expected-{_rows(model)}-{data.fingerprint}"
        if saved := inputs.shared.load_tensors(name):
            return saved[0]["shares"]
        rows = data.input_batches(1)
        indices = range(0, len(rows), max(1, sum(map(torch.numel, rows)) // PREDICTED_TOKENS))
        sample = [rows[index] for index in indices]
        outputs = outputs_of(model, sample, inputs.device, inputs.progress, "Asking the model")
        total = torch.zeros(_rows(model))
        for index, logits in zip(indices, outputs, strict=True):
            weights = upload(data.position_weights(index, ANSWER_WEIGHT), logits.device)
            total[: logits.shape[-1]] += (weights @ logits[0].float().softmax(-1)).cpu()
        inputs.shared.save_tensors(name, {"shares": total.div_(total.sum().clamp(min=1e-30))})
        return total


def _general_token_counts(model: TextModel) -> dict[str, int]:
    """Return how many tokens the model's tokenizer needs for each kind of general text."""
    return {
        kind: sum(map(len, model.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]))
        for kind, texts in general_texts().items()
    }


def _rows(model: Model) -> int:
    """Return the number of rows of the embeddings, which may have spare ones."""
    return len(next(model.module.get_input_embeddings().parameters()))


def _generation(model: Model) -> Json:
    config = getattr(model.module, "generation_config", None)
    return config.to_dict() if config else {}


def _named_ids(model: Model) -> set[int]:
    return named_ids(model.edited_settings()) | named_ids(_generation(model))


def _new_ids(kept: Any) -> dict[int, int]:
    return {old: new for new, old in enumerate(kept.tolist())}


def _size_edits(model: Model, size: int) -> Edits:
    settings = settings_named(model.edited_settings(), SIZE_KEY)
    return {key: size for key, value in settings if value == _rows(model) and not OTHER_TOWER.search(key[0])}


def _token_axes(model: Model) -> dict[str, int]:
    """Return the tensors that grow with the vocabulary, each with that axis."""
    before, after = (model.built(edits).state_dict() for edits in ({}, _size_edits(model, _rows(model) + 1)))
    return {
        name: axis
        for name, tensor in before.items()
        for axis, size in enumerate(after[name].shape)
        if size != tensor.shape[axis]
    }


def _changes(model: Model, kept: Tensor) -> tuple[Changes, Edits]:
    new_ids, changes = _new_ids(kept), Changes()
    state = model.module.state_dict(keep_vars=True)
    made: dict[int, Tensor] = {}  # so that tied tensors stay tied
    for path, axis in _token_axes(model).items():
        owner, _, name = path.rpartition(".")
        module, old = model.module.get_submodule(owner), state[path]
        if id(old) not in made:
            rows = old.detach().index_select(axis, upload(kept, old.device))
            made[id(old)] = nn.Parameter(rows, requires_grad=False) if isinstance(old, nn.Parameter) else rows
        if isinstance(module, nn.Embedding):
            changes.append((module, "padding_idx", new_ids.get(module.padding_idx)))  # type: ignore[arg-type]
        changes.append((module, name, made[id(old)]))
    sized = [module for module in model.module.modules() if vars(module).get("vocab_size") == _rows(model)]
    changes += [(module, "vocab_size", len(kept)) for module in sized]
    settings = model.edited_settings()
    before = dict(settings_named(settings, ANY_KEY))
    edits = {key: new for key, new in settings_named(renumbered(settings, new_ids), ANY_KEY) if new != before[key]}
    return changes, edits | _size_edits(model, len(kept))


@torch.no_grad()
def _cut_equals_original(model: TextModel, kept: Tensor) -> bool:
    """Try the cut on a text of tokens that stay. They come from the vocabulary's end, so that their ids change."""

    def text(ids: Tensor) -> Any:
        if isinstance(example := model.example, Tensor):
            return ids[None, -example.shape[1] :]
        lengths = {name: tensor.shape[1] for name, tensor in example.items() if name.endswith("input_ids")}
        return example | {name: ids[None, -length:] for name, length in lengths.items()}

    named, new_ids = _named_ids(model), _new_ids(kept)
    ordinary = [new for old, new in new_ids.items() if old not in named][-64:]
    if (end := model.tokenizer.eos_token_id) in new_ids:  # Some heads read this token.
        ordinary.append(new_ids[end])
    original = model.logits(text(kept[ordinary])).float()
    original = original[..., upload(kept, original.device)] if model.output == "tokens" else original
    tolerance = 1e-5 if model.dtype == torch.float32 else 2e-2
    with suppress_failure(RuntimeError, IndexError, ValueError), installed(_changes(model, kept)[0]):
        cut = model.logits(text(torch.tensor(ordinary))).float()
        return cut.shape == original.shape and bool((cut - original).norm() <= tolerance * original.norm())
    return False


def vocabulary_candidates(request: CandidateRequest) -> Candidates:
    model = request.model
    assert isinstance(model, TextModel)
    removable = 1 - len(Vocabulary(model.tokenizer).required(_named_ids(model))) / _rows(model)
    shares = SHARES[removable > SHARES + 0.01].tolist()
    # The loss is only the shape of a curve. The search's trials set its scale.
    items = [StepCandidate(VocabularySpec(sparsity=share), share, (-math.log1p(-share)) ** 1.5) for share in shares]
    # With no number of samples, the step counts the tokens of all the text.
    return Candidates(
        items, Phase.BEFORE_CUTS, lambda spec, _, effort: effort.with_calibration(spec, None), is_recoverable=False
    )
