"""The model card of an export. It names files, and gives away no path."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import tomli_w
import yaml

from prunelab.files import Json
from prunelab.formats import DEFAULT_FORMAT, FORMATS
from prunelab.report.formats import markdown_table
from prunelab.report.jobs.prune import general_sentence, runtime_sentences, types_table, unmet_budget
from prunelab.report.outline import Table
from prunelab.report.redaction import Redaction
from prunelab.report.text import as_markdown, parameter_count, printable
from prunelab.results.prune import PruneResult
from prunelab.results.shrink import ShrinkResult
from prunelab.specs.jobs import Spec
from prunelab.specs.load import spec_fields


def pruning_summary(result: PruneResult, quality: str) -> str:
    original, pruned = result.dense.parameters, result.pruned.parameters
    sentences = [step.summary for step in result.steps]
    if pruned < original:
        counts = f"{parameter_count(pruned)}, from {parameter_count(original)}"
        sentences.append(f"It has {1 - pruned / original:.1%} fewer parameters: {counts}.")
    if result.structure and all(step.step != "quantise" for step in result.steps):
        sentences.append(f"{sum(part.share for part in result.left_whole):.0%} of the parameters were left whole.")
    sentences += [quality, general_sentence(result.general), *runtime_sentences(result.export), *result.notes]
    if result.by_type:
        sentences.insert(0, f"This paragraph is about {result.by_type[0].type}, and the table has all the types.")
    warnings = [f"Warning: {warning}" for warning in [*unmet_budget(result), *result.warnings]]
    return " ".join(filter(None, [*warnings, *sentences]))


def loading_advice(format_name: str, library: str, record: Json) -> str:
    """Return how to open an export, going by its format and its own record."""
    if advice := record.get("loading") or FORMATS[format_name].loading:
        return advice
    if not record["needs_load_pruned"]:
        return f"It opens with stock {library}, and with `prunelab.load_pruned(path)`."
    only = "It opens with `prunelab.load_pruned(path)`"
    if "merging" in record:
        return f"{only}, since {library} does not merge tokens."
    if "heads" in record or "head_sizes" in record or 0 in record["widths"]:
        return f"{only}, since the {library} config cannot express these heads and sublayers."
    return (
        f"{only}. The {library} config cannot express these widths: a config has "
        "one width for all blocks, if any, and Dinov2's must be a whole multiple of the hidden size. For stock "
        "loading use --widths uniform, and --pad to add zeros up to the next width that it can express "
        f"({max(record['stock_widths'])} for this export)."
    )


@dataclass(frozen=True)
class CardFacts:
    """What a card says beside its summary."""

    metadata: Json = field(default_factory=dict)  # for the hub
    files: Table | None = None


def card_facts(result: PruneResult | ShrinkResult, inherited: Json) -> CardFacts:
    """Return the facts of an export. `inherited` is the licence and the languages of its source."""
    entry = FORMATS[(result.export and result.export.format) or DEFAULT_FORMAT]
    # The hub lists a model among its base's quantised forms by this key.
    own = {"base_model_relation": "quantized"} if entry.always_quantises else {}
    own |= {"pipeline_tag": "text-generation"} if entry.tasks == ("language",) else {}
    return CardFacts(inherited | own, types_table(result) if isinstance(result, PruneResult) else None)


def write_card(
    folder: Path, spec: Spec, summary: str, loading: str, steps: Sequence[Json] = (), facts: CardFacts | None = None
) -> None:
    """Write README.md. `steps` are those that a search chose."""
    on_hub = re.fullmatch(r"\w[\w.-]*/[\w.-]+", spec.model)
    facts = facts or CardFacts()
    metadata = ({"base_model": spec.model} if on_hub else {}) | facts.metadata | {"tags": ["prunelab"]}
    if not on_hub:
        metadata.pop("base_model_relation", None)
    header = f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---\n"
    fields = spec_fields(spec, complete=False) | ({"steps": list(steps)} if steps else {})
    fields.pop("fingerprints", None)  # They would let anyone confirm a guess at the data.
    without_paths = Redaction.of_spec(spec)
    recipe = printable(tomli_w.dumps(without_paths(fields)))
    fence = "`" * (1 + max(3, *map(len, re.findall("`*", recipe))))
    title = f"# {as_markdown(Path(spec.model).name)}, by prunelab"
    parts = [
        header,
        title,
        as_markdown(without_paths(summary)),
        *([markdown_table(facts.files)] if facts.files else []),
        "## Loading",
        loading,
        "## Recipe",
        f"{fence}toml\n{recipe}{fence}\n",
    ]
    (folder / "README.md").write_text("\n\n".join(parts), encoding="utf-8")
