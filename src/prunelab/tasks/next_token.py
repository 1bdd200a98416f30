"""A language model in a study: scored by whether its likeliest next token is the text's own."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from prunelab.calibration.batches import Calibration, windows_per_batch
from prunelab.data.overlap import copies_notes, distinct
from prunelab.data.text.windows import study_text
from prunelab.errors import InputError
from prunelab.files import digest, seed_from
from prunelab.hardware.devices import AdaptiveBatch, dtype_name
from prunelab.models.base import Model
from prunelab.models.kinds.language import position_limit
from prunelab.models.placement import place_model
from prunelab.models.source import Source
from prunelab.specs.inputs import study_inputs
from prunelab.specs.jobs import StudySpec
from prunelab.specs.studies import MIN_WINDOWS
from prunelab.tasks.base import MEMORY_REMEDY, Workspace
from prunelab.tasks.image_evaluator import PerExample, score_logits
from prunelab.tasks.language import LanguageTask


@dataclass(frozen=True)
class Windows:
    tokens: Tensor  # (windows, length)
    labels: Tensor  # what follows each of a window's last few tokens

    def __len__(self) -> int:
        return len(self.labels)

    def batches(self, size: int) -> list["Windows"]:
        return [Windows(*pair) for pair in zip(self.tokens.split(size), self.labels.split(size), strict=True)]

    def scored(self, model: Model) -> PerExample:
        return self.judged(model.logits(self.tokens))

    def judged(self, logits: Tensor) -> PerExample:
        """Score the logits as those of one candidate, with each window's tokens in turn."""
        scored = logits[:, -self.labels.shape[1] :]
        return score_logits(scored.flatten(0, 1)[None], self.labels.flatten())


class NextTokenTask:
    """Held-out, calibration and proxy windows never overlap. A seed changes only the proxy sample."""

    def __init__(self, workspace: Workspace, spec: StudySpec, source: Source | None) -> None:
        task = LanguageTask(workspace, study_inputs(spec), source)
        self.workspace = workspace
        self.window = spec.window_tokens
        self.per_example = spec.scored_tokens
        length = spec.tokens_read
        if length > (limit := position_limit(task.config)):
            raise InputError(f"This model reads {limit} tokens. Give --window {limit - length + self.window} or less.")
        workspace.progress.stage("Reading the text")
        rows = study_text(spec).windows(task.tokenizer, length + 1, workspace.progress)
        if workspace.pinned("data") != digest(rows.tolist()):  # A stored run may have begun with the repeats.
            total = len(rows)
            rows = np.array(distinct(rows, np.ndarray.tobytes))
            for note in copies_notes("text's windows", total - len(rows)):
                workspace.progress.note(note)
        text = digest(rows.tolist())
        workspace.pin("data", spec.data, text)
        self._assign_roles(torch.from_numpy(np.random.default_rng(0).permutation(rows)), spec)
        self.model = task.cached()
        self.model.require_token_head("a study")
        place_model(self.model, workspace.device)
        sizes = (spec.test_size, spec.calibration_size, spec.proxy_size, self.window, self.per_example)
        dtype = dtype_name(task.dtype)
        self.identity = digest(task.fingerprint, text, dtype, sizes, spec.batch_size)
        workspace.record(dtype=dtype, held_out=digest(self.held_out.tokens.tolist(), self.per_example))
        usual = windows_per_batch("cpu", length) * (1 if task.hardware == "cpu" else 4)
        self.batch = AdaptiveBatch(spec.batch_size or usual, workspace.progress.note, MEMORY_REMEDY)

    def _assign_roles(self, rows: Tensor, spec: StudySpec) -> None:
        """Divide the windows among their roles, in the wanted proportions if the text is too short."""
        wanted = np.array(spec.window_counts)
        if len(rows) < MIN_WINDOWS * len(wanted):
            raise InputError(
                f"{spec.data} has {len(rows)} windows of {rows.shape[1]} tokens, and a study needs "
                f"{MIN_WINDOWS * len(wanted)}. Give more text or a smaller --window."
            )
        counts = wanted
        spare = wanted - MIN_WINDOWS
        if len(rows) < wanted.sum():
            counts = MIN_WINDOWS + spare * (len(rows) - MIN_WINDOWS * len(wanted)) // spare.sum()
            self.workspace.progress.note(
                f"The text has only {len(rows)} windows: {counts[0]} are held out, {counts[1]} calibrate and "
                f"{counts[2]} guide the search."
            )
        held_out, calibration, self._proxy_pool = rows.tensor_split(np.cumsum(counts[:2]).tolist())
        self.held_out = self._windows(held_out)
        self.calibration_windows = self._windows(calibration)
        self.test_size, self.proxy_size = (int(counts[role]) * self.per_example for role in (0, 2))

    def _windows(self, rows: Tensor) -> Windows:
        return Windows(rows[:, :-1], rows[:, -self.per_example :])

    @property
    def chance(self) -> float:
        """The accuracy of always naming the commonest held-out token."""
        return int(self.held_out.labels.flatten().bincount().max()) / self.test_size

    def proxy(self, seed: int) -> Windows:
        order = np.random.default_rng(seed_from("proxy", seed)).permutation(len(self._proxy_pool))
        rows = self._proxy_pool[order[: self.proxy_size // self.per_example]]
        return self.workspace.cache.get("proxy", (self.identity, seed), lambda: self._windows(rows))

    def calibration(self) -> Calibration:
        return Calibration(self.calibration_windows.tokens)
