"""Each selection problem against a plain way to the same end."""

import inspect
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn import functional

import prunelab
from prunelab.calibration.batches import Calibration
from prunelab.features import top_of_each
from prunelab.hardware.devices import AdaptiveBatch
from prunelab.progress import SILENT
from prunelab.structure.cuts import Cut, installed, with_cuts
from prunelab.study.problems import ExpertProblem, HeadProblem
from prunelab.study.rank_problems import KVCacheProblem, TokenProblem
from prunelab.tasks.image_evaluator import LabelledImages
from prunelab.tasks.next_token import Windows
from tests import tiny

PROMPT, AFTER = 40, 4


def task_of(model, examples, calibration):
    return SimpleNamespace(
        model=model,
        workspace=SimpleNamespace(progress=SILENT),
        batch=AdaptiveBatch(3, print, ""),
        held_out=examples,
        calibration_images=examples,
        calibration_windows=examples,
        calibration=lambda: calibration,
        window=PROMPT,
    )


def on_images(family):
    model = tiny.image_model(family)
    pixels, labels = tiny.pixels(model, 7), torch.arange(7)
    return task_of(model, LabelledImages(pixels, labels), Calibration(pixels, labels=labels))


def on_text(family, **changes):
    rows = tiny.tokens(5, PROMPT + AFTER + 1)
    model = tiny.language_model(family, **changes)
    tiny.with_random_vectors(model.module)
    return task_of(model, Windows(rows[:, :-1], rows[:, -AFTER:]), Calibration(rows[:, :-1]))


def likelihoods(problem, selection, scorer="magnitude"):
    return problem.score(problem.candidate(selection, scorer), problem.task.held_out).log_likelihood


def plainly(task):
    return task.held_out.scored(task.model).log_likelihood[0]


@pytest.mark.parametrize("make", [lambda: on_images("timm-vit"), lambda: on_images("vit"), lambda: on_text("gpt2")])
def test_zeroed_heads_are_cut_heads(make):
    problem = HeadProblem(task := make())
    selection = top_of_each(problem.scores("random", 1), 0.5)
    with with_cuts(problem.groups, [Cut(torch.as_tensor(each)) for each in selection]):
        expected = plainly(task)
    np.testing.assert_allclose(likelihoods(problem, selection), expected, atol=1e-4)
    assert np.abs(expected - plainly(task)).max() > 1e-2


def test_a_heads_taylor_score_is_the_slope_of_each_examples_loss():
    problem = HeadProblem(task := on_images("timm-vit"))
    task.model.module.double()
    first, slopes = problem.groups[0], []
    for head in range(first.width):
        losses = []
        for change in (1e-2, -1e-2):
            scale = torch.ones(first.width, first.layout.size, dtype=torch.double).index_fill(
                0, torch.tensor(head), 1 + change
            )
            with first.consumer.register_forward_pre_hook(lambda _, args, scale=scale: args[0] * scale.flatten()):
                losses.append(plainly(task))
        slopes.append(np.abs(losses[0] - losses[1]).sum() / 2e-2)
    np.testing.assert_allclose(problem.scores("taylor")[0], slopes, rtol=1e-2)


@pytest.mark.parametrize("family", ["timm-vit", "timm-deit", "vit", "dinov2"])
@pytest.mark.parametrize("scorer", ["magnitude", "attention"])
def test_tokens_are_dropped_by_their_rank_in_each_image(family, scorer):
    problem, ranks, seen = TokenProblem(task := on_images(family)), np.array([0, 3, 4, 11, 15]), {}
    block, prefix = task.model.image_blocks[0], 2 if "deit" in family else 1

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is functional.scaled_dot_product_attention:
                identity = torch.eye(args[1].shape[2]).expand(*args[1].shape[:2], -1, -1)
                seen.setdefault("attention", func(*args[:2], identity)[:, :, 0].mean(1))
            return func(*args, **(kwargs or {}))

    def drop(module, args, hidden):
        scores = (seen | {"magnitude": hidden.norm(dim=-1)})[scorer][:, prefix:]
        kept = [sorted(prefix + each.argsort()[ranks]) for each in scores]
        return torch.stack([row[[*range(prefix), *map(int, own)]] for row, own in zip(hidden, kept, strict=True)])

    with Watch(), block.register_forward_hook(drop):
        expected = plainly(task)
    np.testing.assert_allclose(likelihoods(problem, [ranks], scorer), expected, atol=1e-4)
    np.testing.assert_allclose(problem.score_original(task.held_out).log_likelihood, plainly(task), atol=1e-4)


@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2"])
@pytest.mark.parametrize("scorer", ["magnitude", "attention", "recent"])
def test_the_cache_against_transformers_own_with_those_positions_taken_out(family, scorer):
    problem, ranks = KVCacheProblem(task := on_text(family)), np.array([1, 5, 6, 20, 33, 38, 39])
    module, windows = task.model.module, task.held_out
    found = likelihoods(problem, [ranks, ranks[::-1] - 1], scorer)
    module.set_attn_implementation("eager")
    prompt = module(windows.tokens[:, :PROMPT], use_cache=True, output_attentions=True)
    for layer, weights, kept in zip(prompt.past_key_values.layers, prompt.attentions, [ranks, ranks - 1], strict=True):
        drawn = weights[:, :, -32:].unflatten(1, (layer.keys.shape[1], -1)).mean(2)
        scores = {
            "magnitude": -layer.keys.norm(dim=-1),
            "attention": drawn.sum(2) / (drawn > 0).sum(2),
            "recent": torch.tensor([*range(100, 104), *range(4, PROMPT)]).expand(layer.keys.shape[:3]),
        }
        places = scores[scorer].argsort(stable=True)[..., kept, None]
        layer.keys, layer.values = layer.keys.take_along_dim(places, 2), layer.values.take_along_dim(places, 2)
    positions = torch.arange(PROMPT, PROMPT + AFTER)[None]
    name = "cache" if "cache" in inspect.signature(module.forward).parameters else "past_key_values"  # by release
    logits = module(windows.tokens[:, PROMPT:], position_ids=positions, **{name: prompt.past_key_values}).logits
    expected = -functional.cross_entropy(logits.flatten(0, 1), windows.labels.flatten(), reduction="none")
    np.testing.assert_allclose(found, expected, atol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("family", "is_normalised"), [("qwen3", True), ("llama", False)])
def test_keys_of_one_length_are_noted(family, is_normalised, dtype):
    task, notes = on_text(family), []
    task.model = tiny.language_model(family)  # whose norms are still all ones
    task.model.module.to(dtype)
    task.workspace.progress = SimpleNamespace(note=notes.append, check_stop=lambda: None)
    KVCacheProblem(task)
    assert ["same length" in note for note in notes] == [True] * is_normalised


@pytest.mark.parametrize(("family", "cause"), [("mistral", "see only 6 tokens"), ("bloom", "plain"), ("lfm2", "plain")])
def test_a_cache_that_is_not_plain_is_refused(family, cause):
    with pytest.raises(prunelab.InputError, match=cause):
        KVCacheProblem(on_text(family))


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("qwen3_moe", {"num_experts": 6}),
        ("granitemoe", {"num_local_experts": 6}),
        ("gpt_oss", {"num_local_experts": 6}),
    ],
)
def test_routing_among_some_experts_is_removing_the_others(family, sizes):
    problem = ExpertProblem(task := on_text(family, num_experts_per_tok=2, **sizes))
    selection = top_of_each(problem.scores("random"), 0.5)
    pairs = zip(problem.moe_layers, selection, strict=True)
    with installed([each for mixture, kept in pairs for each in mixture.without_experts(torch.as_tensor(kept))]):
        expected = plainly(task)
    np.testing.assert_allclose(likelihoods(problem, selection), expected, atol=1e-4)
    assert (problem.min_units, np.abs(expected - plainly(task)).max() > 1e-2) == (2, True)


def test_the_experts_scores_against_their_definitions():
    problem, given = ExpertProblem(task := on_text("qwen3_moe")), []
    experts = problem.moe_layers[0].consumer
    with experts.register_forward_pre_hook(lambda _, args: given.append(args)):
        plainly(task)
    x, choices, gates = given[0]
    alone = [experts(x, choices, gates * (choices == each)).norm(dim=1) for each in range(4)]
    counts = [int((choices == each).sum()) for each in range(4)]
    expected = {
        "magnitude": torch.cat([experts.gate_up_proj.flatten(1), experts.down_proj.flatten(1)], 1).norm(dim=1),
        "frequency": counts,
        "reap": [each.sum() / count for each, count in zip(alone, counts, strict=True)],
    }
    for name, scores in expected.items():
        np.testing.assert_allclose(problem.scores(name)[0], scores, rtol=1e-4)
