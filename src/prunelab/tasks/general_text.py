"""How far a language model has moved from the original on general text, which none of the user's data covers."""

import torch

from prunelab.calibration.batches import Calibration
from prunelab.data.text.windows import general_texts
from prunelab.models.base import Model
from prunelab.results.prune import GeneralText
from prunelab.tasks.distance import Distance
from prunelab.tasks.language import LanguageTask


class GeneralDistance:
    """Reads the original's predictions at once, since the steps may then edit that model in place."""

    def __init__(self, task: LanguageTask) -> None:
        texts = [text for passages in general_texts().values() for text in passages]
        tokens = task.tokenizer(texts, verbose=False)["input_ids"]
        rows = [row for ids in tokens for row in torch.tensor(ids).split(task.sample_window)]
        rows = sorted((row for row in rows if len(row) > 1), key=len)
        # Every token but the first is predicted, and so counts.
        examples = Calibration.of_conversations([(row, torch.arange(len(row)) > 0) for row in rows], ())
        self._distance = Distance(task, examples, task.workspace.progress.quietly())
        self._distance.read_original()

    def of(self, model: Model) -> GeneralText:
        sums, same, sizes = self._distance.along_replies(model)
        return GeneralText(kl=float(sums.sum() / sizes.sum()), same_top=float(same.sum() / sizes.sum()))
