"""A finished run as plain tables and sentences, for the terminal, the screen and the reports alike."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

from prunelab.files import Json
from prunelab.report.text import NOTHING, amount, bytes_, counted, kappa, number, points
from prunelab.specs.catalogue import in_language

FORMATS = ("open", "prompted", "choice")
RECOVERY_NAMES = {
    "oracle": "some beam or sample (oracle)",
    "oracle_distractor": "  the same for a wrong option",
    "any_beam": "some beam",
    "any_sample": "some sample",
    "top_beam": "top beam",
    "majority": "majority vote",
    "example": "one example",
}


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    is_detail: bool = False  # left to the report, to keep the terminal's summary short


def tables_of(document: Json) -> list[Table]:
    makers = {"finetune": _finetune, "study": _study, "prune": _prune, "probe": _probe}
    return [table for table in makers[document["kind"]](document) if table.rows]


def sentences_of(document: Json) -> list[str]:
    """The verdict in words."""
    match document["kind"]:
        case "finetune":
            return [f"The model reaches {document['accuracy']:.3f} on held-out images. It is in {document['out']}."]
        case "study":
            return [f"Dense accuracy is {document['dense_accuracy']:.3f}.", *document["verdict"]["summary"]]
        case "prune":
            chosen = [document["auto"]["reason"]] if document.get("auto") else []
            saved = [f"Saved in {document['out']}. {document['export']['loading']}"] if "export" in document else []
            return [f"Measured sparsity is {document['sparsity']:.4f} of the {document['structure']}.", *chosen, *saved]
    sentences = [f"{in_language(each['language'], each['label'])}: {each['verdict']}" for each in document["results"]]
    if gate := document["gate"]:
        outcome = "passed" if gate["passed"] else f"MISSED ({'. '.join(gate['failures'])})"
        sentences.append(f"Gate {outcome}. {gate['lost']} of {gate['paired']} paired questions are lost both ways.")
    return sentences


def _finetune(document: Json) -> list[Table]:
    accuracy = f"{document['accuracy']:.3f} [{document['interval'][0]:.3f}, {document['interval'][1]:.3f}]"
    row = [accuracy, str(document["test_size"]), str(document["train_size"]), str(len(document["classes"]))]
    return [Table("Fine-tuning", ["accuracy", "held-out images", "training images", "classes"], [row])]


def _study(document: Json) -> list[Table]:
    verdict, grid = document["verdict"], document["sparsities"]
    columns, by_class = [f"S={each:g}" for each in grid], dict[str, list[Json]]()
    for row in verdict["classes"]:
        by_class.setdefault(f"{row['feature']} {kappa(row['kappa'])}", []).append(row)

    def per_class(title: str, show: Callable[[Json], str], *, is_detail: bool = False) -> Table:
        rows = [[name, *map(show, cells)] for name, cells in by_class.items()]
        return Table(title, ["class", *columns], [row for row in rows if set(row[1:]) != {NOTHING}], is_detail)

    def per_sparsity(name: str, show: Callable[[Json], str]) -> list[str]:
        return [name, *map(show, verdict["sparsities"])]

    def baseline(name: str, sparsity: float) -> float:
        return fmean(
            each["accuracy"] for each in document["baselines"] if (each["method"], each["sparsity"]) == (name, sparsity)
        )

    plateau = [
        per_sparsity("plateau Π(S)", lambda row: number(row["plateau"])),
        per_sparsity("flags", lambda row: ", ".join(row["flags"]) or NOTHING),
        per_sparsity("κ(S) measured", lambda row: number(row["measured_kappa"], 0)),
        per_sparsity("κ(S) predicted", lambda row: str(row["predicted_kappa"])),
        per_sparsity("seed agreement", lambda row: number(row["seed_agreement"], 2)),
    ]
    scorers = dict.fromkeys(each["method"] for each in document["baselines"])
    baselines = [[name, *(number(baseline(name, each)) for each in grid)] for name in scorers]
    controls = [
        per_class(f"DBO over {name}, points", lambda row, name=name: points(row["over_controls"][name]))  # type: ignore[misc]
        for name in verdict["classes"][0]["over_controls"]
    ]
    claims = [[f"{each['number']}. {each['claim']}", each["outcome"], each["figure"]] for each in verdict["claims"]]
    return [
        Table("The plateau, and plain scorers", ["", *columns], plateau + baselines),
        per_class("Escape from the plateau, points", lambda row: points(row["escape"])),
        per_class("Margin over Noise, points", lambda row: points(row["over_noise"])),
        per_class(
            "Proxy minus held-out accuracy, points", lambda row: f"{100 * row['proxy_gap']:+.1f}", is_detail=True
        ),
        *controls,
        *_mechanism(document["mechanism"]),
        Table("The paper's claims", ["claim", "outcome", "figure"], claims),
    ]


def _mechanism(mechanism: Json | None) -> list[Table]:
    if mechanism is None:
        return []
    keys = ("loss_change", "first_order", "second_order", "low_rank_second_order", "higher_orders")
    rows = [
        [f"{mask['feature']} S={mask['sparsity']:g}", *(number(mask[key]) for key in keys)]
        for mask in mechanism["masks"]
    ]
    title = f"Change in loss. Hessian eigenvalues: {', '.join(f'{each:.3g}' for each in mechanism['eigenvalues'])}"
    columns = ["mask", "true", "1st order", "2nd order", "of it, low rank", "the rest"]
    is_plateau = [mask["feature"] == "plateau" for mask in mechanism["masks"]]
    return [
        Table(title, columns, [row for row, chosen in zip(rows, is_plateau, strict=True) if chosen]),
        Table(
            "Change in loss under the searched masks",
            columns,
            [r for r, c in zip(rows, is_plateau, strict=True) if not c],
            True,
        ),
    ]


def _prune(document: Json) -> list[Table]:
    dense, pruned = document["dense"], document["pruned"]
    shown: dict[str, tuple[str, Callable[..., str]]] = {
        "rate": ("accuracy", lambda rate: f"{rate['rate']:.3f} [{rate['low']:.3f}, {rate['high']:.3f}]"),
        "perplexity": ("perplexity", lambda value: number(value, 2)),
        "parameters": ("parameters", amount),
        "flops": ("FLOPs an image or token", amount),
        "bytes": ("size", bytes_),
        "latency_ms": (f"ms for {dense['latency_of']}", lambda value: number(value, 1)),
        "sparse_kernel_latency_ms": ("ms with 2:4 kernels", lambda value: number(value, 1)),
    }
    rows = [
        [name, *(show(side[key]) if key in side else NOTHING for side in (dense, pruned))]
        for key, (name, show) in shown.items()
        if key in pruned
    ]
    if "drop" in document:
        rows.insert(1, ["drop, points", "", points(document["drop"])])
    blocks = [
        [str(n), number(each["sparsity"]), number(each["error"])] for n, each in enumerate(document.get("blocks", []))
    ]
    widths = [
        [str(n), str(a), str(b)]
        for n, (a, b) in enumerate(zip(dense.get("widths", []), pruned.get("widths", []), strict=True))
    ]
    return [
        Table(f"{document['method']} at {document['sparsity']:.3g}", ["", "dense", "pruned"], rows),
        Table("Blocks", ["block", "sparsity", "relative error"], blocks, is_detail=True),
        Table("Channels", ["layer", "dense", "kept"], widths, is_detail=True),
    ]


def _probe(document: Json) -> list[Table]:
    return [table for result in document["results"] for table in _probe_result(result)]


def _probe_result(result: Json) -> list[Table]:
    name, rates = in_language(result["language"], result["label"]), result["rates"]

    def both(key: str) -> list[str]:
        return [counted(result[model]["rates"][key]) for model in ("dense", "pruned")]

    accuracy = [[key, *both(key), points(result["drops"][key])] for key in FORMATS]
    accuracy.append(["Δ_PR", "", "", points(result["delta_pr"])])
    outcomes = [[key.replace("_", " "), counted(rates[key])] for key in ("kept", "choice_only", "open_only", "lost")]
    outcomes[1][0] += " (dissociation)"
    outcomes.insert(2, ["  by guessing alone", number(result["guessing_dissociation"], 2)])
    ranks = [
        [group.replace("_", " "), str(each["total"])]
        + [
            f"{number(each['dense'][key], digits)} → {number(each['pruned'][key], digits)}"
            for key, digits in (
                ("first_rank", 1),
                ("first_probability", 2),
                ("parting_rank", 1),
                ("log_probability", 1),
            )
        ]
        for group, each in result["ranks"].items()
    ]
    warning = " (here the first token says little)" if result["first_token_uninformative"] else ""
    recovery = [
        [label, *(counted(result["recovery"][among][key]) for among in ("dense", "pruned", "choice_only"))]
        for key, label in (RECOVERY_NAMES.items() if result["recovery"] else ())
    ]
    checks = [
        ["exact match", *both("exact")],
        ["F1", number(result["dense"]["f1"], 2), number(result["pruned"]["f1"], 2)],
        [f"cut at {result['token_budget']} tokens", *both("cut")],
        ["says a distractor", *both("says_distractor")],
        ["picking what is in the passage", number(result["shortcut"], 2), ""],
        ["tokens a character", number(result["tokens_per_character"], 2), ""],
        ["too long; unanswerable", f"{result['too_long']}; {result['unanswerable']}", ""],
    ]
    return [
        Table(f"{name}: accuracy", ["format", "dense", "pruned", "drop, points"], accuracy),
        Table(f"{name}: questions right both ways when dense", ["outcome", "share"], outcomes),
        Table(
            f"{name}: the gold answer, medians{warning}",
            ["questions", "n", "first rank", "its prob.", "parting rank", "log-prob."],
            ranks,
        ),
        Table(f"{name}: recovery", ["", "dense", "pruned", "choice-only"], recovery),
        Table(f"{name}: checks", ["", "dense", "pruned"], checks),
    ]
