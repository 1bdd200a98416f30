"""`shrink` as its users meet it. What it reports is worked out again from the export."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode
from typer.testing import CliRunner

import prunelab
from prunelab.cli.app import app
from prunelab.data.images.loading import load_images
from prunelab.errors import InputError
from prunelab.exports import in_torch
from prunelab.jobs.fetch import fetch
from prunelab.models.kinds.image import load_image_model
from prunelab.models.source import locate
from prunelab.report.formats import write_report
from prunelab.report.runs import outline_of
from prunelab.report.text import as_markdown
from prunelab.results.prune import Speed
from prunelab.seen_data import with_seen_data
from prunelab.shrink.measure import ModelBuilder
from prunelab.structure.flops import flops
from tests import kinds, tiny
from tests.gguf_files import needs_llama_cpp
from tests.jobs.reports import paragraphs_of
from tests.processes import events, resume_here

SMALL = {"kind": "shrink", "device": "cpu", "calibration_size": 64, "iterations": 0}
pytestmark = pytest.mark.usefixtures("brief_search")


@pytest.fixture
def digits(vit):
    return SMALL | {"model": vit, "data": "digits", "test_size": 200, "proxy_size": 100, "use": "channels"}


def stages(result):
    return {each["stage"] for each in events(prunelab.open_run(result["path"]), "progress")}


@pytest.mark.slow
def test_a_budget_of_flops_from_the_search_to_the_page_and_to_another_point(digits):
    settings = {"use": [], "flops": "40%", "iterations": 1, "distil_epochs": 1, "out": "small"}
    result = prunelab.run(digits | settings)
    model, test = load_image_model(locate("small")), load_images("digits").test.take(slice(200))
    pixels, module = model.preprocess(test.images()), prunelab.load_pruned("small")
    with torch.no_grad():
        right = (model.logits(pixels).argmax(1).numpy() == test.labels).mean()
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            module(pixels[:1])
    assert (result["met"], result["pruned"]["accuracy"], result["quality"]) == (True, right, right)
    assert counter.get_total_flops() == result["pruned"]["flops"]
    assert 0.37 < result["pruned"]["flops"] / result["dense"]["flops"] <= 0.4
    assert result["pruned"]["bytes"] == sum(each.stat().st_size for each in Path("small").glob("*.safetensors"))
    assert result["drop"]["mean"] < 0.05

    frontier = result["frontier"]
    work = [point["flops"] for point in frontier]
    assert (len(set(work)) >= 5, work) == (True, sorted(work, reverse=True))
    assert frontier[result["chosen"] - 1]["steps"] == result["steps"]
    assert frontier[-1]["quality"] < frontier[0]["quality"]
    widths = [256 * block["channels"] for block in frontier[result["chosen"] - 1]["blocks"] if block]
    assert widths == [group.width for group in model.groups]

    run = prunelab.open_run()
    assert not list(run.path.glob("checkpoints/**/*.safetensors"))
    page, card = write_report(run, form="md")[0].read_text(), Path("small/README.md").read_text()
    headline, points = outline_of(run.typed_result()).headline, round(100 * result["drop"]["mean"], 1)
    assert f"% smaller, {abs(points):.1f} points {'gained' if points < 0 else 'lost'}" in headline
    assert paragraphs_of(result)[len(result["warnings"])] == as_markdown(headline)
    assert as_markdown(headline) in card
    assert (
        page.index(as_markdown(result["export"]["loading"]))
        < page.index("What else the search tried")
        < page.index("What was done")
    )
    assert all(write_report(run, form=form)[0].stat().st_size for form in ("html", "csv"))

    done = CliRunner().invoke(app, ["export", run.id, "--point", str(len(frontier)), "--out", "last", "--json"])
    other = json.loads(done.stdout)
    assert (done.exit_code, other["pruned"]["flops"], len(other["frontier"])) == (0, work[-1], 1)
    assert not stages(other) & {"Ranking the units", "Trying each step alone", "Measuring the frontier"}
    assert other["harmed"][0]["gold"] == other["harmed"][0]["dense"] != other["harmed"][0]["pruned"]
    assert other["classes"][0]["dense"] > other["classes"][0]["pruned"]
    assert "data:image/jpeg" in write_report(prunelab.open_run(other["run"]))[0].read_text()

    spec = {"kind": "prune", "model": digits["model"], "data": "digits", "device": "cpu", "test_size": 200}
    by_hand = prunelab.run(spec, steps=result["steps"], calibration_size=64)["pruned"]
    assert (by_hand["flops"], by_hand["accuracy"]) == (result["pruned"]["flops"], pytest.approx(right, abs=0.03))


@pytest.mark.slow
def test_the_search_never_sees_the_held_out_images_and_says_when_they_are_too_few(vit, digits):
    data = load_images("digits")
    for split, count in (("train", 120), ("test", 24)):
        some = getattr(data, split).take(slice(count))
        for number, (image, label) in enumerate(zip(some.images(), some.labels, strict=True)):
            (folder := Path("photos", split, str(label))).mkdir(parents=True, exist_ok=True)
            image.save(folder / f"{number}.png")
    shutil.copytree("photos", "noise")
    for path in Path("noise/test").rglob("*.png"):
        Image.fromarray(np.random.default_rng(int(path.stem)).integers(0, 255, (8, 8, 3), np.uint8)).save(path)
    first, second = (
        prunelab.run(digits, data=name, max_drop="1%", runs_dir=f"{name}-runs") for name in ("photos", "noise")
    )
    assert first["dense"]["accuracy"] > second["dense"]["accuracy"]
    assert [(each["steps"], each["quality"]) for each in first["frontier"]] == [
        (each["steps"], each["quality"]) for each in second["frontier"]
    ]
    happened = [each.get("text") or each.get("stage") for each in events(prunelab.open_run(first["path"]))]
    (early,) = [place for place, each in enumerate(happened) if "24 held-out images are too few" in str(each)]
    assert early < happened.index("Ranking the units")
    assert (first["verdict"], first["met"], "cannot rule out a loss" in first["reason"]) == ("undecided", False, True)


@pytest.mark.slow
def test_a_stop_loses_only_the_point_in_hand(digits, monkeypatch):
    built, draft = [], ModelBuilder.quick

    def stopping(self, tables):
        built.append(repr(tables))
        if len(built) == 5:
            prunelab.open_run().attempt.request_stop()
        return draft(self, tables)

    monkeypatch.setattr(ModelBuilder, "quick", stopping)
    monkeypatch.setattr("prunelab.jobs.recipes.LARGE_BYTES", 0)
    assert prunelab.run(digits, max_drop="8%")["status"] == "stopped"
    before, result = set(built[2:4]), resume_here(prunelab.open_run())
    assert (before.isdisjoint(built[5:]), built[5]) == (True, built[4])
    chosen = result["frontier"][result["chosen"] - 1]
    assert chosen["drop"]["mean"] < chosen["most_drop"] <= 0.08
    assert (result["met"], chosen["bytes_share"] < 0.6) == (True, True)
    told = [each["text"] for each in events(prunelab.open_run(), "note")]  # the disk matters only while it runs
    assert [any("of disk" in note for note in notes) for notes in (told, result["notes"])] == [True, False]


@pytest.mark.slow
def test_a_speed_is_measured_and_not_inferred(digits, monkeypatch):
    def speeds(dense, pruned, setting, counted):
        """A runtime in which a fifth of the time is fixed, and merging tokens doubles the rest."""
        share = flops(pruned.module, pruned.traced_pass) / flops(dense.module, dense.traced_pass)
        ratio = 1 / (0.2 + 0.8 * share * (1 + ("forward" in vars(pruned.image_blocks[0]))))
        return [Speed(of=counted, dense=1, pruned=ratio, speedup=ratio, low=ratio / 1.02, high=ratio * 1.02)]

    monkeypatch.setattr(in_torch, "speeds", speeds)
    result = prunelab.run(digits, use="channels,heads,tokens", speedup="2x")
    assert (result["met"], 2 <= result["speedup"] <= 2.3) == (True, True)
    assert "tokens" not in [step["step"] for step in result["steps"]]


@pytest.mark.slow
def test_a_budget_that_cannot_be_met_gives_the_nearest_point_and_exit_code_3(digits, monkeypatch):
    result = prunelab.run(digits, size="10kB", out="small")
    assert (result["met"], result["chosen"]) == (False, len(result["frontier"]))
    assert result["reason"].startswith(
        f"The nearest model that the steps can make has {result['pruned']['bytes'] / 1e3:.1f} kB"
    )
    done = CliRunner().invoke(app, ["attach", "last"])
    assert (done.exit_code, "The budget, at most 10 kB, is missed." in done.output) == (3, True)
    assert len(prunelab.load_pruned("small").blocks[0].mlp.fc1.weight) == 8


@pytest.mark.slow
@needs_llama_cpp
def test_prompts_and_a_size_give_a_gguf_file_and_quantising_alone_where_that_is_best(monkeypatch):
    monkeypatch.setattr("prunelab.exports.gguf.GGUFExport.speeds", lambda *given: [])
    tiny.language_model(hidden_size=64, intermediate_size=256).save(Path("model"))
    Path("prompts.txt").write_text("\n".join(kinds.SENTENCES[:24]))
    spec = SMALL | {"model": "model", "data": "prompts.txt", "window": 48, "calibration_size": None}
    result = prunelab.run(spec, size="140kB", use="channels,quantise", out="small.gguf")
    assert 130_000 < Path("small.gguf").stat().st_size == result["pruned"]["bytes"] <= 140_000
    assert (result["met"], result["export"]["checked"]) == (True, True)
    assert [step["step"] for step in result["steps"]] == ["quantise"]
    assert result["summaries"][0].startswith("Quantising alone is best")
    assert (result["measure"], result["quality"]) == ("same next token as the original", result["pruned"]["agreement"])
    calibrated = with_seen_data(json.loads(Path("small.gguf.prunelab.json").read_text()))["calibration_passages"]
    assert result["test_size"] + result["proxy_size"] + len(calibrated) == 24
    assert {each["example"] for each in result["harmed"]} <= set(kinds.SENTENCES)


@pytest.mark.slow
@pytest.mark.parametrize("measure", ["open answers right", "same next token as the original"])
def test_a_language_model_is_judged_by_its_open_answers_if_it_knows_them_and_stays_stock(llama, measure, monkeypatch):
    if measure == "open answers right":  # of which a random model knows none
        monkeypatch.setattr("prunelab.tasks.language_sets.labels_can_show_loss", lambda *given: True)
    monkeypatch.setattr("prunelab.shrink.search.FRONTIER_SIZE", 2)
    spec = SMALL | {"model": llama, "data": "builtin", "calibration_size": None, "test_size": 5, "proxy_size": 5}
    assert {each.role for each in fetch(prunelab.load_spec(spec, size="70%"), {}).fetched} == {
        "model",
        "calibration questions",
    }
    result = prunelab.run(spec, size="70%", use="channels,heads,blocks,vocabulary", calibration_samples=3, out="small")
    module, found = transformers.AutoModelForCausalLM.from_pretrained("small", output_loading_info=True)
    assert (any(found.values()), module.num_parameters()) == (False, result["pruned"]["parameters"])
    assert 0.64 < Path("small/model.safetensors").stat().st_size / result["dense"]["bytes"] <= 0.7
    assert (result["measure"], result["pruned"]["kl"] > 0) == (measure, True)


@pytest.mark.slow
def test_a_mixture_loses_experts_or_their_channels(monkeypatch):
    monkeypatch.setattr("prunelab.shrink.search.FRONTIER_SIZE", 1)
    tiny.language_model("qwen3_moe").save(Path("model"))
    Path("prompts.txt").write_text("\n".join(kinds.SENTENCES[:8]))
    spec = SMALL | {"model": "model", "data": "prompts.txt", "window": 48, "calibration_size": None}
    result = prunelab.run(spec, size="1kB", use="experts,channels", out="small")
    config = transformers.AutoConfig.from_pretrained("small")
    assert (result["met"], config.num_experts, config.moe_intermediate_size) == (False, 2, 8)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "labelled", "use", "measure"),
    [
        ("BertModel", True, "vocabulary", "Spearman's ρ"),
        ("DistilBertForSequenceClassification", False, "heads", "same answer as the original"),
        ("CLIPModel", True, "channels", "accuracy"),
        ("WhisperForConditionalGeneration", True, "channels", "word error rate"),
    ],
)
def test_other_kinds_of_model(name, labelled, use, measure, tmp_path, monkeypatch):
    monkeypatch.setattr("prunelab.shrink.search.FRONTIER_SIZE", 2)
    monkeypatch.setattr("prunelab.evaluate.metrics.labels_can_show_loss", lambda *given: True)  # the models are random
    monkeypatch.setattr("prunelab.tasks.text.TIMED_EXAMPLES", 2)
    data = kinds.data(kinds.data_kind(name), tmp_path / "data", labelled)
    result = prunelab.run(SMALL, model=kinds.store(name, tmp_path / "model"), data=data, size="92%", use=use)
    assert (result["met"], result["measure"], [step["step"] for step in result["steps"]]) == (True, measure, [use])


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({}, "Give a budget"),
        ({"size": "1MB", "flops": 0.5}, "give one budget"),
        ({"max_drop": 1}, "ambiguous. Write 1%"),
        ({"speedup": 0.5}, "For twice as fast, write 2"),
        ({"flops": 40}, "Did you mean 0.4 or 40%"),
        ({"flops": 0.5, "use": "chanels"}, "Did you mean 'channels'"),
        ({"flops": 0.5, "use": "vocabulary"}, "An image model has no vocabulary"),
        ({"flops": 0.5, "use": "quantise"}, "safetensors holds no quantised weights"),
        ({"flops": 0.5, "use": "tokens", "stock": True}, "No stock library merges tokens"),
        ({"flops": 0.5, "use": "distil"}, "No step that --use names"),
        ({"flops": 0.5, "out": "small.gguf"}, "An image model cannot go into gguf"),
        ({"flops": 0.5, "data": None}, "needs --data"),
        ({"speedup": 2, "format": "compressed-tensors"}, "does not guess a speed"),
    ],
)
def test_what_cannot_work_is_refused_before_the_search(digits, settings, words):
    with pytest.raises(InputError, match=words):
        prunelab.run(digits | settings)
