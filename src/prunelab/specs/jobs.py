"""The kinds of spec. Each field is also a flag of its command, and its description is that flag's help."""

import math
from itertools import chain
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from prunelab.errors import SpecError
from prunelab.formats import DEFAULT_FORMAT, FORMATS, either, single_file_format, single_files, types_help
from prunelab.specs import needs, probing, values
from prunelab.specs.budgets import SEARCHING, BudgetSettings
from prunelab.specs.choices import GENERAL_PROMPTS, METHODS, PAPER_GRID, UNITS, WEIGHT_METHODS, is_served, is_url
from prunelab.specs.needs import Harmless, only_for
from prunelab.specs.probing import AskingSettings, GateSettings, Prompts, ServerSettings
from prunelab.specs.quantising import FormatName, QuantisedTypes, TensorType
from prunelab.specs.recipes import Recipe, listed_recipes
from prunelab.specs.settings import (
    MAX_STEPS,
    CheckpointSettings,
    ImageSettings,
    Job,
    ReadingSettings,
    RecipeSettings,
    TableSettings,
    Training,
)
from prunelab.specs.steps import ChannelsSettings
from prunelab.specs.studies import MIN_WINDOWS, SELECTION_PROBLEMS, StudySettings
from prunelab.specs.values import Count, Distinct, Listed, Name, Size, Sources, Sparsity, Window, one_of

FORMAT = 1

Unit = Annotated[str, one_of("unit", *chain(*UNITS.values()))]
OUT_HELP = f"Folder to export the model to, or a file that ends in {either(single_files())}."


class FinetuneSpec(TableSettings, Training, Job):
    kind: Literal["finetune"] = "finetune"
    data: Name
    """Images: class folders, a table of files and labels, parquet, a hub id, or digits."""
    out: Name
    """Folder for the fitted model."""
    test_size: Count = 2000
    """Held-out images."""
    overwrite: bool = False
    """Replace the model in --out."""


class StudySpec(TableSettings, StudySettings, ImageSettings, Job):
    kind: Literal["study"] = "study"
    data: Name
    """Images (class folders, a table of files, parquet, a hub id or digits), or text for a language model."""
    test_size: Count = 2000
    """Held-out images, or tokens to predict."""
    proxy_size: Count = 256
    """Images or tokens that a search scores its candidates on."""

    @property
    def window_counts(self) -> tuple[int, int, int]:
        """The numbers of a text's windows that are held out, for calibration, and in the proxy set."""
        held_out, proxy = (math.ceil(size / self.scored_tokens) for size in (self.test_size, self.proxy_size))
        return max(held_out, MIN_WINDOWS), max(self.calibration_size, MIN_WINDOWS), max(proxy, MIN_WINDOWS)

    def check_model(self, *, reads_text: bool) -> None:
        kind = "text" if reads_text else "images"
        if kind not in SELECTION_PROBLEMS[self.structure].data:
            others = " or ".join(name for name, problem in SELECTION_PROBLEMS.items() if kind in problem.data)
            words = "a language model" if reads_text else "an image model"
            raise SpecError({"structure": f"{self.model} is {words}, whose study takes {others}."})
        if reads_text and self.finetune:
            raise SpecError({"finetune": "it fits image models only. Drop it."})
        if not reads_text and self.window:
            raise SpecError({"window": "it is for a language model's text. Drop it."})


class PruneSpec(CheckpointSettings, RecipeSettings, ChannelsSettings, ImageSettings, Job):
    kind: Literal["prune"] = "prune"
    method: Annotated[str, one_of("method", *chain(*METHODS.values()))] | None = None
    """How to choose what goes; by default sparsegpt for weights, and reconstruct or the only one for the rest."""
    sparsity: Sparsity | None = None
    """Share to remove, such as 0.5 or 50%. Several, with commas, make a run each."""
    structure: Annotated[str, one_of("structure", *METHODS)] | None = None
    """channels, heads, blocks, vocabulary, experts, tokens, or weights (a language model's default)."""
    unit: Annotated[Unit | None, only_for(*UNITS)] = None
    """Of heads: queries, key-value groups, or the channels inside. Of blocks: blocks, attention, mlp or sublayers."""
    out: Name | None = Field(None, description=OUT_HELP)
    export_format: FormatName | None = Field(
        None, description=f"{either(FORMATS)}; by default as --out or --quantise implies."
    )
    quantise: QuantisedTypes | None = Field(None, description=f"{types_help()} Several, with commas, make a file each.")
    size: Annotated[Size | None, needs.MIXED_TYPES] = None
    """In place of --quantise: the most that the file may take, such as 80MB or 35%. Each tensor gets its own type."""
    embedding_type: Annotated[TensorType | None, needs.TYPE_FOR_EACH_TENSOR] = None
    """With a preset or --size: the token embedding's type, in place of the one that its sensitivity would give it."""
    overwrite: Annotated[bool, needs.OUT, Harmless()] = False
    """Replace the model in --out."""
    data: Annotated[Name | None, needs.NO_OTHER_QUESTIONS] = None
    """Images, texts or recordings to calibrate and test on, with or without labels; not for a language model."""
    calibration_size: Annotated[Count, needs.OTHER_MODEL] = 1024
    """Images, texts or recordings for scorers and repair, at most."""
    pad: Annotated[bool, needs.ONLY_WITH_WIDTHS] = False
    """Pad the widths with zeros up to one that the stock library can load."""
    onnx: Annotated[bool, needs.ONLY_WITH_SECOND_FORMAT] = False
    """Export as ONNX too, beside the safetensors."""
    perplexity: Annotated[Name | None, needs.ONLY_LANGUAGE] = None
    """Text to measure perplexity on: wikitext2, c4, a file or a hub id."""
    perplexity_windows: Annotated[Count | None, needs.PERPLEXITY] = None
    """Windows of that text, from its start; all by default."""
    batch_size: Count | None = None
    """Images or windows a forward pass."""

    @property
    def sparsities(self) -> list[float]:
        return [] if self.sparsity is None else [self.sparsity]

    def listed_recipes(self) -> list[Recipe]:
        return listed_recipes(self.steps, self.sparsities, sweeps=False)

    @property
    def types(self) -> list[str]:
        return values.as_list(self.quantise or "")

    @property
    def target(self) -> float | None:
        return next(iter(self.sparsities_to_run(self.sparsities)), None)

    @property
    def file_format(self) -> str | None:
        """The format of --out, if that is a single file. With --onnx it is a folder whatever its name."""
        return None if self.onnx else single_file_format(self.out)

    @property
    def prunes(self) -> bool:
        """Whether it prunes, and does not only quantise or convert."""
        converts = self.quantise or self.size or self.file_format or self.export_format not in (None, DEFAULT_FORMAT)
        chosen = (self.target, self.max_drop, self.method, self.structure)
        return bool(self.steps) or not converts or any(value is not None for value in chosen)

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if (self.onnx or self.pad) and not self.out:
            raise SpecError({"out": "onnx and pad change the export, so they need a folder."})
        if self.export_format and not self.out:
            raise SpecError({"out": "a format needs a file or folder to export to."})
        if self.quantise and self.size:
            raise SpecError({"size": "it gives each tensor its own type. Give either size or quantise."})
        if not self.prunes:
            return self
        if self.steps:
            self._refuse_flat_keys()
            self.listed_recipes()
            return self
        if (self.target is None) == (self.max_drop is None):
            raise SpecError({"sparsity": "give a sparsity such as 0.5, or max_drop with method auto, but not both."})
        if self.max_drop is not None and self.method not in (None, "auto"):
            raise SpecError({"max_drop": "needs method auto."})
        if self.allocation == "search" and self.method != "auto":
            raise SpecError({"allocation": "search needs method auto."})
        return self


class ProbeSpec(GateSettings, ServerSettings, AskingSettings, RecipeSettings, Job):
    kind: Literal["probe"] = "probe"
    data: Sources = Field([GENERAL_PROMPTS], min_length=1)
    """Questions, prompts or chat logs: a file, a hub id, xquad:en,de, tydiqa:sw, builtin or general. Repeatable."""
    suite: Annotated[str, one_of("suite", "auto", "answers", "reasoning", "prompts", "tools", "context")] = "auto"
    """What is asked: short answers, reasoning, prompts, tool calls, or only --context. auto follows the file."""
    thinking: bool = False
    """Let the models think before they reply, and report how long that takes and how often it never ends."""
    context: int | None = Field(None, ge=512, le=1_048_576)
    """Also plant facts in prompts of this many tokens, and ask for them."""
    pruned: probing.PrunedModels = None
    """A compressed model, in place of --method: a folder, a hub id, a GGUF file or a server's URL. Repeatable."""
    method: Annotated[list[Annotated[str, one_of("method", *WEIGHT_METHODS)]], Listed, Distinct] = Field([])
    """Methods to sweep: magnitude, wanda, sparsegpt, auto."""
    sparsity: Annotated[list[Sparsity], Listed, Distinct] = Field([])
    """Sparsities to sweep."""
    limit: Count | None = None
    """Prompts, or questions a language, as a seeded sample of whole passages."""
    language: Annotated[Name | None, probing.WITH_ANSWERS] = None
    """Language code of files that do not say theirs."""
    recovery_languages: Annotated[list[values.LanguageCode], Listed, Distinct, probing.RECOVERY] = Field([])
    """Codes of the languages in which to try recovery; all by default."""
    demotion_rank: Annotated[Count, probing.WITH_ANSWERS] = 10
    """A lost answer is demoted, not erased, if each of its tokens ranks at least this high."""
    prompts: Annotated[dict[str, Prompts], probing.WITH_ANSWERS] = Field({})

    @property
    def pruned_models(self) -> list[str]:
        return values.names_in(self.pruned)

    @staticmethod
    def pruned_role(number: int) -> str:
        """Return the role under which a run records the pruned model with this index."""
        return f"pruned model {number + 1}" if number else "pruned model"

    @property
    def sweep(self) -> list[tuple[str, float]]:
        return [(method, sparsity) for method in self.method for sparsity in self.sparsities_to_run(self.sparsity)]

    def listed_recipes(self) -> list[Recipe]:
        return listed_recipes(self.steps, self.sparsity, sweeps=True)

    def for_language(self, language: str) -> Self:
        """Return this spec, with recovery off if it is not to be tried in this language."""
        is_left_out = self.recovery_languages and language not in self.recovery_languages
        return self.model_copy(update={"recovery": False}) if is_left_out else self

    def prompts_for(self, language: str) -> Prompts:
        return self.prompts.get(language) or self.prompts.get("default") or Prompts()

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if is_url(self.model):
            try:
                probing.check_url(self.model)
            except ValueError as error:
                raise SpecError({"model": str(error)}) from None
        if is_served(self.model) and not self.pruned:
            raise SpecError({"model": "a GGUF file or a server cannot be pruned. Give --pruned to compare with it."})
        if self.suite == "context" and (not self.context or self.thinking or self.data != [GENERAL_PROMPTS]):
            raise SpecError({"suite": "context needs --context, such as 8192, and takes no --data or --thinking."})
        if self.pruned and (self.method or self.sparsity or self.steps):
            raise SpecError({"pruned": "give either a pruned model, or a method and sparsity, or steps."})
        if self.steps:
            self._refuse_flat_keys()
            self.listed_recipes()
            return self
        if not self.pruned and not self.sweep:
            key = "sparsity" if self.method else "method"
            raise SpecError({key: "give a method and a sparsity (wanda, 0.5), or a pruned model."})
        if self.allocation == "search" and self.method != ["auto"]:
            raise SpecError({"allocation": "search needs method auto alone."})
        return self


class ShrinkSpec(CheckpointSettings, BudgetSettings, ReadingSettings, Job):
    kind: Literal["shrink"] = "shrink"
    data: Name | None = None
    """Your images, texts, recordings, questions or prompts, with or without labels."""
    out: Name | None = Field(None, description=OUT_HELP)
    export_format: FormatName | None = Field(None, description=f"{either(FORMATS)}; by default as --out implies.")
    overwrite: Annotated[bool, needs.OUT, Harmless()] = False
    """Replace the model in --out."""
    calibration: Annotated[Name | None, needs.ONLY_TEXT] = None
    """Text to calibrate on, in place of part of --data: a file, a hub id, broad, c4, wikitext2 or builtin."""
    calibration_samples: Annotated[Count | None, needs.LANGUAGE_MODEL] = None
    """For a language model: 64 passages or windows, or 128 prompts; on a GPU four times as many."""
    calibration_size: Annotated[Count | None, needs.OTHER_MODEL_TO_SHRINK] = None
    """Images or texts for the repair: 2,048 at most, or 128 recordings."""
    window: Annotated[Window, needs.LANGUAGE_MODEL] = None
    """Tokens a window of --calibration; by default 512."""
    test_size: Count | None = None
    """Held-out examples, which the search never sees: 2,000 at most, or 300 questions, or 64 prompts."""
    proxy_size: Count | None = None
    """Development examples, which guide the search: 500, or 120 questions, or 32 prompts; twice that for --max-drop."""
    distil_epochs: Annotated[int, needs.DISTIL_IN_USE, SEARCHING] = Field(2, ge=1, le=1000)
    """Passes of distillation on the chosen candidate, at most."""
    population: Annotated[int, SEARCHING] = Field(4, ge=4, le=10_000)
    """Candidates ("beetles") in each step of the search that tries to improve on the ranking."""
    iterations: Annotated[int, SEARCHING] = Field(2, ge=0, le=100_000)
    """Steps of that search; 0 leaves it out."""
    batch_size: Count | None = None
    """Images or windows a forward pass."""
    finetune: Annotated[Training | None, needs.ONLY_IMAGES] = None
    steps: list[dict[str, Any]] = Field([], max_length=MAX_STEPS)
    """A candidate of an earlier shrink, to build and test in place of a search."""

    @property
    def file_format(self) -> str | None:
        return single_file_format(self.out)

    @property
    def format(self) -> str:
        return self.export_format or self.file_format or DEFAULT_FORMAT

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if len(self.budgets) > 1:
            raise SpecError({self.budgets[1]: f"give one budget. This one comes beside {self.budgets[0]}."})
        if not self.budgets and not self.steps:
            raise SpecError({"": "Give a budget: --size 80MB, --flops 40%, --speedup 2 or --max-drop 1%."})
        if self.file_format not in (None, self.format):
            raise SpecError({"out": f"its ending is not that of {self.format}. Give another, or a folder."})
        if self.speedup and (chosen := FORMATS[self.format]).timing is None:
            problem = f"prunelab cannot time {chosen.runtime}, and does not guess a speed. Give another budget."
            raise SpecError({"speedup": problem})
        if self.steps:
            listed_recipes(self.steps, [], sweeps=False)
        return self


Spec = FinetuneSpec | StudySpec | PruneSpec | ProbeSpec | ShrinkSpec
KINDS: dict[str, type[Spec]] = {
    "shrink": ShrinkSpec,
    "finetune": FinetuneSpec,
    "study": StudySpec,
    "prune": PruneSpec,
    "probe": ProbeSpec,
}
TABLE_KEYS = ("kind", "finetune", "prompts", "steps", "fingerprints")  # set with --set, not with a flag of their own


def cell_count(spec: Spec) -> int:
    if isinstance(spec, StudySpec):
        sparsities = PAPER_GRID if spec.sparsity == "auto" else spec.sparsity
        return len(spec.features) * len(sparsities) * spec.seeds
    if isinstance(spec, ProbeSpec):
        return len(spec.listed_recipes()) if spec.steps else max(len(spec.sweep), len(spec.pruned_models))
    return 1
