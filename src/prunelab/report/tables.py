"""A finished run as plain tables and sentences, for the terminal, the screen and the reports alike."""

from collections.abc import Callable

from prunelab.report.card import runtime_sentences
from prunelab.report.probe_tables import probe_sentences, probe_tables
from prunelab.report.shrink import shrink_sentences, shrink_tables
from prunelab.report.table import Table
from prunelab.report.text import NOTHING, amount, bytes_, kappa, number, parameter_count, points
from prunelab.results.finetune import FinetuneResult
from prunelab.results.jobs import JobResult
from prunelab.results.probe import ProbeResult
from prunelab.results.prune import MEASURES, PruneResult
from prunelab.results.shrink import ShrinkResult
from prunelab.results.study import ClassRow, Mechanism, SparsityRow, StudyResult


def tables_of(result: JobResult) -> list[Table]:
    match result:
        case FinetuneResult():
            tables = _finetune(result)
        case StudyResult():
            tables = _study(result)
        case PruneResult():
            tables = _prune(result)
        case ProbeResult():
            tables = probe_tables(result)
        case ShrinkResult():
            tables = shrink_tables(result)
    return [table for table in tables if table.rows]


def sentences_of(result: JobResult) -> list[str]:
    """The verdict in words."""
    match result:
        case FinetuneResult():
            return [f"The model reaches {result.accuracy:.3f} on held-out images. It is in {result.out}."]
        case StudyResult():
            of_what = " on the next token" * (result.per_example > 1)
            return [f"Dense accuracy{of_what} is {result.dense_accuracy:.3f}.", *result.verdict.summary]
        case ShrinkResult():
            return shrink_sentences(result)
        case PruneResult():
            chosen = [result.auto.reason] if result.auto else []
            saved = [f"Saved in {result.out}. {result.export.loading}"] if result.export else []
            saved[:0] = runtime_sentences(result.export)
            if (
                len(result.steps) > 1
                or not result.structure
                or (result.steps and result.structure not in ("channels", "weights"))
            ):
                return [*(step.summary for step in result.steps), *chosen, *saved]
            return [f"Measured sparsity is {result.sparsity:.4f} of the {result.structure}.", *chosen, *saved]
    return probe_sentences(result)


def _finetune(result: FinetuneResult) -> list[Table]:
    accuracy = f"{result.accuracy:.3f} [{result.interval[0]:.3f}, {result.interval[1]:.3f}]"
    row = [accuracy, str(result.test_size), str(result.train_size), str(len(result.classes))]
    return [Table("Fine-tuning", ["accuracy", "held-out images", "training images", "classes"], [row])]


def _study(result: StudyResult) -> list[Table]:
    verdict, grid = result.verdict, result.sparsities
    columns, by_class = [f"S={each:g}" for each in grid], dict[str, list[ClassRow]]()
    for row in verdict.classes:
        by_class.setdefault(f"{row.feature} {kappa(row.kappa)}", []).append(row)

    def per_class(title: str, show: Callable[[ClassRow], str], *, is_detail: bool = False) -> Table:
        rows = [[name, *map(show, cells)] for name, cells in by_class.items()]
        return Table(title, ["class", *columns], [row for row in rows if set(row[1:]) != {NOTHING}], is_detail)

    def per_sparsity(name: str, show: Callable[[SparsityRow], str]) -> list[str]:
        return [name, *map(show, verdict.sparsities)]

    plateau = [
        per_sparsity("plateau Π(S)", lambda row: number(row.plateau)),
        per_sparsity("flags", lambda row: ", ".join(row.flags) or NOTHING),
        per_sparsity("κ(S) measured", lambda row: number(row.measured_kappa, 0)),
        per_sparsity("κ(S) predicted", lambda row: str(row.predicted_kappa)),
        per_sparsity("seed agreement", lambda row: number(row.seed_agreement, 2)),
    ]
    baselines = [[name, *map(number, each)] for name, each in result.baseline_accuracies.items()]
    controls = [
        per_class(f"DBO over {name}, points", lambda row, name=name: points(row.over_controls[name]))  # type: ignore[misc]
        for name in verdict.classes[0].over_controls
    ]
    claims = [[f"{each.number}. {each.claim}", each.outcome, each.figure] for each in verdict.claims]
    return [
        Table("The plateau, and plain scorers", ["", *columns], plateau + baselines),
        per_class("Escape from the plateau, points", lambda row: points(row.escape)),
        per_class("Margin over Noise, points", lambda row: points(row.over_noise)),
        per_class("Proxy minus held-out accuracy, points", lambda row: f"{100 * row.proxy_gap:+.1f}", is_detail=True),
        *controls,
        *_mechanism(result.mechanism),
        Table("The paper's claims", ["claim", "outcome", "figure"], claims),
    ]


def _mechanism(mechanism: Mechanism | None) -> list[Table]:
    if mechanism is None:
        return []
    keys = ("loss_change", "first_order", "second_order", "low_rank_second_order", "higher_orders")
    rows = [
        [f"{mask.feature} S={mask.sparsity:g}", *(number(getattr(mask, key)) for key in keys)]
        for mask in mechanism.masks
    ]
    title = f"Change in loss. Hessian eigenvalues: {', '.join(f'{each:.3g}' for each in mechanism.eigenvalues)}"
    columns = ["mask", "true", "1st order", "2nd order", "of it, low rank", "the rest"]
    is_plateau = [mask.feature == "plateau" for mask in mechanism.masks]
    return [
        Table(title, columns, [row for row, chosen in zip(rows, is_plateau, strict=True) if chosen]),
        Table(
            "Change in loss under the searched masks",
            columns,
            [r for r, c in zip(rows, is_plateau, strict=True) if not c],
            True,
        ),
    ]


def _prune(result: PruneResult) -> list[Table]:
    dense, pruned = result.dense, result.pruned
    shown: dict[str, tuple[str, Callable[..., str]]] = {
        "rate": ("accuracy", lambda rate: f"{rate.rate:.3f} [{rate.low:.3f}, {rate.high:.3f}]"),
        **{key: (name, number) for key, name in MEASURES.items() if key != "accuracy"},
        "bits_per_byte": ("bits a byte", number),
        "agreement": (f"agreement with dense: {pruned.agreement_of}", number),
        "perplexity": ("perplexity", lambda value: number(value, 2)),
        "parameters": ("parameters", parameter_count),
        "flops": ("FLOPs an example or token", amount),
        "bytes": ("size", bytes_),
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
    if result.drop:
        rows.insert(
            1, ["loss, points" if pruned.word_error_rate is not None else "drop, points", "", points(result.drop)]
        )
    blocks = [[str(n), number(each.sparsity), number(each.error)] for n, each in enumerate(result.blocks or [])]
    widths, heads = (
        [[str(n), str(a), str(b)] for n, (a, b) in enumerate(zip(before or [], after or [], strict=True))]
        if len(before or []) == len(after or [])  # else blocks have gone
        else [[str(n), NOTHING, str(b)] for n, b in enumerate(after or [])]
        for before, after in ((dense.widths, pruned.widths), (dense.heads, pruned.heads))
    )
    types = [list(pair) for step in result.steps for pair in (step.types or {}).items()]
    whole = [[part.name, parameter_count(part.parameters), f"{part.share:.1%}"] for part in result.left_whole]
    return [
        Table(result.method + f" at {result.sparsity:.3g}" * bool(result.structure), ["", "dense", "pruned"], rows),
        Table("Types", ["tensor", "type"], types, is_detail=True),
        Table("Blocks", ["block", "sparsity", "relative error"], blocks, is_detail=True),
        Table("Channels", ["layer", "dense", "kept"], widths, is_detail=True),
        Table("Heads", ["layer", "dense", "kept"], heads, is_detail=True),
        Table("Left whole", ["part", "parameters", "share"], whole, is_detail=True),
    ]
