"""A probe in words and tables."""

from collections.abc import Callable, Sequence

from prunelab.labels import UNKNOWN_LANGUAGE, in_language, removed
from prunelab.report.outline import Curve, Outline, Series, Table, prose_table
from prunelab.report.text import NOTHING, change, counted, lost, number, percent, without_interval
from prunelab.results.base import EmptyRate, in_points
from prunelab.results.divergence import Divergence
from prunelab.results.probe import DivergedModel, Flips, Gate, ProbedModel, ProbeResult

Probed = ProbedModel | DivergedModel
FORMAT_NAMES = {"open": "says it", "prompted": "says it, seeing the options", "choice": "picks it from a list"}
VERBS = {"open": "says", "choice": "picks"}
OUTCOME_NAMES = {
    "kept": "still said and picked",
    "choice_only": "picked, not said",
    "open_only": "said, not picked",
    "lost": "neither said nor picked",
    "said": "still said",
    "unsaid": "no longer said",
    "unpaired": "original did not pick",
    "dense_missed": "original missed it",
}
RECOVERY_NAMES = {
    "oracle": "some beam or sample (oracle)",
    "oracle_distractor": "  the same for a wrong option",
    "any_beam": "some beam",
    "any_sample": "some sample",
    "top_beam": "top beam",
    "majority": "majority vote",
    "example": "one example",
}


def probe_outline(result: ProbeResult) -> Outline:
    """Several models or sets get one summary, and their own tables are details."""
    results, gate = result.results, result.gate
    tables = [
        table for each in results for table in (_probed(each) if isinstance(each, ProbedModel) else _diverged(each))
    ]
    passed = ["The gate is passed."] * bool(gate and gate.passed)
    if len(results) == 1:
        (only,), (table, *details) = results, tables
        sentences = [only.verdict, *passed]
        return Outline(_headline(only), table, _brief(only), _missed(gate), sentences, details=details)
    own, curve = result.on_questions or result.on_prompts, answers_curve(result)
    has_sets = len({each.data_name for each in own}) > 1
    best, worst = (pick(own, key=_harm) for pick in (min, max))
    return Outline(
        _headline(worst, names_data=has_sets),
        _summary(results),
        brief="at worst " * (len(own) > 1) + _brief(worst),
        warnings=_missed(gate),
        sentences=[*[f"That is the worst. {_headline(best, names_data=has_sets)}"] * (best is not worst), *passed],
        sweep=curve if len({x for each in curve.series for x in each.points}) > 2 else None,
        details=[prose_table("Each verdict", [f"{each.title}: {each.verdict}" for each in results]), *tables],
    )


def _harm(result: Probed) -> float:
    if isinstance(result, ProbedModel):
        return result.drops["open"].mean
    found = result.divergence
    return 1 - (found.same_reply if found.same_top is None else found.same_top)


def _headline(result: Probed, *, names_data: bool = False) -> str:
    is_swept = result.sparsity is not None and result.label == f"{result.method} {result.sparsity:g}"
    model = f"With {removed(result.sparsity or 0)} by {result.method}, the model" if is_swept else result.label
    if isinstance(result, ProbedModel):
        data = f" ({result.data_name})" * (names_data and result.data_name != UNKNOWN_LANGUAGE)
        says = f"says the right answer to {result.pruned.open:.1%} of {result.items:,} questions{data}"
        return f"{model} {says}, and the original to {result.dense.open:.1%}: {lost(result.drops['open'])}."
    what = "replies" if result.divergence.same_top is None else "next tokens"
    return f"{model} differs from the original in {_harm(result):.1%} of its {what}, on {result.items:,} prompts."


def _brief(result: Probed) -> str:
    if isinstance(result, ProbedModel):
        return without_interval(lost(result.drops["open"]))
    return f"{_harm(result):.1%} of {'replies' if result.divergence.same_top is None else 'tokens'} differ"


def _missed(gate: Gate | None) -> list[str]:
    if gate is None or gate.passed:
        return []
    return [f"The gate is {gate.verdict or 'missed'}. {'. '.join(gate.failures)}."]


def answers_curve(result: ProbeResult) -> Curve:
    points: dict[str, dict[float, float]] = {}
    has_sets = len({each.data_name for each in result.on_questions}) > 1
    for each in result.on_questions:
        for form, verb in VERBS.items():
            if each.sparsity is not None and (share := getattr(each.pruned, form)) is not None:
                name = in_language(each.data_name, each.method, " ") if has_sets else each.method
                own = points.setdefault(f"{name} {verb}", {0: 100 * getattr(each.dense, form)})
                own[round(100 * each.sparsity, 1)] = 100 * share
    return Curve("Right answers in %", "% removed", [Series(*each) for each in points.items()])


def _summary(results: Sequence[Probed]) -> Table:
    def figures(each: Probed) -> list[str]:
        if isinstance(each, ProbedModel):
            pairs = [(verb, getattr(each.dense, form), getattr(each.pruned, form)) for form, verb in VERBS.items()]
            return [f"{verb} {a:.0%} → {b:.0%}" if b is not None else "" for verb, a, b in pairs] + [each.finding]
        found = each.divergence
        same = "" if found.same_top is None else f"same token {found.same_top:.0%}"
        return [same, f"same reply {found.same_reply:.0%}", f"KL {_kl(found)}" * bool(same)]

    has_sets = len({each.data_name for each in results}) > 1
    rows = [
        [
            *["questions" if each.data_name == UNKNOWN_LANGUAGE else each.data_name] * has_sets,
            each.label,
            *figures(each),
        ]
        for each in results
    ]
    return Table("Each model beside the original", [""] * len(rows[0]), rows)


def _kl(found: Divergence) -> str:
    if found.kl is None:
        return NOTHING if found.kl_at_least is None else f"at least {found.kl_at_least:.3g}"
    return f"{found.kl:.3g}"


def _diverged(result: DivergedModel) -> list[Table]:
    found = result.divergence

    def shown(key: str, form: str) -> str:
        if (value := getattr(found, key)) is None:
            return NOTHING
        ends = found.intervals.get(key)
        return f"{value:{form}}" + (f" [{ends[0]:{form}}, {ends[1]:{form}}]" if ends else "")

    rows = [
        ["KL divergence, mean", _kl(found) if found.kl is None else shown("kl", ".3g"), ""],
        ["  at the worst 1% of tokens", shown("kl_p99", ".3g"), ""],
        ["same next token", shown("same_top", ".1%"), ""],
        ["same reply", shown("same_reply", ".0%"), ""],
        ["equal tokens before a reply departs, median", shown("first_divergence", ".0f"), ""],
        ["stuck in a loop", shown("looping", ".0%"), f"{found.dense_looping:.0%}"],
        [f"not ended after {result.token_budget} tokens", shown("unended", ".0%"), f"{found.dense_unended:.0%}"],
    ]
    files = [
        [
            name,
            str(each.prompts),
            _kl(each),
            NOTHING if each.same_top is None else f"{each.same_top:.1%}",
            f"{each.same_reply:.0%}",
        ]
        for name, each in result.by_source.items()
    ]
    precision = [
        ["tokens compared", str(found.tokens or NOTHING)],
        ["error of the mean KL from storing, at most", NOTHING if found.kl_error is None else f"{found.kl_error:.1g}"],
        [
            "the original's probability that the server did not list",
            NOTHING if found.unseen is None else f"{found.unseen:.2%}",
        ],
    ]
    return [
        Table(
            f"{result.title}: beside the original",
            ["", "original", "now"],
            [[name, before, now] for name, now, before in rows],
        ),
        Table(
            f"{result.title}: by file",
            ["file", "prompts", "KL", "same next token", "same reply"],
            files * (len(files) > 1),
        ),
        Table(f"{result.title}: precision", ["", ""], precision),
    ]


def _flips(flips: Flips | None) -> list[str]:
    return [str(flips.right_to_wrong), str(flips.wrong_to_right)] if flips else [NOTHING] * 2


def _probed(result: ProbedModel) -> list[Table]:
    name, rates, sides = result.title, result.rates, ["", "original", "now"]

    def both(key: str) -> list[str]:
        return [counted(model.rates.get(key, EmptyRate())) for model in (result.dense, result.pruned)]

    accuracy = [
        [words, *(percent(getattr(side, key)) for side in (result.dense, result.pruned)), change(result.drops.get(key))]
        for key, words in FORMAT_NAMES.items()
    ]
    flips = [[FORMAT_NAMES[key], *_flips(each)] for key, each in result.flips.items()]
    outcomes = [[OUTCOME_NAMES[key], counted(rates[key])] for key in ("kept", "choice_only", "open_only", "lost")]
    outcomes[1][0] += " (dissociation)"
    outcomes.insert(2, [f"  picked {result.blind.guessing}, not said", _whole_percent(result.guessing_dissociation)])
    if result.demoted is not None:
        outcomes.append(["answers no longer said: demoted, erased", f"{result.demoted}, {result.erased}"])
    if result.delta_pr:
        outcomes.append(["points of the loss that picking hides (Δ_PR)", in_points(result.delta_pr, "")])
    files = [
        [source, str(each.items)]
        + [f"{percent(each.dense[key])} → {percent(each.pruned[key])}" for key in VERBS]
        + [change(each.drops["open"])]
        for source, each in result.by_source.items()
    ]
    recovery = [
        [label, *(counted(getattr(result.recovery, among)[key]) for among in ("dense", "pruned", "choice_only"))]
        for key, label in (RECOVERY_NAMES.items() if result.recovery else ())
    ]
    by_file = ["file", "questions", *VERBS.values(), "change in saying, points"]
    known = f"{name}: of the answers that the original both says and picks, in %"
    return [
        Table(f"{name}: right answers", [*sides, "change, points"], accuracy),
        Table(f"{name}: answers that changed", ["", "right to wrong", "wrong to right"], flips),
        Table(f"{name}: by file", by_file, files * (len(files) > 1)),
        Table(known, ["", ""], outcomes * (result.kept is not None)),
        _ranks(result),
        Table(f"{name}: right with more tries, in %", [*sides, OUTCOME_NAMES["choice_only"]], recovery),
        Table(f"{name}: checks, in %", sides, _checks(result, both)),
    ]


def _whole_percent(share: float | None) -> str:
    return number(None if share is None else 100 * share, 0)


def _ranks(result: ProbedModel) -> Table:
    digits = {"first_rank": 1, "first_probability": 2, "parting_rank": 1, "log_probability": 1}
    rows = [
        [OUTCOME_NAMES[group], str(each.total)]
        + [
            f"{number(getattr(each.dense, key), n)} → {number(getattr(each.pruned, key), n)}"
            for key, n in digits.items()
        ]
        for group, each in result.ranks.items()
    ]
    warning = " (here the first token says little)" if result.first_token_uninformative else ""
    columns = ["", "questions", "first token's rank", "its probability", "parting rank", "log-probability"]
    return Table(f"{result.title}: the right answer, original → now, medians{warning}", columns, rows)


def _checks(result: ProbedModel, both: Callable[[str], list[str]]) -> list[list[str]]:
    own = []
    if result.suite != "reasoning":
        own = [
            ["exact match", *both("exact")],
            ["F1", _whole_percent(result.dense.f1), _whole_percent(result.pruned.f1)],
            ["picking what is in the passage", _whole_percent(result.shortcut), ""],
        ]
    return [
        *own,
        ["picking without the passage", _whole_percent(result.blind.dense), _whole_percent(result.blind.pruned)],
        ["picking at random", _whole_percent(result.chance), ""],
        [f"cut at {result.token_budget} tokens", *both("cut")],
        ["says a wrong option", *both("says_distractor")],
        ["tokens a character (a count)", number(result.tokens_per_character, 2), ""],
        ["questions left out: too long; unanswerable", f"{result.too_long}; {result.unanswerable}", ""],
    ]
