"""Putting questions and prompts to a language model, so that it can be calibrated on its own answers."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from prunelab.calibration import answers, replies
from prunelab.calibration.batches import Calibration
from prunelab.data.overlap import HeldOutTexts, copies_notes, distinct, normalised, phrase_marks
from prunelab.data.questions.probe import ProbeData
from prunelab.data.questions.prompts import Prompt
from prunelab.data.questions.reading import Question
from prunelab.data.text.windows import HUB_SETS
from prunelab.errors import InputError
from prunelab.files import digest
from prunelab.hardware.devices import dtype_name, retry_on_oom
from prunelab.models.kinds.language import LanguageModel
from prunelab.models.placement import place
from prunelab.models.source import Source
from prunelab.probe.backends.base import Completion
from prunelab.probe.backends.in_process import InProcess
from prunelab.probe.prompts import Prompter
from prunelab.probe.suites.prompt_sets import USUAL_BUDGET, prompt_set
from prunelab.results.prune import OwnAnswers
from prunelab.specs.catalogue import BUILT_IN
from prunelab.specs.jobs import ProbeSpec, PruneSpec
from prunelab.specs.probing import Prompts
from prunelab.tasks.base import Task, Workspace

ANSWERS_BATCH = 64
REPLIES_A_PART = 32
Asked = TypeVar("Asked", Prompt, Question)


class AnsweringTask(Task):
    """The part of `LanguageTask` that asks. Answers are to questions on a passage, and replies are to free prompts."""

    def __init__(
        self, workspace: Workspace, spec: PruneSpec | ProbeSpec, source: Source | None, dtype: torch.dtype
    ) -> None:
        super().__init__(workspace, source, dtype, casts=spec.dtype != "auto")
        self.spec, self.identity = spec, [self.fingerprint, dtype_name(dtype)]
        self.probed_passages: set[str] = set()  # and prompts, by their marks. None of them may calibrate
        self.tested: HeldOutTexts | None = None  # the same, as they are recognised in a calibration text
        self._tested_contents: set[tuple[str, ...]] = set()
        self._replies: dict[str, Completion] = {}  # by the prompt's mark

    @property
    @abstractmethod
    def tokenizer(self) -> Any: ...

    @property
    @abstractmethod
    def window(self) -> int: ...

    @abstractmethod
    def cached(self) -> LanguageModel:
        """The dense model, wherever it was last placed."""

    @property
    def calibration_is_its_data(self) -> bool:
        """Whether --calibration names a file of the questions or prompts, so that some must stay out of the test."""
        files = {Path(each).resolve() for each in answers.question_sources(self.spec) if Path(each).exists()}
        return bool(self.spec.calibration) and Path(self.spec.calibration or "").resolve() in files

    def testable(self, items: Sequence[Asked]) -> list[Asked]:
        """Return the distinct questions or prompts that calibrated no earlier pruning of this model."""
        marks, note = set(self.record.get("calibration_passages", [])), self.workspace.progress.note
        once, noun = distinct(items, lambda each: each.content), "questions" if self.asked.questions else "prompts"
        unseen = [each for each in once if not replies.calibrated(each, marks)]
        for text in copies_notes(noun, len(items) - len(once)):
            note(text)
        if once and not unseen:
            raise InputError(f"All {len(once):,} {noun} calibrated an earlier pruning of this model. Test on others.")
        if seen := len(once) - len(unseen):
            note(f"{seen:,} {noun} are left out of the test, since they calibrated an earlier pruning of this model.")
        return unseen

    def text_calibration(self, windows: torch.Tensor, source: str) -> Calibration:
        """Return the windows, with marks by which a later test of the export recognises the user's own text."""
        if source in (BUILT_IN, *HUB_SETS):
            return Calibration(windows)
        text = self.tokenizer.decode(windows.flatten(), skip_special_tokens=True)
        return Calibration(windows, passages=tuple(sorted(phrase_marks(text))))

    def hold_out(self, questions: Sequence[Question] = (), prompts: Sequence[Prompt] = ()) -> None:
        """Keep these out of all calibration that is read from now on, in whichever file or layout they come again."""
        passages = {each.passage or each.question for each in questions}
        self.probed_passages = {each.cluster for each in questions} | set(map(replies.mark_of, prompts))
        self.tested = HeldOutTexts([*passages, *(text for each in prompts for text in each.requests)])
        self._tested_contents = {(normalised(each),) for each in passages} | {each.content for each in prompts}

    def _is_tested(self, question: Question) -> bool:
        """`--suite prompts` asks a question after its passage, so that spelling counts too."""
        texts = (question.passage or question.question, f"{question.passage} {question.question}")
        return any((normalised(each),) in self._tested_contents for each in texts)

    def own_answers(self, samples: int | None) -> Calibration:
        """Or its own replies, where the data has prompts and no questions."""
        spec = self.spec.model_copy(update={"calibration_samples": samples} if samples else {})
        workspace = self.workspace
        if self.asked.prompts and not self.asked.questions and isinstance(spec, PruneSpec):
            return self._own_replies(spec.calibration_samples)
        copies = {one.cluster for each in self.asked.questions for one in each.questions if self._is_tested(one)}
        tested = self.probed_passages | copies
        passages = answers.calibration_passages(self.asked, spec, spec.seed, tested, workspace.progress.note)
        role = f"calibration questions ({samples})" if samples else "calibration questions"
        workspace.pin(role, ", ".join(answers.question_sources(spec)), digest(repr(passages)))

        def prompter_for(code: str) -> Prompter:
            return Prompter(self.tokenizer, spec.prompts_for(code) if isinstance(spec, ProbeSpec) else Prompts())

        questions = answers.CalibrationQuestions(passages, prompter_for, self.window)

        def answer(size: int) -> list[str]:
            return questions.answers_of(self.answering(self.cached()), size, workspace.progress)

        def compute() -> OwnAnswers:
            return OwnAnswers(
                detail=retry_on_oom(answer, ANSWERS_BATCH, workspace.progress.note, "Use a smaller --window.")
            )

        identity = [self.identity, "answers", questions.budget, questions.prompts]
        found = workspace.remembered("the dense model's answers", identity, OwnAnswers, compute)
        return questions.calibration(found.detail)

    @cached_property
    def asked(self) -> ProbeData:
        """The questions and prompts that it may be calibrated on."""
        return answers.asked_in(answers.question_sources(self.spec), self.spec)

    @cached_property
    def prompter(self) -> Prompter:
        return Prompter(self.tokenizer, Prompts())

    @property
    def reply_budget(self) -> int:
        return min(USUAL_BUDGET, self.window // 4)

    @cached_property
    def prompts(self) -> list[Prompt]:
        """Those that fit a window, shuffled."""
        for text in self.asked.notes:
            self.workspace.progress.note(text)
        readers, note = [(self.prompter, self.window)], self.workspace.progress.note
        if not (fitting := prompt_set(self.asked.prompts, readers, self.reply_budget, None, self.spec.seed, note)):
            raise InputError(f"No prompt fits a window of {self.window} tokens with its reply. Give shorter ones.")
        self.workspace.pin("prompts", ", ".join(answers.question_sources(self.spec)), fitting.fingerprint)
        shuffled = replies.shuffled(fitting.prompts, self.spec.seed)
        for text in copies_notes("prompts", len(fitting.prompts) - len(shuffled)):
            note(text)
        return shuffled

    def answering(self, model: LanguageModel) -> InProcess:
        model.require_token_head("calibration on its own answers")
        place(model, self.workspace.device)
        return InProcess(model)

    def replies_by(self, model: LanguageModel, prompts: Sequence[Prompt]) -> list[Completion]:
        progress, prompter = self.workspace.progress, Prompter(model.tokenizer, Prompts())

        def attempt(size: int) -> list[Completion]:
            return replies.replies_of(self.answering(model), prompts, prompter, self.reply_budget, size, progress)

        return retry_on_oom(attempt, ANSWERS_BATCH, progress.note, "Use shorter prompts.")

    def dense_replies(self, prompts: Sequence[Prompt]) -> list[Completion]:
        """Saved in parts, so that a stop loses only one."""

        def compute(part: Sequence[Prompt]) -> OwnAnswers:
            said = self.replies_by(self.cached(), part)
            return OwnAnswers(detail=[each.text for each in said], ended=[each.ended for each in said])

        missing = [each for each in prompts if replies.mark_of(each) not in self._replies]
        for start in range(0, len(missing), REPLIES_A_PART):
            self.workspace.progress.stage("Asking the dense model", start, len(missing))
            part = missing[start : start + REPLIES_A_PART]
            identity = [self.identity, "replies", self.reply_budget, [each.messages for each in part]]
            found = self.workspace.remembered("the dense model's replies", identity, OwnAnswers, partial(compute, part))
            self._replies |= zip(
                map(replies.mark_of, part), map(Completion, found.detail, found.ended or []), strict=True
            )
        return [self._replies[replies.mark_of(each)] for each in prompts]

    def _own_replies(self, count: int) -> Calibration:
        """From the far end of the prompts, as with passages."""
        if not (free := [each for each in self.prompts[::-1] if replies.mark_of(each) not in self.probed_passages]):
            raise InputError("No prompt is left to calibrate on. Give more prompts, or give --calibration a text.")
        return replies.conversations(self.prompter, free[:count], self.dense_replies(free[:count]), self.window)
