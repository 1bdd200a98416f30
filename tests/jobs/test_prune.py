import asyncio
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

import prunelab
from prunelab import InputError
from prunelab.cli.app import app
from prunelab.data.images.loading import load_images
from prunelab.jobs.inspection import inspect_model
from prunelab.models.kinds.image import wrap_image_model
from prunelab.report.runs import outline_of
from prunelab.results.prune import TrialCell
from prunelab.runs.destination import Destination
from prunelab.specs.steps import ChannelsSpec
from prunelab.study.auto import AutoSearch
from prunelab.tasks.image import ImageTask
from tests import kinds, tiny
from tests.jobs.reports import assert_warnings_lead_the_report
from tests.processes import events, resume_here


def test_the_export_opens_with_stock_transformers_tied_and_in_its_own_dtype(prune_spec):
    model = tiny.language_model()
    model.module.bfloat16()
    model.save(Path("dense"))
    result = prunelab.run(
        prune_spec, model="dense", pattern="2:4", out="out", perplexity="builtin", perplexity_windows=2
    )
    loaded, tokenizer = AutoModelForCausalLM.from_pretrained("out"), AutoTokenizer.from_pretrained("out")
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert torch.equal(loaded.lm_head.weight, model.module.lm_head.weight)
    assert "lm_head.weight" not in load_file("out/model.safetensors")
    assert ((loaded.model.layers[1].mlp.down_proj.weight.view(-1, 4) == 0).sum(1) == 2).all()
    assert (result["sparsity"], loaded.dtype, tokenizer.chat_template) == (0.5, torch.bfloat16, tiny.TEMPLATE)
    assert result["pruned"]["bytes"] == result["dense"]["bytes"]
    assert "saves no bytes or time" in outline_of(prunelab.open_run().typed_result()).headline
    assert Path("out/model.safetensors").stat().st_mode == Path("out/config.json").stat().st_mode
    assert 'pattern = "2:4"' in Path("out/README.md").read_text()
    again = prunelab.run(prune_spec, model="out", sparsity=0, perplexity="builtin", perplexity_windows=2)
    assert again["dense"]["perplexity"] == pytest.approx(result["pruned"]["perplexity"], rel=1e-5)


def test_a_mixture_of_experts_exports_and_names_its_router(prune_spec):
    tiny.language_model("qwen3_moe").save(Path("moe"))
    result = prunelab.run(prune_spec, model="moe", out="out")
    assert (result["sparsity"], result["notes"][0]) == (0.5, "Left dense: model.layers.*.mlp.gate: an expert router.")
    assert (
        AutoModelForCausalLM.from_pretrained("out").model.layers[0].mlp.experts.down_proj == 0
    ).float().mean() == 0.5


def test_sparsity_over_blocks_and_skipped_layers_are_measured(prune_spec):
    listed = prunelab.run(prune_spec, sparsity=None, block_sparsity="0,0.25,0.5,0.75", method="magnitude")
    assert (listed["sparsity"], listed["blocks"][0]["error"]) == (0.375, 0)
    assert prunelab.run(prune_spec, skip="self_attn")["sparsity"] == pytest.approx(1 / 3)
    owl = prunelab.run(prune_spec, allocation="owl")
    assert (owl["sparsity"], len({each["sparsity"] for each in owl["blocks"]}) > 1) == (
        pytest.approx(0.5, abs=1e-3),
        True,
    )


ANSWERS = {
    "method": "auto",
    "calibration": "answers",
    "calibration_questions": "builtin",
    "window": 1024,
    "calibration_samples": 2,
}


@pytest.mark.slow
def test_each_option_of_auto_does_its_work(prune_spec):
    options = {
        "auto": {},
        "plain": {"refit": False},
        "sparsegpt": {"method": "sparsegpt", "calibration": "answers"},
        "distilled": {"distil_epochs": 2},
        "searched": {"allocation": "search"},
    }
    results = {
        name: prunelab.run(prune_spec | ANSWERS | changes, calibration_samples=5, out=name)
        for name, changes in options.items()
    }
    auto, plain, sparsegpt, distilled, searched = (
        load_file(f"{name}/model.safetensors")["model.layers.3.mlp.down_proj.weight"] for name in options
    )
    assert all(each["sparsity"] == pytest.approx(0.5, abs=2e-3) for each in results.values())
    assert torch.equal(plain, sparsegpt)
    assert not torch.equal(auto == 0, plain == 0)
    assert torch.equal(auto == 0, distilled == 0)
    assert not torch.equal(auto, distilled)
    assert len({block["sparsity"] for block in results["searched"]["blocks"]}) > 1
    assert (searched == 0).float().mean() == pytest.approx(results["searched"]["blocks"][3]["sparsity"], abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("allocation", ["owl", "search"])
def test_the_allocation_does_not_depend_on_the_batch_size(prune_spec, allocation):
    spec = prune_spec | ANSWERS | {"allocation": allocation, "calibration_samples": 4}
    alone, padded = ([each["sparsity"] for each in prunelab.run(spec, batch_size=size)["blocks"]] for size in (1, 4))
    assert (alone, len(set(alone)) > 1) == (padded, True)


@pytest.mark.parametrize("changes", [{}, {"structure": "channels", "method": "reconstruct", "calibration": "answers"}])
def test_passages_that_calibrated_a_model_are_never_probed(prune_spec, probe_spec, changes):
    settings = ANSWERS | changes
    assert prunelab.run(prune_spec | settings, out="out")["sparsity"] == pytest.approx(0.5, abs=2e-3)
    probed = prunelab.run(
        probe_spec, method=[], sparsity=[], pruned="out", limit=None, recovery=False, max_new_tokens=1
    )
    assert (probed["results"][0]["items"], "4 questions are left out" in probed["notes"][0]) == (56, True)


@pytest.mark.parametrize(("method", "repair"), [("reconstruct", None), ("taylor", "least-squares")])
def test_a_language_models_channels(prune_spec, method, repair):
    result = prunelab.run(prune_spec, structure="channels", method=method, repair=repair, out="out")
    loaded = AutoModelForCausalLM.from_pretrained("out")
    assert (loaded.config.intermediate_size, loaded.num_parameters()) == (32, result["pruned"]["parameters"])
    assert result["dense"]["flops"] - result["pruned"]["flops"] == 4 * 2 * 3 * 32 * 32


@pytest.fixture
def image_spec(vit):
    return {
        "kind": "prune",
        "model": vit,
        "data": "digits",
        "method": "reconstruct",
        "sparsity": 0.95,
        "calibration_size": 256,
    }


def test_reconstruction_keeps_the_model_usable_and_the_export_is_what_was_measured(image_spec):
    result, plain = prunelab.run(image_spec, out="out", round_to=4), prunelab.run(image_spec, method="magnitude")
    assert result["pruned"]["accuracy"] > max(plain["pruned"]["accuracy"], result["dense"]["accuracy"] - 0.05)
    assert all(width % 4 == 0 for width in result["pruned"]["widths"])
    model, test = wrap_image_model(prunelab.load_pruned("out")), load_images("digits").test
    assert (model.logits(model.preprocess(test.images())).argmax(1).numpy() == test.labels).mean() == result["pruned"][
        "accuracy"
    ]
    assert sum(each.numel() for each in model.module.parameters()) == result["pruned"]["parameters"]
    prunelab.run(image_spec, out="even", widths="uniform")
    assert timm.create_model("local-dir:even", pretrained=True).blocks[0].mlp.fc1.out_features == 13


@pytest.mark.parametrize(("method", "advice"), [("magnitude", ", or --method reconstruct"), ("reconstruct", "")])
def test_a_model_at_chance_is_not_sent_to_the_method_that_made_it(image_spec, method, advice):
    shutil.copytree(image_spec["model"], "blind")
    weights = load_file(Path(image_spec["model"], "model.safetensors"))
    save_file(weights | {"head.weight": torch.zeros_like(weights["head.weight"])}, "blind/model.safetensors")
    warnings = prunelab.run(image_spec, model="blind", method=method)["warnings"]
    assert f"The pruned model is at chance. Try a lower sparsity{advice}." in warnings


def test_auto_takes_a_later_trial_only_if_it_clearly_wins():
    def chosen(lead, noise):
        def trial(name, sparsity):
            is_later = name == "reconstruct, uniform widths"
            probabilities = 0.5 + is_later * (lead + noise * np.resize([1, -1], 100))
            detail = {"probabilities": probabilities.tolist()}
            return TrialCell(trial=name, sparsity=sparsity, proxy_accuracy=0.8, widths=[len(name)], detail=detail)

        search = AutoSearch.__new__(AutoSearch)
        search.spec = ChannelsSpec(method="auto", sparsity=0.5)
        step, choice = search.choose(lambda names, sparsity: [trial(name, sparsity) for name in names])
        assert step.counts == [len(choice.chose)]
        return choice.chose

    assert (chosen(0.01, 0.2), chosen(0.05, 0.2)) == ("V1a", "reconstruct, uniform widths")


@pytest.mark.slow
def test_auto_finds_a_small_model_within_a_drop_and_says_why(image_spec):
    search = {"population": 4, "iterations": 1, "proxy_size": 200, "calibration_size": 128}
    result = prunelab.run(image_spec, method="auto", sparsity=None, max_drop=0.03, **search)
    trials = {trial["trial"]: trial for trial in result["auto"]["trials"]}
    assert (result["method"], result["pruned"]["widths"]) == ("auto", trials[result["auto"]["chose"]]["widths"])
    # It chooses the smallest finished candidate that keeps the accuracy, and has tried smaller ones that may not.
    points = [each["summary"] for each in events(prunelab.open_run(), "cell") if each["summary"].get("role") == "point"]
    holding = [each for each in points if each["most_drop"] <= 0.03 and not each["collapsed"] and not each["is_draft"]]
    chosen = sum(result["pruned"]["widths"])
    assert chosen == min(sum(each["steps"][0]["keep"]) for each in holding)
    assert any(each["most_drop"] > 0.03 and sum(each["steps"][0]["keep"]) < chosen for each in points)
    assert result["sparsity"] > 0.5
    assert (result["drop"]["high"] <= 0.03, result["verdict"], result["met"]) == (True, "met", True)


BRIEF_SEARCH = {"method": "auto", "sparsity": None, "population": 4, "iterations": 1, "calibration_size": 64}


@pytest.mark.slow
@pytest.mark.usefixtures("brief_search")
def test_max_drop_tests_its_final_model_once_on_the_held_out_images(image_spec, monkeypatch):
    sizes, score = [], ImageTask.score_results
    monkeypatch.setattr(
        ImageTask, "score_results", lambda task, *given: sizes.append(task.test_size) or score(task, *given)
    )
    prunelab.run(image_spec | BRIEF_SEARCH, max_drop="30%", proxy_size=40, test_size=20)
    assert (set(sizes[:-1]), sizes[-1]) == ({40}, 20)


@pytest.mark.slow
@pytest.mark.usefixtures("brief_search")
def test_too_few_images_leave_max_drop_undecided_even_in_an_attempt_that_only_publishes(image_spec, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Destination, "publish", lambda *given: 1 / 0)
        with pytest.raises(prunelab.RunError, match="ZeroDivisionError"):
            prunelab.run(image_spec | BRIEF_SEARCH, max_drop=0.01, proxy_size=40, test_size=20, out="out")
    result = resume_here(prunelab.open_run())
    assert (result["verdict"], result["met"]) == ("undecided", False)
    assert result["reason"].startswith("20 held-out images cannot rule out a loss")
    assert "max-drop is undecided" in Path("out/README.md").read_text()
    assert CliRunner().invoke(app, ["attach", "last"]).exit_code == 3
    assert_warnings_lead_the_report(result)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"window": 4096}, "--window 1024"),
        ({"method": "taylor"}, "--structure channels"),
        ({"repair": "mean"}, "does not apply"),
    ],
)
def test_settings_that_do_not_fit_the_model_are_refused(prune_spec, changes, message):
    with pytest.raises(InputError, match=message):
        prunelab.run(prune_spec | changes)


async def test_a_model_in_memory_inside_a_running_event_loop(prune_spec, image_spec):
    assert asyncio.get_running_loop().is_running()
    model, image = tiny.language_model(), tiny.image_model()
    assert prunelab.run(prune_spec, model=model.module, tokenizer=model.tokenizer, out="out")["sparsity"] == 0.5
    assert all(each.all() for each in model.module.model.layers.parameters())
    result = prunelab.run(image_spec, model=image.module, sparsity=0.5, out="small")
    assert (result["sparsity"], [group.width for group in image.groups]) == (0.5, [64] * 3)


@pytest.mark.parametrize("changes", [{}, {"structure": "channels", "method": "reconstruct"}])
def test_a_half_precision_model_in_memory_is_exported_in_its_dtype(prune_spec, changes):
    model = tiny.language_model()
    result = prunelab.run(prune_spec | changes, model=model.module.bfloat16(), tokenizer=model.tokenizer, out="out")
    loaded = AutoModelForCausalLM.from_pretrained("out")
    assert (loaded.dtype, loaded.config.architectures) == (torch.bfloat16, ["LlamaForCausalLM"])
    assert sum(each.nbytes for each in load_file("out/model.safetensors").values()) == result["pruned"]["bytes"]


def test_inspect_needs_no_weights(prune_spec):
    model = tiny.language_model(max_position_embeddings=131072)
    model.module.config.save_pretrained("config-only")
    facts = inspect_model(
        prunelab.load_spec(prune_spec, model="config-only", skip="o_proj", window=None, calibration_samples=128)
    ).model_dump()
    assert (facts["parameters"], facts["window"], facts["mlp_widths"]) == (
        model.module.num_parameters(),
        2048,
        [64, 64],
    )
    assert facts["prunable_parameters"] == 2 * (32 * 32 + 2 * 16 * 32 + 3 * 32 * 64)
    assert facts["memory"]["activations"] == 4 * 128 * 2048 * 32
    assert "o_proj" in facts["left_dense"][1]


def test_labels_that_were_only_found_in_the_folder_are_left_out_if_they_are_not_the_models(vit):
    folder = kinds.data("images", Path("photos"), labelled=False)
    rows = [f"{number}.png,{('cat', 'dog')[number % 2]}" for number in range(40)]
    (folder / "metadata.csv").write_text("\n".join(["file_name,label", *rows]))
    spec = {"kind": "prune", "model": vit, "method": "magnitude", "sparsity": 0.5, "device": "cpu"}
    result = prunelab.run(spec, data=folder)
    assert ("accuracy" in result["pruned"], "agreement" in result["pruned"]) == (False, True)
    assert "The labels in metadata.csv are not this model's classes, and are not used." in result["notes"]
    with pytest.raises(prunelab.InputError, match="Fit it first"):
        prunelab.run(spec, data=folder / "metadata.csv")
