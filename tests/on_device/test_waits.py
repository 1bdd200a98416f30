"""How often the host waits for the second device, and how many shapes attention takes."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch

import prunelab
from prunelab.data.questions.probe import load_sources
from prunelab.evaluate.backend import Decoding
from prunelab.evaluate.prompts import Prompter
from prunelab.evaluate.questions.items import make_items
from prunelab.probe.backends.cache import FixedShapes
from prunelab.probe.backends.in_process import InProcess
from prunelab.probe.backends.readers import BranchingReader
from prunelab.probe.suites.questions import QuestionRunner
from prunelab.solvers.sparsegpt import sparsegpt
from prunelab.solvers.subset import SubsetRegression
from prunelab.solvers.sweep import factorise
from prunelab.specs.probing import Prompts
from prunelab.study.search import Race
from prunelab.tasks.image_evaluator import ChannelEvaluator
from tests import tiny
from tests.on_device.device import DEVICE
from tests.on_device.shapes import measured


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_a_decoding_pass_waits_once_and_a_pass_of_prompts_never(family, card, monkeypatch):
    model = tiny.language_model(family)
    model.module.to(DEVICE)
    reader, passes = BranchingReader(model.module, FixedShapes(call_slots=1024, min_slots=256)), []
    forward = reader._forward

    def counted(tokens, keep=None):
        passes.append(
            {"decodes": keep is None, "waits": card.waits.total(), "uploads": card.uploads, "cache": reader.cache}
        )
        return forward(tokens, keep)

    monkeypatch.setattr(reader, "_forward", counted)
    asker = QuestionRunner(
        InProcess(model, reader), Prompter(model.tokenizer, Prompts()), Decoding(12, beams=3, samples=4)
    )
    items = make_items(load_sources(["builtin"]).questions[0], 6, 0)
    # One passage for all of them makes a row that fills up while they are decoded.
    questions = [replace(item.question, passage=items[0].question.passage) for item in items]
    queries = [asker.query(replace(item, question=each)) for item, each in zip(items, questions, strict=True)]
    asker.backend.answer(queries, asker.prompter, asker.decoding)
    assert sum(each["decodes"] for each in passes) == 11
    for before, after in pairwise(passes):
        assert after["waits"] - before["waits"] == after["decodes"]
        if before["decodes"] and before["cache"] is after["cache"]:
            assert after["uploads"] == before["uploads"]
    assert passes[0]["cache"] is not passes[-1]["cache"]  # so a compaction was among them


def test_free_replies_wait_once_a_token_and_a_few_times_a_batch(card):
    dense, other = (tiny.language_model(seed=seed) for seed in (0, 1))
    backends = [
        InProcess(each, BranchingReader(each.module.to(DEVICE), FixedShapes(1024, 256))) for each in (dense, other)
    ]
    prompts, counts = tiny.tokens(6).tolist(), []
    for budget in (4, 12):
        before = card.waits.total()
        backends[1].teacher_force(backends[0].generate_reference(prompts, budget), budget)
        counts.append(card.waits.total() - before)
    assert counts[1] - counts[0] == 2 * (12 - 4)


def test_the_papers_preset_takes_few_shapes(real_data, monkeypatch):
    figures = measured(monkeypatch, real_data, limit=12, max_new_tokens=4)
    assert figures["attention shapes"] <= 30
    assert figures["most waits in a pass"] == 1


@pytest.mark.parametrize("seed", range(5))
def test_rows_hold_their_groups_with_little_to_spare(seed):
    needs = np.random.default_rng(seed).lognormal(6, 0.6, 96).astype(int)
    placed = FixedShapes().place(needs)
    assert np.bincount(placed.row, needs).max() <= placed.slots
    assert needs.sum() > 0.85 * placed.rows * placed.slots


@pytest.mark.parametrize("taps", [1, 3])
def test_choosing_channels_does_not_wait(taps, card):
    x = torch.randn(2000, 200 * taps + 8, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    table = x[:, :-8].T @ x
    ours, expected = SubsetRegression(table.to(DEVICE), taps), SubsetRegression(table.clone(), taps)
    card.reset()
    order, _ = ours.grow(100)
    assert card.waits.total() == 0
    kept = ours.swapped()
    assert card.waits.total() <= 7  # after each round of swaps, and for the result
    assert (order.tolist(), kept.tolist()) == (expected.grow(100)[0].tolist(), expected.swapped().tolist())


def test_sparsegpts_waits_do_not_grow_with_the_columns(card):
    def waits(columns):
        weight, x = torch.randn(8, columns).to(DEVICE), torch.randn(2 * columns, columns).to(DEVICE)
        card.reset()
        sparsegpt([weight], factorise(x.T @ x, 0.01, "layer"), 0.5, None)
        return card.waits.total()

    assert waits(128) == waits(640) <= 3


@pytest.mark.parametrize("racing", [True, False])
@pytest.mark.parametrize("repair", ["none", "least-squares"])
def test_the_search_scores_several_candidates_for_each_wait(racing, repair, study_spec, card, monkeypatch):
    costs, score, launches, waits = Race.costs, ChannelEvaluator._score_batch, [], []

    def watched_costs(self, selections):
        self.to_candidate(selections[0])  # the moments are gathered once, for the first
        before, earlier = card.waits.total(), len(launches)
        with monkeypatch.context() as inside:
            inside.setattr(ChannelEvaluator, "_score_batch", lambda *args: launches.append(args[1]) or score(*args))
            result = costs(self, selections)
        waits.append((card.waits.total() - before, len(launches) - earlier))
        return result

    monkeypatch.setattr(Race, "costs", watched_costs)
    settings = {"features": "A5", "seeds": 1, "population": 8, "iterations": 1, "racing": racing, "repair": repair}
    prunelab.run(study_spec | settings, device="auto", dtype="float32")
    assert max(launches) >= 6
    assert all(count == launched for count, launched in waits[1:])
