"""Loading a language model and putting questions and prompts to it, so that its own answers can calibrate it."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from prunelab.calibration.batches import Calibration
from prunelab.data.overlap import HeldOutTexts, normalised
from prunelab.data.questions.probe import ProbeData, load_sources
from prunelab.data.questions.prompts import Prompt
from prunelab.data.questions.reading import Question
from prunelab.data.questions.sources import ReadSettings
from prunelab.errors import InputError
from prunelab.evaluate import splits
from prunelab.evaluate.backend import Completion, Decoding, Query
from prunelab.evaluate.conversations import CalibrationQuestions, reply_conversations
from prunelab.evaluate.generation import chat_query, generate_in_batches
from prunelab.evaluate.prompt_sets import prompt_set
from prunelab.evaluate.prompts import REPLY_BUDGET, Prompter
from prunelab.evaluate.reference import ReferenceOutputs
from prunelab.evaluate.splits import prompt_mark
from prunelab.files import digest, scratch_dir
from prunelab.hardware.devices import dtype_name, pick_dtype, release_memory
from prunelab.models.kinds import language
from prunelab.models.kinds.language import LanguageModel
from prunelab.models.placement import is_spread, place_model
from prunelab.models.source import Source
from prunelab.models.streaming import should_stream
from prunelab.probe.backends.in_process import InProcess
from prunelab.results.prune import OwnAnswers
from prunelab.specs.inputs import TaskInputs
from prunelab.specs.settings import ReadingSettings
from prunelab.structure.layers import parameter_count
from prunelab.tasks.base import Task, Workspace

BATCH_SIZE = 64
REPLIES_PER_CELL = 32
ORIGINAL_STAGE = "Asking the original model"


def read_settings(settings: ReadingSettings) -> ReadSettings:
    return ReadSettings(None, settings.encoding, settings.columns, settings.answer_key)


def calibration_window(config: Any, inputs: TaskInputs) -> int:
    window = language.window_for(config, inputs.window)
    return inputs.window or min(window, inputs.max_default_window or window)


class AnsweringTask(Task):
    """The part of `LanguageTask` that loads and generates. Answers are to questions, and replies to free prompts."""

    def __init__(self, workspace: Workspace, inputs: TaskInputs, source: Source | None) -> None:
        self.config = language.load_config(source) if source else workspace.cache.given.module.config
        declared = language.declared_dtype(self.config) if source else workspace.cache.given.dtype
        super().__init__(workspace, inputs, source, pick_dtype(inputs.dtype, workspace.device, declared))
        self.identity = [self.fingerprint, dtype_name(self.dtype)]  # It names the original in the cells' identities.
        self._announces_loading = True
        self._may_have_old_layout = True  # A cached model may refer to an earlier run's temporary files.
        self.tested: HeldOutTexts | None = None  # It recognises held-out passages and prompts in a calibration text.
        self._held_out_marks: frozenset[str] = frozenset()
        self._held_out_contents: frozenset[tuple[str, ...]] = frozenset()
        self._replies_by_mark: dict[str, Completion] = {}

    @cached_property
    def tokenizer(self) -> Any:
        return language.load_tokenizer(self.source) if self.source else self.workspace.cache.given.tokenizer

    @property
    def window(self) -> int:
        return calibration_window(self.config, self.inputs)

    @property
    def parameters(self) -> int:
        """The number of parameters that the config implies, so that no weight is loaded."""
        model = self.open(self.source, weights=False) if self.source else self.workspace.cache.given
        return parameter_count(model.module)

    @cached_property
    def streams(self) -> bool:
        """Whether the weights stay on disk. A caller's own model is in memory already."""
        if not self.source or self.inputs.stream == "never":
            return False
        streams = should_stream(self.inputs, self.parameters, self.dtype)
        self.workspace.record(streamed=streams)
        return streams

    def _load(self) -> LanguageModel:
        if self._announces_loading:
            self.progress.stage("Loading the model")
        self._announces_loading = not self.inputs.search_sizes  # A search loads it for each trial, in its own stage.
        if self.source:
            return language.load_language_model(self.source, self.dtype, self.device, streams=self.streams)
        return self.workspace.cache.given.copy(self.dtype)

    def cached(self) -> LanguageModel:
        run = self.streams and scratch_dir()  # A streamed model writes into the folder of the run that loaded it.
        return self.workspace.cache.get("model", (*self.identity, self.device, run), self._load)

    def original(self) -> LanguageModel:
        """Return the cached model on the host, where steps take it."""
        if getattr(self.config, "quantization_config", None):
            raise InputError(f"{self.inputs.model} is quantised. Prune its full-precision original.")
        if is_spread(self.cached()):  # Spreading it over devices cannot be undone.
            self.workspace.cache.forget("model")
            release_memory()
        model = self.cached()
        model.to_host()
        model.source = self.source  # The cached model may have come from a copy of these files.
        model.template = self.inputs.template
        if self._may_have_old_layout:
            model.layout, self._may_have_old_layout = None, False
        return model

    def editable_copy(self) -> LanguageModel:
        model = self.original()
        self.workspace.cache.forget("model")
        return model

    @cached_property
    def question_data(self) -> ProbeData:
        """The questions and prompts that the model may be calibrated on."""
        return load_sources(self.inputs.calibration_questions, read_settings(self.inputs))

    @cached_property
    def prompter(self) -> Prompter:
        return Prompter(self.tokenizer)

    def prompter_for(self, language_code: str) -> Prompter:
        return Prompter(self.tokenizer, self.inputs.prompts_for(language_code))

    @property
    def reply_budget(self) -> int:
        return min(REPLY_BUDGET, self.window // 4)

    @cached_property
    def prompts(self) -> list[Prompt]:
        """The distinct prompts that fit a window, shuffled."""
        seed = self.inputs.seed
        for text in self.question_data.notes:
            self.note(text)
        models = [(self.prompter, self.window)]
        fitting = prompt_set(self.question_data.prompts, models, self.reply_budget, None, seed, self.note)
        if not fitting:
            raise InputError(f"No prompt fits a window of {self.window} tokens with its reply. Give shorter ones.")
        self.pin_questions("prompts", fitting.fingerprint)
        return splits.shuffled_prompts(fitting.prompts, seed)

    def pin_questions(self, role: str, fingerprint: str) -> None:
        self.workspace.pin(role, ", ".join(self.inputs.calibration_questions), fingerprint)

    def hold_out(self, questions: Sequence[Question] = (), prompts: Sequence[Prompt] = ()) -> None:
        """Keep these out of all calibration that is read from now on, in whichever file or layout they come again."""
        passages = {question.passage or question.question for question in questions}
        self.tested = HeldOutTexts([*passages, *(text for prompt in prompts for text in prompt.requests)])
        self._held_out_marks = frozenset(question.cluster for question in questions).union(map(prompt_mark, prompts))
        contents = [(normalised(passage),) for passage in passages] + [prompt.content for prompt in prompts]
        self._held_out_contents = frozenset(contents)

    def _is_held_out(self, question: Question) -> bool:
        # `--suite prompts` asks a question after its passage, so that form counts too.
        texts = (question.passage or question.question, f"{question.passage} {question.question}")
        return any((normalised(text),) in self._held_out_contents for text in texts)

    def own_answers(self, samples: int | None) -> Calibration:
        """Return the original's answers to questions, or its replies where the data has only prompts."""
        inputs, data = self.inputs, self.question_data
        count = samples or inputs.calibration_samples
        if data.prompts and not data.questions and inputs.calibrates_on_prompts:
            return self._own_replies(count)
        copies = {question.cluster for question in splits.all_questions(data) if self._is_held_out(question)}
        held_out = self._held_out_marks | copies
        passages = splits.calibration_passages(data, count, inputs.seed, held_out, self.note)
        role = f"calibration questions ({samples})" if samples else "calibration questions"
        self.pin_questions(role, digest(repr(passages)))
        asked = CalibrationQuestions(passages, self.prompter_for, self.window)

        def compute() -> OwnAnswers:
            backend = self.backend(self.cached())
            remedy = "Use a smaller --window."
            answers = self.generate(backend, asked.queries, Decoding(asked.budget), ORIGINAL_STAGE, remedy)
            return OwnAnswers(detail=[answer.text for answer in answers])

        identity = [self.identity, "answers", asked.budget, [query.prompt for query in asked.queries]]
        stored = self.workspace.remembered("the original model's answers", identity, OwnAnswers, compute)
        return asked.calibration(stored.detail)

    def _own_replies(self, count: int) -> Calibration:
        free = [prompt for prompt in reversed(self.prompts) if prompt_mark(prompt) not in self._held_out_marks][:count]
        if not free:
            raise InputError("No prompt is left to calibrate on. Give more prompts, or give --calibration a text.")
        return reply_conversations(self.prompter, free, self.original_replies(free), self.window)

    def reference_outputs(self, examples: Calibration) -> ReferenceOutputs:
        return ReferenceOutputs(self.original, examples, self.device, self.progress.quietly())

    def backend(self, model: LanguageModel) -> InProcess:
        model.require_token_head("calibration on its own answers")
        place_model(model, self.device)
        return InProcess(model, check_stop=self.progress.check_stop)

    def generate(
        self,
        backend: InProcess,
        queries: Sequence[Query],
        decoding: Decoding,
        stage: str | None,
        remedy: str,
        batch_size: int = BATCH_SIZE,
    ) -> list[Completion]:
        """Return the greedy output for each query. Without a `stage`, no progress is shown."""
        prompter = Prompter(backend.model.tokenizer)
        progress = self.progress if stage else self.progress.quietly()

        def complete(batch: slice) -> list[Completion]:
            return [reply.greedy for reply in backend.answer(queries[batch], prompter, decoding)]

        return generate_in_batches(complete, len(queries), batch_size, progress, stage or "", remedy=remedy)

    def replies_by(self, model: LanguageModel, prompts: Sequence[Prompt]) -> list[Completion]:
        prompter = Prompter(model.tokenizer)
        decoding = Decoding(self.reply_budget, free=True)
        queries = [chat_query(prompter, prompt.id, prompt.messages) for prompt in prompts]
        return self.generate(self.backend(model), queries, decoding, None, "Use shorter prompts.")

    def remembered_outputs(self, noun: str, identity: Any, compute: Callable[[], list[Completion]]) -> list[Completion]:
        """Return outputs of the original that are computed once for this identity, also across runs."""

        def as_result() -> OwnAnswers:
            outputs = compute()
            return OwnAnswers(detail=[output.text for output in outputs], ended=[output.ended for output in outputs])

        stored = self.workspace.remembered(f"the original model's {noun}", identity, OwnAnswers, as_result)
        return list(map(Completion, stored.detail, stored.ended or []))

    def original_replies(self, prompts: Sequence[Prompt]) -> list[Completion]:
        """Return the original's replies. Each batch is stored as a cell, so that a stop loses only one."""
        missing = [prompt for prompt in prompts if prompt_mark(prompt) not in self._replies_by_mark]

        def reply(batch: slice) -> list[Completion]:
            identity = [self.identity, "replies", self.reply_budget, [prompt.messages for prompt in missing[batch]]]
            return self.remembered_outputs("replies", identity, lambda: self.replies_by(self.cached(), missing[batch]))

        replies = generate_in_batches(reply, len(missing), REPLIES_PER_CELL, self.progress, ORIGINAL_STAGE)
        self._replies_by_mark.update(zip(map(prompt_mark, missing), replies, strict=True))
        return [self._replies_by_mark[prompt_mark(prompt)] for prompt in prompts]
