from collections import Counter

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

from prunelab import RunError
from prunelab.data.questions import Question, load_questions
from prunelab.probe.backends.base import Decoding
from prunelab.probe.backends.branching import BranchingReader, reader_for
from prunelab.probe.backends.decoding import Beams, Path, decode
from prunelab.probe.backends.in_process import InProcess
from prunelab.probe.backends.tree import PlainReader
from prunelab.probe.prompts import Prompter
from prunelab.probe.suites.items import Item, make_items
from prunelab.probe.suites.short_answers import Asker
from prunelab.specs.jobs import Prompts
from tests import tiny

ITEMS = make_items(load_questions(["builtin"])[0], 12, 0)[3:]
UNBRANCHABLE = ("bloom", "lfm2")


def asker_for(model, reader=None, wording=None, per_token=True, **decoding):
    return Asker(
        InProcess(model, reader), Prompter(model.tokenizer, wording or Prompts()), Decoding(5, **decoding), per_token
    )


def plain_log_probs(model, tokens, start):
    rows = model.logits(torch.tensor([tokens]))[0].log_softmax(-1)[start - 1 : -1]
    return rows, rows.gather(1, torch.tensor(tokens[start:])[:, None])[:, 0]


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_scores_and_ranks_equal_a_plain_forward_pass(family):
    model = tiny.language_model(family)
    asker = asker_for(model)
    assert isinstance(asker.backend.reader, BranchingReader) == (family not in UNBRANCHABLE)
    for item, record in zip(ITEMS[:4], asker.ask(ITEMS[:4]), strict=True):
        start = len(asker.prompter.encode([record.prompt])[0])
        scored = [
            plain_log_probs(model, each, start)
            for each in asker.prompter.encode([record.prompt + o for o in item.options])
        ]
        assert record.choice.sums == pytest.approx([float(own.sum()) for _, own in scored], abs=1e-3)
        assert record.choice.right == (np.argmax([own.mean() for _, own in scored]) == item.gold)
        rows, own = scored[item.gold]
        ranks = (rows >= own[:, None]).sum(1)
        assert (record.gold.first_rank, record.gold.worst_rank) == (ranks[0], ranks.max())


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("pads", [False, True], ids=["bands", "padded as on a GPU"])
def test_greedy_and_beam_outputs_equal_generate(family, pads):
    model, prompts = tiny.language_model(family), tiny.tokens(5, 20).tolist()
    groups = [
        [prompts[0] + prompts[1][:5], prompts[0] + prompts[2][:9]],
        [prompts[0][:7] + prompts[3]],
        [[*prompts[0][:7], 5, 6]],
    ]
    reader, stops = reader_for(model.module), list(range(2, 600, 4))  # many, so that beams end at different lengths
    reader.pads, reader.pass_tokens = pads, 16
    reader.begin(groups)
    starts = [reader.node(row, prompt) for row, group in enumerate(groups) for prompt in group]
    paths, searches = [Path(start) for start in starts], [Beams(start, 4) for start in starts]
    decode(reader, paths, searches, frozenset(stops), 8)
    for start, path, search in zip(starts, paths, searches, strict=True):
        prompt, options = (
            torch.tensor([start.tokens()]),
            {"max_new_tokens": 8, "eos_token_id": stops, "do_sample": False},
        )
        assert path.tokens == model.module.generate(prompt, **options)[0, prompt.shape[1] :].tolist()
        beams = model.module.generate(prompt, num_beams=4, num_return_sequences=4, **options)[
            :, prompt.shape[1] :
        ].tolist()
        assert search.outputs == [row[: len(mine)] for row, mine in zip(beams, search.outputs, strict=True)]
        assert all(len(mine) == 8 or mine[-1] in stops for mine in search.outputs)


def test_samples_follow_the_nucleus():
    model = tiny.language_model()
    model.module.model.norm.weight *= 4
    reader, prompt = reader_for(model.module), [1, 7, 8, 9]
    reader.begin([[prompt]])
    paths = [Path(reader.node(0, prompt), np.random.default_rng(seed)) for seed in range(3000)]
    decode(reader, paths, [], frozenset(), 1, top_p=0.8)
    probabilities, tokens = model.logits(torch.tensor([prompt]))[0, -1].double().softmax(0).sort(descending=True)
    size, counts = int((probabilities.cumsum(0) < 0.8).sum()) + 1, Counter(path.tokens[0] for path in paths)
    assert set(counts) == set(tokens[:size].tolist())
    assert (
        chisquare(
            [counts[each] for each in tokens[:size].tolist()], 3000 * probabilities[:size] / probabilities[:size].sum()
        ).pvalue
        > 0.01
    )


def test_records_depend_on_neither_batch_size_nor_reader_and_passages_are_read_once():
    model, examples = tiny.language_model("gemma3_text"), [ITEMS[-1].question] * 4
    together, plain = (
        asker_for(model, beams=3, samples=3),
        asker_for(model, PlainReader(model.module), beams=3, samples=3),
    )

    def texts(records):
        return [(each.open, each.prompted, each.recovery, each.choice.right) for each in records]

    expected = texts(together.ask(ITEMS[:4], examples))
    read = together.backend.reader.tokens_read
    assert (
        texts([together.ask([item], examples[:1])[0] for item in ITEMS[:4]])
        == expected
        == texts(plain.ask(ITEMS[:4], examples))
    )
    assert 3 * read < plain.backend.reader.tokens_read


def test_a_token_that_spans_the_join_is_scored_from_before_it():
    model = tiny.language_model()
    asker = asker_for(model, wording=Prompts(reply="It is "), per_token=False)
    item = Item(Question("1", "", "What?", ("the water",)), ("the water", "野马", "a", "1874"), 0)
    (record,) = asker.ask([item])
    prompt, *wholes = asker.prompter.encode([record.prompt + each for each in ("", *item.options)])
    assert wholes[0][: len(prompt)] != prompt
    assert record.choice.scores == pytest.approx(
        [float(plain_log_probs(model, each, len(prompt) - 1)[1].sum()) for each in wholes], abs=1e-3
    )


def test_a_tie_is_not_a_win_and_nan_is_an_error():
    model = tiny.language_model()
    model.module.model.norm.weight.zero_()
    records = asker_for(model, BranchingReader(model.module)).ask(ITEMS)
    assert not any(record.choice.right or record.gold.first_rank == 1 for record in records)
    model.module.model.norm.weight[0] = torch.nan
    with pytest.raises(RunError, match="not finite"):
        asker_for(model).ask(ITEMS)


@pytest.mark.parametrize("template", [tiny.TEMPLATE, tiny.TEMPLATE.replace("{{ bos_token }}", ""), None])
def test_one_bos_whoever_adds_it(template):
    prompter = Prompter(tiny.tokenizer(template), Prompts())
    (tokens,) = prompter.encode([prompter.text(ITEMS[0].question)])
    assert (tokens[0], tokens.count(1)) == (1, 1)


@pytest.mark.parametrize("ending", ["{% if enable_thinking is not false %}<think>{% endif %}", "<think>\n"])
def test_thinking_is_off(ending):
    text = Prompter(tiny.tokenizer(tiny.TEMPLATE + ending), Prompts()).text(ITEMS[0].question)
    assert text.count("<think>") == text.count("</think>")
