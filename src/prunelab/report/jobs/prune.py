"""A prune, or a sweep of prunes, in words and tables."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from prunelab.formats import DEFAULT_FORMAT, FORMATS
from prunelab.labels import removed
from prunelab.report import text
from prunelab.report.outline import Curve, Outline, Table, prose_table
from prunelab.report.text import MISSING, abbreviated, megabytes, number, parameter_count, percent
from prunelab.results.prune import AGREEMENTS, ERROR_RATES, MEASURES, ExportResult, GeneralText, PruneResult, Speed
from prunelab.results.shrink import ShrinkResult
from prunelab.results.summary import PruneSummary

UNMEASURED = "what it lost is not measured"
NOISY_TIMING = "The timing was too noisy to give a speed. Run it again on an idle machine."
NOISY_RATIO = 1.25  # A speed-up is left out of a headline if the ends of its interval are further apart than this.
SHARES_OF_ANSWERS = ("same class", "same labels")  # the kinds of agreement that are shown in %


@dataclass(frozen=True)
class MetricFormat:
    """How a figure is named and written. One that `compare` gives as a ratio has words for each direction."""

    name: str
    show: Callable[..., str] = number
    lower: str = ""
    higher: str = ""


QUALITIES = {
    **{key: MetricFormat(name, percent if key == "accuracy" else number) for key, name in MEASURES.items()},
    **{key: MetricFormat(MEASURES[key], percent, "better", "worse") for key in ERROR_RATES},
    "perplexity": MetricFormat("perplexity", "{:.2f}".format, "better", "worse"),
    "bits_per_byte": MetricFormat("bits a byte", number, "better", "worse"),
    "agreement": MetricFormat("agreement"),
}
METRICS = QUALITIES | {
    "bytes": MetricFormat("size", megabytes, "smaller", "larger"),
    "parameters": MetricFormat("parameters", parameter_count, "fewer", "more"),
    "flops": MetricFormat("FLOPs an example or token", abbreviated, "fewer", "more"),
    "latency_ms": MetricFormat("ms a batch", "{:.1f}".format, "less time", "more time"),
    "sparse_kernel_latency_ms": MetricFormat("ms with 2:4 kernels", "{:.1f}".format),
}


def prune_outline(result: PruneResult) -> Outline:
    if table := types_table(result):
        return _outline_of_types(result, table)
    loss = _loss(result)
    brief = _gain(result, briefly=True)
    chosen = [result.auto.reason] if result.auto else []
    done = [*(step.summary for step in result.steps), *chosen, *runtime_sentences(result.export)]
    sentences = ["--max-drop is met."] if result.met else []
    if result.general and loss != _general_loss(result.general):
        sentences.append(general_sentence(result.general))
    if _timing_is_noisy(result) and not _is_only_sparse(result):
        sentences.append(NOISY_TIMING)
    return Outline(
        f"{_gain(result)}, {loss}.",
        _before_and_after(result),
        brief=brief if loss == UNMEASURED else f"{brief}, {text.without_interval(loss)}",
        warnings=unmet_budget(result),
        sentences=[*sentences, *where_saved(result)],
        details=[prose_table("What was done", done), *_layer_tables(result)],
    )


def types_table(result: PruneResult) -> Table | None:
    """Return a row for each of a run's several types, if it has several."""
    if not result.by_type:
        return None
    columns: dict[str, list[object]] = {
        "type": [each.type for each in result.by_type],
        "file": [each.export and each.export.file for each in result.by_type],
        "size": [megabytes(each.bytes) for each in result.by_type],
        "KL divergence": [each.general and f"{each.general.kl:.3g}" for each in result.by_type],
        "same next token": [each.general and percent(each.general.same_top) for each in result.by_type],
        "perplexity": [each.perplexity and f"{each.perplexity:.2f}" for each in result.by_type],
    }
    shown = {name: list(map(str, cells)) for name, cells in columns.items() if all(cells)}
    rows = [list(row) for row in zip(*shown.values(), strict=True)]
    return Table("Each type beside the original, on general text", list(shown), rows)


def _outline_of_types(result: PruneResult, table: Table) -> Outline:
    by_type = result.by_type or []
    sizes = sorted(each.bytes for each in by_type)
    brief = f"{len(by_type)} types, from {megabytes(sizes[0])} to {megabytes(sizes[-1])}"
    done = [step.summary for step in result.steps[:-1]] + [f"{each.type}: {each.step.summary}" for each in by_type]
    done += [f"{by_type[0].type}: {sentence}" for sentence in runtime_sentences(result.export)]
    names = by_type[0].step.types or {}
    types = [[name, *((each.step.types or {}).get(name, MISSING) for each in by_type)] for name in names]
    return Outline(
        f"{brief}, where the original has {megabytes(result.dense.bytes)}.",
        table,
        brief=brief,
        sentences=where_saved(result),
        details=[
            prose_table("What was done", done),
            Table("Each tensor's type", ["tensor", *(each.type for each in by_type)], types),
        ],
    )


def unmet_budget(result: PruneResult) -> list[str]:
    return [f"--max-drop is {result.verdict}. {result.reason}"] if result.met is False else []


def general_sentence(general: GeneralText | None) -> str:
    if general is None:
        return ""
    return (
        f"On general text (prose, code and other languages), its KL divergence from the original is {general.kl:.3g}, "
        f"and {1 - general.same_top:.1%} of its next tokens differ."
    )


def _general_loss(general: GeneralText) -> str:
    return f"KL divergence {general.kl:.3g} on general text, where {1 - general.same_top:.1%} of its next tokens differ"


def is_noisy(speed: Speed) -> bool:
    """Return whether the interval is too wide, or cannot tell an apparent change in speed from none."""
    seems_changed = round(speed.speedup, 1) != 1
    return speed.high > NOISY_RATIO * speed.low or (seems_changed and speed.low <= 1 <= speed.high)


def _runtime_speed(result: PruneResult) -> Speed | None:
    export = result.export
    return export.speeds[-1] if export and export.speeds and FORMATS[export.format or DEFAULT_FORMAT].timing else None


def _timing_is_noisy(result: PruneResult) -> bool:
    if speed := _runtime_speed(result):
        return is_noisy(speed)
    return bool(result.dense.latency_is_noisy or result.pruned.latency_is_noisy)


def _speedup(result: PruneResult) -> float | None:
    """Return the speed-up, in the export's own runtime if it was timed there. A noisy timing gives none."""
    if _timing_is_noisy(result):
        return None
    if speed := _runtime_speed(result):
        return speed.speedup
    before = result.dense.latency_ms
    after = result.pruned.sparse_kernel_latency_ms or result.pruned.latency_ms
    return before / after if before and after else None


def _is_only_sparse(result: PruneResult) -> bool:
    """Return whether the model has unstructured sparsity that saves neither bytes nor time."""
    is_as_large = result.pruned.bytes / result.dense.bytes > 0.995
    return result.structure == "weights" and is_as_large and not result.pruned.sparse_kernel_latency_ms


def _gain(result: PruneResult, *, briefly: bool = False) -> str:
    if _is_only_sparse(result):
        words = "sparse" if briefly else "of the blocks' weights are zero (which saves no bytes or time)"
        return f"{result.sparsity:.0%} {words}"
    return text.speed_and_size(_speedup(result), result.pruned.bytes / result.dense.bytes)


def _loss(result: PruneResult) -> str:
    original, pruned = result.dense, result.pruned
    if result.drop and (result.verdict or result.measure not in AGREEMENTS.values()):
        return text.loss_in_words(result.drop)
    if original.perplexity and pruned.perplexity:
        return f"perplexity goes from {original.perplexity:.1f} to {pruned.perplexity:.1f}"
    if original.bits_per_byte and pruned.bits_per_byte:
        return f"bits a byte go from {original.bits_per_byte:.3f} to {pruned.bits_per_byte:.3f}"
    if pruned.agreement is None:
        return _general_loss(result.general) if result.general else UNMEASURED
    if pruned.agreement_of in SHARES_OF_ANSWERS:
        return f"{1 - pruned.agreement:.1%} of its answers differ from the original's"
    return f"its {AGREEMENTS.get(pruned.agreement_of or '', 'agreement')} is {pruned.agreement:.3f} of 1"


def where_saved(result: PruneResult | ShrinkResult) -> list[str]:
    has_others = (
        isinstance(result, PruneResult)
        and result.by_type
        and str(result.out).endswith(str(result.export and result.export.file))
    )
    where = f"{result.out}, with the others beside it" if has_others else result.out
    return [f"Saved in {where}. {result.export.loading}"] if result.export else []


def runtime_sentences(export: ExportResult | None) -> list[str]:
    """Say how the export did in its own runtime, if it was checked and timed there."""
    if not export or not export.check or not export.speeds:
        return []
    speeds = [f"{speed.speedup:.2f}× [{speed.low:.2f}, {speed.high:.2f}] the {speed.of}" for speed in export.speeds]
    return [f"In {export.check.runtime} it matches the measured model, and gives {' and '.join(speeds)} a second."]


def metric_row(result: PruneResult | ShrinkResult, key: str, metric: MetricFormat) -> list[str]:
    values = getattr(result.dense, key), getattr(result.pruned, key)
    return [metric.name, *(MISSING if value is None else metric.show(value) for value in values)]


def speed_rows(speeds: Iterable[Speed], runtime: str | None) -> list[list[str]]:
    return [[f"{row.of} a second in {runtime}", abbreviated(row.dense), abbreviated(row.pruned)] for row in speeds]


def _before_and_after(result: PruneResult) -> Table:
    kind = result.pruned.agreement_of
    agreement = AGREEMENTS.get(kind or "", f"agreement with the original: {kind}")
    metrics = METRICS | {
        "agreement": MetricFormat(agreement, percent if kind in SHARES_OF_ANSWERS else number),
        "latency_ms": MetricFormat(f"ms for {result.dense.latency_of}", "{:.1f}".format),
    }
    rows = [metric_row(result, key, metrics[key]) for key in metrics if getattr(result.pruned, key) is not None]
    if result.export and result.export.check:
        rows += speed_rows(result.export.speeds or [], result.export.check.runtime)
    title = result.method
    if result.structure:
        title += f": {result.sparsity:.0%} of the {result.structure.rpartition('+')[2]} removed"
    if result.test_size:
        title += f", tested on {result.test_size:,} held-out examples"
    return Table(title, ["", "original", "now"], rows)


def _layer_tables(result: PruneResult) -> list[Table]:
    blocks = [[str(n), percent(block.sparsity), number(block.error)] for n, block in enumerate(result.blocks or [])]
    types = [list(pair) for step in result.steps for pair in (step.types or {}).items()]
    whole = [[part.name, parameter_count(part.parameters), percent(part.share)] for part in result.left_whole]
    return [
        Table("Each tensor's type", ["tensor", "type"], types),
        Table("Blocks", ["block", "removed", "relative error of its output"], blocks),
        _counts_table("Channels", result.dense.widths or [], result.pruned.widths or []),
        _counts_table("Heads", result.dense.heads or [], result.pruned.heads or []),
        Table("Left whole", ["part", "parameters", "share"], whole),
    ]


def _counts_table(title: str, before: list[int], after: list[int]) -> Table:
    is_aligned = len(before) == len(after)  # It is not if blocks were removed.
    rows = [[str(n), str(before[n]) if is_aligned else MISSING, str(kept)] for n, kept in enumerate(after)]
    return Table(title, ["layer", "original", "kept"], rows)


def sweep_outline(prunes: Sequence[PruneSummary]) -> Outline:
    prunes = sorted(prunes, key=lambda prune: (prune.model, prune.method, prune.sparsity))
    quality = next((key for key in QUALITIES if all(getattr(row.pruned, key) is not None for row in prunes)), None)
    ends = [extreme(prunes, key=lambda prune: prune.sparsity) for extreme in (min, max)]
    headlines = [f"With {removed(round(prune.sparsity, 2))}: {_gain(prune)}, {_loss(prune)}." for prune in ends]
    outs = [prune.out for prune in prunes if prune.out]
    warnings = [
        f"{_series_name(prune, prunes)}, {removed(round(prune.sparsity, 2))}: {warning}"
        for prune in prunes
        for warning in prune.warnings
    ]
    return Outline(
        " ".join(dict.fromkeys(headlines)),
        _sweep_table(prunes, [quality] if quality else []),
        warnings=warnings,
        sentences=[f"Saved in {', '.join(outs)}."] if outs else [],
        sweep=_sweep_curve(prunes, quality) if quality else None,
        notes=list(dict.fromkeys(note for prune in prunes for note in prune.notes if note not in prune.warnings)),
    )


def _series_name(prune: PruneSummary, prunes: Sequence[PruneSummary]) -> str:
    return prune.method if all(other.model == prune.model for other in prunes) else f"{prune.model} {prune.method}"


def _sweep_table(prunes: Sequence[PruneSummary], qualities: list[str]) -> Table:
    columns = ["", "removed", "size", "speed", *(QUALITIES[key].name for key in qualities), "change, points"]
    rows = [
        [
            _series_name(prune, prunes),
            percent(prune.sparsity, 0),
            megabytes(prune.pruned.bytes),
            f"{speedup:.1f}×" if (speedup := _speedup(prune)) else MISSING,
            *(metric_row(prune, key, QUALITIES[key])[2] for key in qualities),
            text.signed_change(prune.drop),
        ]
        for prune in prunes
    ]
    if len({prune.model for prune in prunes}) == 1:
        scores = [metric_row(prunes[0], key, QUALITIES[key])[1] for key in qualities]
        rows.insert(0, ["original", "", megabytes(prunes[0].dense.bytes), "", *scores, ""])
    if not any(prune.drop for prune in prunes):
        columns = columns[:-1]
        rows = [row[:-1] for row in rows]
    return Table("Each pruned model", columns, rows)


def _sweep_curve(prunes: Sequence[PruneSummary], key: str) -> Curve:
    name, scale = ("accuracy in %", 100) if key == "accuracy" else (QUALITIES[key].name, 1)
    points: dict[str, dict[float, float]] = {}
    for prune in prunes:
        series = points.setdefault(_series_name(prune, prunes), {})
        series[0] = scale * getattr(prune.dense, key)
        series[round(100 * prune.sparsity)] = scale * getattr(prune.pruned, key)
    return Curve(name[0].upper() + name[1:], points)
