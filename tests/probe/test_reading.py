import gc
from collections import Counter
from functools import partial
from itertools import chain

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

from prunelab import RunError
from prunelab.data.questions.probe import load_sources
from prunelab.data.questions.reading import Question
from prunelab.evaluate.backend import Decoding
from prunelab.evaluate.prompts import Prompter
from prunelab.evaluate.questions.items import Item, make_items
from prunelab.probe.backends import cache
from prunelab.probe.backends.cache import ExactShapes, FixedShapes, TreeCache
from prunelab.probe.backends.decoding import decode
from prunelab.probe.backends.in_process import InProcess
from prunelab.probe.backends.readers import BranchingReader, PlainReader, reader_for
from prunelab.probe.backends.tree import Node
from prunelab.probe.suites.questions import QuestionRunner
from prunelab.specs.probing import Prompts
from tests import tiny

ITEMS = make_items(load_sources(["builtin"]).questions[0], 12, 0)[3:]
UNBRANCHABLE = ("bloom", "lfm2")
# Small, so that these short prompts take several passes and calls, and fill their rows.
SHAPES = {
    "exact": ExactShapes(16, 5),
    "fixed": FixedShapes(call_slots=128, min_slots=32, prompt_columns=8, pass_tokens=16),
}


def decoded(reader, groups, stops, decoding, seeds):
    roots = [Node(group=number) for number in range(len(groups))]
    starts = [root.extended(prompt) for root, group in zip(roots, groups, strict=True) for prompt in group]
    after = {
        node: row for nodes, logits in reader.read(starts, starts) for node, row in zip(nodes, logits, strict=True)
    }
    logits = torch.stack([after[start] for start in starts])
    return decode(reader, logits, frozenset(stops), decoding, dict.fromkeys(range(len(starts)), seeds))


def asker_for(model, reader=None, wording=None, per_token=True, **decoding):
    return QuestionRunner(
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
@pytest.mark.parametrize("shapes", SHAPES)
def test_greedy_and_beam_outputs_equal_generate(family, shapes):
    model, prompts = tiny.language_model(family), tiny.tokens(5, 20).tolist()
    groups = [
        [prompts[0] + prompts[1][:5], prompts[0] + prompts[2][:9]],
        [prompts[0][:7] + prompts[3]],
        [[*prompts[0][:7], 5, 6]],
    ]
    reader = PlainReader(model.module) if family in UNBRANCHABLE else BranchingReader(model.module, SHAPES[shapes])
    stops = list(range(2, 600, 4))  # many, so that beams end at different lengths
    outputs = decoded(reader, groups, stops, Decoding(8, beams=4), [])
    options = {"max_new_tokens": 8, "eos_token_id": stops, "do_sample": False}
    for prompt, greedy, beams in zip(chain(*groups), outputs.greedy, outputs.beams, strict=True):
        generate = partial(model.module.generate, torch.tensor([prompt]), **options)
        assert greedy == generate()[0, len(prompt) :].tolist()
        expected = generate(num_beams=4, num_return_sequences=4)[:, len(prompt) :].tolist()
        assert beams == [row[: len(mine)] for row, mine in zip(expected, beams, strict=True)]
        assert all(len(mine) == 8 or mine[-1] in stops for mine in beams)


@pytest.mark.slow
@pytest.mark.parametrize("shapes", SHAPES)
@pytest.mark.parametrize("seed", range(3))
def test_compacting_the_cache_changes_no_output(shapes, seed, monkeypatch):
    model, rng, compactions = tiny.language_model("gemma3_text"), np.random.default_rng(seed), []
    compacted = TreeCache.compacted
    monkeypatch.setattr(TreeCache, "compacted", lambda *args: compactions.append(1) or compacted(*args))
    passages = [[1, 4, *rng.integers(3, 600, rng.integers(1, 20)).tolist()] for _ in range(3)]
    groups = [[each + rng.integers(3, 600, 3).tolist() for _ in range(rng.integers(1, 3))] for each in passages]
    work = (groups, range(2, 600, 20), Decoding(20, beams=2, samples=9), list(range(9)))
    assert decoded(BranchingReader(model.module, SHAPES[shapes]), *work) == decoded(PlainReader(model.module), *work)
    assert compactions


@pytest.mark.parametrize("seed", range(3))
def test_neighbours_share_calls_of_attention_on_a_cpu_and_finished_ones_leave_no_gap(seed, monkeypatch):
    model, rng, rows = tiny.language_model(), np.random.default_rng(seed), []
    kernel = cache._kernel
    monkeypatch.setattr(cache, "_kernel", lambda *args: rows.append(len(args[2])) or kernel(*args))
    groups = [[rng.integers(3, 600, length).tolist()] for length in sorted(rng.integers(2, 30, 12))]
    work = (groups, range(2, 600, 15), Decoding(40), [])
    reader = BranchingReader(model.module, ExactShapes(call_padding=8))
    assert decoded(reader, *work) == decoded(PlainReader(model.module), *work)
    assert 1 < max(rows) < len(groups)
    assert reader.cache.rows < len(groups)


@pytest.mark.parametrize("shapes", [*SHAPES, None])
def test_a_batch_leaves_nothing_for_the_garbage_collector(shapes):
    model = tiny.language_model()
    reader = BranchingReader(model.module, SHAPES[shapes]) if shapes else PlainReader(model.module)
    asker = asker_for(model, reader, beams=2, samples=2)

    def batch():
        asker.ask(ITEMS[:1], [None])
        asker.backend.teacher_force(asker.backend.generate_reference(tiny.tokens(2, 8).tolist(), 3), 3)

    batch()  # The libraries leave some cycles on their first use.
    gc.collect()
    gc.disable()
    try:
        batch()
        assert gc.collect() == 0
    finally:
        gc.enable()


def test_a_long_path_is_freed_with_its_last_node_and_can_be_made_again():
    root = Node()
    end = root.extended(range(50_000))
    assert root.extended(range(50_000)) is end
    del end
    assert root.children[0]() is None
    assert root.extended([0, 1]).tokens() == [0, 1]


def test_a_cache_too_large_to_map_counts_as_a_lack_of_memory():
    with pytest.raises(MemoryError):
        ExactShapes().zeros(torch.empty(0), (1 << 30, 1 << 30))


def test_samples_follow_the_nucleus():
    model, prompt = tiny.language_model(), [1, 7, 8, 9]
    model.module.model.norm.weight *= 4
    outputs = decoded(reader_for(model.module), [[prompt]], [], Decoding(1, samples=3000, top_p=0.8), list(range(3000)))
    probabilities, tokens = model.logits(torch.tensor([prompt]))[0, -1].double().softmax(0).sort(descending=True)
    size, counts = int((probabilities.cumsum(0) < 0.8).sum()) + 1, Counter(path[0] for path in outputs.samples[0])
    assert set(counts) == set(tokens[:size].tolist())
    expected = 3000 * probabilities[:size] / probabilities[:size].sum()
    assert chisquare([counts[each] for each in tokens[:size].tolist()], expected).pvalue > 0.01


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
    records = asker_for(model, BranchingReader(model.module, ExactShapes())).ask(ITEMS)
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
