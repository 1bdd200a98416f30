"""A probe in words and tables."""

from collections.abc import Sequence

from prunelab.labels import UNKNOWN_LANGUAGE, in_language, removed
from prunelab.report import text
from prunelab.report.jobs.chat import BOTH_MODELS, before_and_after, right_row, thinking_table, tool_call_table
from prunelab.report.outline import CURVE_FORMATS, Curve, Outline, Table, prose_table
from prunelab.report.text import MISSING, bare_percent, number, percent, rate_with_total, signed_change
from prunelab.results.base import in_points
from prunelab.results.chat import PairedShare
from prunelab.results.probe import DivergedModel, Divergence, ProbedModel, ProbeResult

ModelResult = ProbedModel | DivergedModel
FORMAT_NAMES = {"open": "open generation", "prompted": "generation with options", "choice": "multiple choice"}
OUTCOME_NAMES = {
    "kept": "right in both formats",
    "choice_only": "multiple choice only",
    "open_only": "open generation only",
    "lost": "wrong in both formats",
    "said": "still generated",
    "unsaid": "no longer generated",
    "unpaired": "original chose wrongly",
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
    """Return a probe's outline. Several models or sets get one summary, and their own tables are details."""
    models, gate = result.results, result.gate
    tables = []
    for model in models:
        tables += _question_tables(model) if isinstance(model, ProbedModel) else _prompt_tables(model)
        tables += [thinking_table(model.title, model.thinking)] if model.thinking else []
    warnings, sentences = [], []
    if gate and gate.passed:
        sentences.append("The gate is passed.")
    elif gate:
        warnings.append(f"The gate is {gate.verdict or 'missed'}. {'. '.join(gate.failures)}.")
    if len(models) == 1:
        only = models[0]
        sentences[:0] = [only.verdict, only.thinking.sentence] if only.thinking else [only.verdict]
        return Outline(_headline(only), tables[0], _brief(only), warnings, sentences, details=tables[1:])
    # Long context and tool calls come beside the main data, and get sentences of their own.
    main = [model for model in models if model.suite not in ("context", "tools")] or models
    ranked: Sequence[ModelResult] = [model for model in main if isinstance(model, ProbedModel)] or main
    curve = _accuracy_curve(result.on_questions)
    best, worst = min(ranked, key=_harm), max(ranked, key=_harm)
    others = [
        group
        for suite in ("tools", "context")
        if (group := [each for each in models if each.suite == suite and each not in main])
    ]
    sentences[:0] = [_headline(max(group, key=_harm), names_data=True) for group in others]
    sentences[:0] = [worst.thinking.sentence] if worst.thinking else []
    if best is not worst:
        sentences.insert(0, f"That is the worst. {_headline(best, names_data=_has_several_sets(ranked))}")
    return Outline(
        _headline(worst, names_data=_has_several_sets(ranked)),
        _summary(models),
        brief=f"at worst {_brief(worst)}" if len(ranked) > 1 else _brief(worst),
        warnings=warnings,
        sentences=sentences,
        sweep=curve if len({x for points in curve.series.values() for x in points}) > 2 else None,
        details=[prose_table("Each verdict", [f"{model.title}: {model.verdict}" for model in models]), *tables],
    )


def _has_several_sets(results: Sequence[ModelResult]) -> bool:
    return len({result.data_name for result in results}) > 1


def _harm(result: ModelResult) -> float:
    if isinstance(result, ProbedModel):
        return result.drops["open"].mean
    if result.tool_calls:
        return 1 - (result.tool_calls.same_call.rate or 0)
    divergence = result.divergence
    return 1 - (divergence.same_reply if divergence.same_top is None else divergence.same_top)


def _headline(result: ModelResult, *, names_data: bool = False) -> str:
    is_swept = result.sparsity is not None and result.label == f"{result.method} {result.sparsity:g}"
    model = f"With {removed(result.sparsity or 0)} by {result.method}, the model" if is_swept else result.label
    if isinstance(result, ProbedModel):
        data = f" ({result.data_name})" if names_data and result.data_name != UNKNOWN_LANGUAGE else ""
        right = f"generates the right answer to {result.pruned.open:.1%} of {result.items:,} questions{data}"
        loss = text.loss_in_words(result.drops["open"])
        return f"{model} {right}, and the original to {result.dense.open:.1%}: {loss}."
    if calls := result.tool_calls:
        if not calls.same_call.total:
            return result.verdict
        return f"{model} makes {calls.same_call.count} of the original's {calls.same_call.total} tool calls exactly."
    what = "replies" if result.divergence.same_top is None else "next tokens"
    differs = f"{model} differs from the original in {_harm(result):.1%} of its {what}, on {result.items:,} prompts."
    if not (known := result.right):
        return differs
    shares = f"{known.pruned.rate:.1%} of the {known.dense.total} with a known answer"
    return f"{differs} It gets {shares}, and the original {known.dense.rate:.1%}: {text.loss_in_words(known.drop)}."


def _brief(result: ModelResult) -> str:
    if isinstance(result, ProbedModel):
        return text.without_interval(text.loss_in_words(result.drops["open"]))
    if calls := result.tool_calls:
        return f"{_harm(result):.1%} of tool calls differ" if calls.same_call.total else "no tool call to compare"
    return f"{_harm(result):.1%} of {'replies' if result.divergence.same_top is None else 'tokens'} differ"


def _accuracy_curve(results: Sequence[ProbedModel]) -> Curve:
    points: dict[str, dict[float, float]] = {}
    for result in results:
        method = in_language(result.data_name, result.method, " ") if _has_several_sets(results) else result.method
        for form, name in CURVE_FORMATS.items():
            if result.sparsity is not None and (share := getattr(result.pruned, form)) is not None:
                series = points.setdefault(f"{method} {name}", {0: 100 * getattr(result.dense, form)})
                series[round(100 * result.sparsity, 1)] = 100 * share
    return Curve("Right answers in %", points)


def _summary(results: Sequence[ModelResult]) -> Table:
    is_one_model = len({result.label for result in results}) == 1
    rows = []
    for result in results:
        rows.append([result.data_label, result.label, *_main_figures(result)])
        if is_one_model and isinstance(result, DivergedModel) and (right := result.right_by_source):
            rows += [
                [f"  {name.rpartition(': ')[2]}", "", *_reply_figures(figures, right.get(name))]
                for name, figures in result.by_source.items()
            ]
    if not _has_several_sets(results):
        rows = [row[1:] for row in rows]
    elif is_one_model and any(result.suite in ("context", "tools") for result in results):
        rows = [[name, *figures] for name, _, *figures in rows]
    return Table("Each model beside the original", [""] * len(rows[0]), rows)


def _main_figures(result: ModelResult) -> list[str]:
    if isinstance(result, ProbedModel):
        cells = []
        for form, name in CURVE_FORMATS.items():
            before, now = getattr(result.dense, form), getattr(result.pruned, form)
            cells.append("" if now is None else f"{name} {before:.0%} → {now:.0%}")
        return [*cells, result.finding]
    if calls := result.tool_calls:
        shares = {"same tool": calls.same_tool, "valid": calls.valid, "same call": calls.same_call}
        return [f"{name} {percent(share.rate, 0)}" for name, share in shares.items()]
    return _reply_figures(result.divergence, result.right)


def _reply_figures(divergence: Divergence, right: PairedShare | None) -> list[str]:
    replies = before_and_after("right", right) or f"same reply {divergence.same_reply:.0%}"
    if divergence.same_top is None:
        return ["", replies, ""]
    return [f"same token {divergence.same_top:.0%}", replies, f"KL {_kl(divergence)}"]


def _kl(divergence: Divergence) -> str:
    if divergence.kl is None and divergence.kl_at_least is not None:
        return f"at least {divergence.kl_at_least:.3g}"
    return number(divergence.kl, ".3g")


def _prompt_tables(result: DivergedModel) -> list[Table]:
    divergence = result.divergence

    def estimate(key: str, form: str) -> str:
        value, ends = getattr(divergence, key), divergence.intervals.get(key)
        if value is None or not ends:
            return number(value, form)
        return f"{value:{form}} [{ends[0]:{form}}, {ends[1]:{form}}]"

    unended = f"not ended after {result.token_budget} tokens"
    rows = [
        ["KL divergence, mean", "", _kl(divergence) if divergence.kl is None else estimate("kl", ".3g")],
        ["  at the worst 1% of tokens", "", estimate("kl_p99", ".3g")],
        ["same next token", "", estimate("same_top", ".1%")],
        ["same reply", "", estimate("same_reply", ".0%")],
        ["equal tokens before a reply departs, median", "", estimate("first_divergence", ".0f")],
        ["stuck in a loop", percent(divergence.dense_looping, 0), estimate("looping", ".0%")],
        [unended, percent(divergence.dense_unended, 0), estimate("unended", ".0%")],
    ]
    rows += [right_row(result.right)] if result.right else []
    right = result.right_by_source or {}
    files = [
        [name, str(file.prompts), _kl(file), percent(file.same_top), percent(file.same_reply, 0)]
        + ([before_and_after("", right.get(name)).strip()] if right else [])
        for name, file in result.by_source.items()
    ]
    precision = [
        ["tokens compared", str(divergence.tokens or MISSING)],
        ["error of the mean KL from storing, at most", number(divergence.kl_error, ".1g")],
        ["the original's probability that the server did not list", percent(divergence.unseen, 2)],
    ]
    return [
        *([tool_call_table(result.title, result.tool_calls)] if result.tool_calls else []),
        Table(f"{result.title}: beside the original", BOTH_MODELS, rows),
        _by_file(result, ["prompts", "KL", "same next token", "same reply", *(["right"] if right else [])], files),
        Table(f"{result.title}: precision", ["", ""], precision),
    ]


def _by_file(result: ModelResult, columns: list[str], rows: list[list[str]]) -> Table:
    has_areas = isinstance(result, DivergedModel) and result.right_by_source
    part = "depth" if result.suite == "context" else "area" if has_areas else "file"
    return Table(f"{result.title}: by {part}", [part, *columns], rows if len(rows) > 1 else [])


def _question_tables(result: ProbedModel) -> list[Table]:
    title = result.title
    models = result.dense, result.pruned
    accuracy = [
        [name, *(percent(getattr(model, form)) for model in models), signed_change(result.drops.get(form))]
        for form, name in FORMAT_NAMES.items()
    ]
    flips = [[FORMAT_NAMES[form], str(n.right_to_wrong), str(n.wrong_to_right)] for form, n in result.flips.items()]
    files = [
        [name, str(file.items)]
        + [f"{percent(file.dense[form])} → {percent(file.pruned[form])}" for form in CURVE_FORMATS]
        + [signed_change(file.drops["open"])]
        for name, file in result.by_source.items()
    ]
    recovery = [
        [name, *(rate_with_total(getattr(result.recovery, among)[key]) for among in ("dense", "pruned", "choice_only"))]
        for key, name in RECOVERY_NAMES.items()
        if result.recovery
    ]
    return [
        Table(f"{title}: right answers", [*BOTH_MODELS, "change, points"], accuracy),
        Table(f"{title}: answers that changed", ["", "right to wrong", "wrong to right"], flips),
        _by_file(result, ["questions", *CURVE_FORMATS.values(), "change in generation, points"], files),
        Table(f"{title}: of the answers that the original has in both formats, in %", ["", ""], _outcomes(result)),
        _ranks(result),
        Table(f"{title}: right with more tries, in %", [*BOTH_MODELS, OUTCOME_NAMES["choice_only"]], recovery),
        Table(f"{title}: checks, in %", BOTH_MODELS, _checks(result)),
    ]


def _outcomes(result: ProbedModel) -> list[list[str]]:
    if result.kept is None:
        return []
    rows = [
        [OUTCOME_NAMES["kept"], rate_with_total(result.rates["kept"])],
        [f"{OUTCOME_NAMES['choice_only']} (dissociation)", rate_with_total(result.rates["choice_only"])],
        [f"  the same when choosing {result.blind.guessing}", bare_percent(result.guessing_dissociation, 0)],
        *([OUTCOME_NAMES[outcome], rate_with_total(result.rates[outcome])] for outcome in ("open_only", "lost")),
    ]
    if result.demoted is not None:
        rows.append(["answers no longer generated: demoted, erased", f"{result.demoted}, {result.erased}"])
    if result.delta_pr:
        rows.append(["points of the loss that multiple choice hides (Δ_PR)", in_points(result.delta_pr, "")])
    return rows


def _ranks(result: ProbedModel) -> Table:
    forms = {"first_rank": ".1f", "first_probability": ".2f", "parting_rank": ".1f", "log_probability": ".1f"}
    rows = [
        [OUTCOME_NAMES[outcome], str(ranks.total)]
        + [
            " → ".join(number(getattr(model, key), forms[key]) for model in (ranks.dense, ranks.pruned))
            for key in forms
        ]
        for outcome, ranks in result.ranks.items()
    ]
    warning = " (here the first token says little)" if result.first_token_uninformative else ""
    columns = ["", "questions", "first token's rank", "its probability", "parting rank", "log-probability"]
    return Table(f"{result.title}: the right answer, original → now, medians{warning}", columns, rows)


def _checks(result: ProbedModel) -> list[list[str]]:
    def rates(key: str) -> list[str]:
        return [rate_with_total(model.rates.get(key)) for model in (result.dense, result.pruned)]

    of_short_answers = [
        ["exact match", *rates("exact")],
        ["F1", bare_percent(result.dense.f1, 0), bare_percent(result.pruned.f1, 0)],
        ["choosing what is in the passage", bare_percent(result.shortcut, 0), ""],
    ]
    rows = [
        ["choosing without the passage", bare_percent(result.blind.dense, 0), bare_percent(result.blind.pruned, 0)],
        ["choosing at random", bare_percent(result.chance, 0), ""],
        [f"cut at {result.token_budget} tokens", *rates("cut")],
        ["generates a wrong option", *rates("says_distractor")],
        ["tokens a character (a count)", number(result.tokens_per_character, ".2f"), ""],
        ["questions left out: too long; unanswerable", f"{result.too_long}; {result.unanswerable}", ""],
    ]
    return rows if result.suite == "reasoning" else of_short_answers + rows
