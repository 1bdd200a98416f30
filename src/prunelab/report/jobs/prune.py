"""A prune in words and tables."""

from collections.abc import Callable

from prunelab.report.outline import Outline, Table, prose_table
from prunelab.report.text import (
    NOTHING,
    amount,
    gains,
    lost,
    megabytes,
    number,
    parameter_count,
    percent,
    without_interval,
)
from prunelab.results.prune import AGREEMENTS, ERROR_RATES, MEASURES, ExportResult, GeneralText, PruneResult, Speed

UNMEASURED = "what it lost is not measured"
NOISY_TIMING = "The timing was too noisy to give a speed. Run it again on an idle machine."
NOISY_RATIO = 1.25  # A speed-up is left out of a headline if the ends of its interval are further apart than this.


def prune_outline(result: PruneResult) -> Outline:
    loss, is_measured = loss_of(result), loss_of(result) != UNMEASURED
    chosen = [result.auto.reason] if result.auto else []
    done = [*(step.summary for step in result.steps), *chosen, *runtime_sentences(result.export)]
    sentences = ["--max-drop is met." if result.met else ""]
    if result.general and loss != _general_loss(result.general):
        sentences.append(general_sentence(result.general))
    if _timing_is_noisy(result) and not _only_zeros(result):
        sentences.append(NOISY_TIMING)
    return Outline(
        f"{gain_of(result)}, {loss}.",
        _figures(result),
        brief=", ".join([gain_of(result, briefly=True), *[without_interval(loss)] * is_measured]),
        warnings=unmet_budget(result),
        sentences=[*filter(None, sentences), *where_saved(result.out, result.export)],
        details=[prose_table("What was done", done), *_parts(result)],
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
    return export.speeds[-1] if export and export.speeds and export.format != "compressed-tensors" else None


def _timing_is_noisy(result: PruneResult) -> bool:
    if speed := _runtime_speed(result):
        return is_noisy(speed)
    return bool(result.dense.latency_is_noisy or result.pruned.latency_is_noisy)


def speedup_of(result: PruneResult) -> float | None:
    """Return the speed-up, in the export's own runtime if it was timed there. A noisy timing gives none."""
    if _timing_is_noisy(result):
        return None
    if speed := _runtime_speed(result):
        return speed.speedup
    before, after = result.dense.latency_ms, result.pruned.sparse_kernel_latency_ms or result.pruned.latency_ms
    return before / after if before and after else None


def _only_zeros(result: PruneResult) -> bool:
    is_as_large = result.pruned.bytes / result.dense.bytes > 0.995
    return result.structure == "weights" and is_as_large and not result.pruned.sparse_kernel_latency_ms


def gain_of(result: PruneResult, *, briefly: bool = False) -> str:
    if _only_zeros(result):
        zeros = f"{result.sparsity:.0%} "
        return zeros + ("zeros" if briefly else "of the blocks' weights are zero (which saves no bytes or time)")
    return gains(speedup_of(result), result.pruned.bytes / result.dense.bytes)


def loss_of(result: PruneResult) -> str:
    dense, pruned = result.dense, result.pruned
    if result.drop and (result.verdict or result.measure not in AGREEMENTS.values()):
        return lost(result.drop)
    if dense.perplexity and pruned.perplexity:
        return f"perplexity goes from {dense.perplexity:.1f} to {pruned.perplexity:.1f}"
    if dense.bits_per_byte and pruned.bits_per_byte:
        return f"bits a byte go from {dense.bits_per_byte:.3f} to {pruned.bits_per_byte:.3f}"
    if pruned.agreement is None:
        return _general_loss(result.general) if result.general else UNMEASURED
    if pruned.agreement_of in ("same class", "same labels"):
        return f"{1 - pruned.agreement:.1%} of its answers differ from the original's"
    return f"its {AGREEMENTS.get(pruned.agreement_of or '', 'agreement')} is {pruned.agreement:.3f} of 1"


def where_saved(out: str | None, export: ExportResult | None) -> list[str]:
    return [f"Saved in {out}. {export.loading}"] if export else []


def runtime_sentences(export: ExportResult | None) -> list[str]:
    """What the export's own runtime made of it."""
    if not export or not export.check or not export.speeds:
        return []
    speeds = [f"{each.speedup:.2f}× [{each.low:.2f}, {each.high:.2f}] the {each.of}" for each in export.speeds]
    return [f"In {export.check.runtime} it matches the measured model, and gives {' and '.join(speeds)} a second."]


def _figures(result: PruneResult) -> Table:
    dense, pruned = result.dense, result.pruned
    agreement = AGREEMENTS.get(pruned.agreement_of or "", f"agreement with the original: {pruned.agreement_of}")
    shown: dict[str, tuple[str, Callable[..., str]]] = {
        **{key: (name, percent if key in ("accuracy", *ERROR_RATES) else number) for key, name in MEASURES.items()},
        "agreement": (agreement, percent if pruned.agreement_of in ("same class", "same labels") else number),
        "perplexity": ("perplexity", lambda value: number(value, 2)),
        "bits_per_byte": ("bits a byte", number),
        "bytes": ("size", megabytes),
        "parameters": ("parameters", parameter_count),
        "flops": ("FLOPs an example or token", amount),
        "latency_ms": (f"ms for {dense.latency_of}", lambda value: number(value, 1)),
        "sparse_kernel_latency_ms": ("ms with 2:4 kernels", lambda value: number(value, 1)),
    }
    rows = [
        [name, *(NOTHING if (value := getattr(side, key)) is None else show(value) for side in (dense, pruned))]
        for key, (name, show) in shown.items()
        if getattr(pruned, key) is not None
    ]
    if (export := result.export) and export.check:
        for speed in export.speeds or []:
            rows.append([f"{speed.of} a second in {export.check.runtime}", amount(speed.dense), amount(speed.pruned)])
    removed = f": {result.sparsity:.0%} of the {result.structure.rpartition('+')[2]} removed" * bool(result.structure)
    tested = f", tested on {result.test_size:,} held-out examples" if result.test_size else ""
    return Table(result.method + removed + tested, ["", "original", "now"], rows)


def _parts(result: PruneResult) -> list[Table]:
    dense, pruned = result.dense, result.pruned
    blocks = [[str(n), percent(each.sparsity), number(each.error)] for n, each in enumerate(result.blocks or [])]
    widths, heads = (
        [[str(n), str(a), str(b)] for n, (a, b) in enumerate(zip(before or [], after or [], strict=True))]
        if len(before or []) == len(after or [])  # else blocks have gone
        else [[str(n), NOTHING, str(b)] for n, b in enumerate(after or [])]
        for before, after in ((dense.widths, pruned.widths), (dense.heads, pruned.heads))
    )
    types = [list(pair) for step in result.steps for pair in (step.types or {}).items()]
    whole = [[part.name, parameter_count(part.parameters), f"{part.share:.1%}"] for part in result.left_whole]
    return [
        Table("Each tensor's type", ["tensor", "type"], types),
        Table("Blocks", ["block", "removed", "relative error of its output"], blocks),
        Table("Channels", ["layer", "original", "kept"], widths),
        Table("Heads", ["layer", "original", "kept"], heads),
        Table("Left whole", ["part", "parameters", "share"], whole),
    ]
