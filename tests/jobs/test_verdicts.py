"""No result may call a broken model fine, whatever the data is like."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from sklearn.metrics import f1_score

import prunelab
from prunelab.data.images.loading import load_images
from prunelab.data.text.windows import general_texts
from prunelab.exports import in_torch
from prunelab.hardware import timing
from prunelab.report.formats import write_report
from prunelab.report.runs import outline_of
from prunelab.results.prune import Speed
from prunelab.shrink import measure
from prunelab.specs.shrinking import candidate_spec
from tests import kinds, tiny

SHRINK = {"kind": "shrink", "device": "cpu", "iterations": 0}
pytestmark = pytest.mark.usefixtures("brief_search")


@pytest.fixture
def digits(vit):
    return SHRINK | {"model": vit, "data": "digits", "use": "channels", "calibration_size": 64, "proxy_size": 200}


def photos(folder_of=str):
    """Writes 600 digits, each into the class folder that `folder_of` names for it, if any."""
    some = load_images("digits").train.take(slice(600))
    for number, (image, label) in enumerate(zip(some.images(), some.labels, strict=True)):
        if name := folder_of(label):
            Path("photos", name).mkdir(parents=True, exist_ok=True)
            image.save(f"photos/{name}/{number}.png")
    return "photos"


def outline(result):
    return outline_of(prunelab.open_run(result["path"]).typed_result())


@pytest.fixture
def forgetting_sevens(monkeypatch):
    """Makes every candidate with fewer than so many channels unable to answer 7."""
    real = measure.run_recipe

    def forget_below(channels):
        def run_recipe(*given, **keys):
            pruned = real(*given, **keys)
            if sum(group.width for group in pruned.model.groups) < channels:
                pruned.model.module.head.bias.data[7] = -50
            return pruned

        monkeypatch.setattr(measure, "run_recipe", run_recipe)

    return forget_below


@pytest.mark.slow
@pytest.mark.parametrize("budget", [{"max_drop": "30%"}, {"flops": "80%"}])
def test_a_model_that_lost_a_class_meets_no_budget(digits, budget, forgetting_sevens):
    forgetting_sevens(10_000)
    result = prunelab.run(digits | budget)
    assert (result["drop"]["high"] < 0.3, result["verdict"], result["met"]) == (True, "missed", False)
    assert "The recall of a class has collapsed: 7 from" in result["reason"]


@pytest.mark.slow
def test_the_search_passes_over_candidates_that_lost_a_class(digits, forgetting_sevens):
    forgetting_sevens(200)
    result = prunelab.run(digits, max_drop="30%")
    rejected = [each for each in result["frontier"] if each["collapsed"] == ["7"] and each["most_drop"] < 0.3]
    assert (result["verdict"], sum(result["steps"][0]["keep"]) >= 200, bool(rejected)) == ("met", True, True)


@pytest.mark.slow
def test_classes_without_examples_are_named_and_nothing_is_promised_for_them(digits):
    result = prunelab.run(digits, data=photos(lambda label: str(label) if label < 8 else None), flops="80%")
    assert (result["measure"], result["untested_classes"]) == ("accuracy", ["8", "9"])
    assert outline(result).warnings[0].startswith("No promise is made for these classes")


@pytest.mark.slow
def test_labels_that_the_original_cannot_predict_give_way_to_agreement(digits):
    data = photos(lambda label: str(9 - label))
    result = prunelab.run(digits, data=data, max_drop="10%")
    assert (result["dense"]["accuracy"] < 0.05, result["measure"]) == (True, "same answer as the original")
    assert result["drop"]["mean"] == pytest.approx(1 - result["pruned"]["agreement"])
    assert "Check that the labels are right" in result["warnings"][0]
    by_hand = prunelab.run({"kind": "prune", "model": digits["model"]}, data=data, method="magnitude", sparsity=0.95)
    assert "of its answers differ from the original's" in outline(by_hand).headline


def test_a_prune_that_changes_no_answer_still_has_an_interval(vit):
    result = prunelab.run(
        {"kind": "prune", "model": vit, "data": "digits"}, method="magnitude", sparsity=0, test_size=50
    )
    unseen = 1 - 0.025 ** (1 / 50)
    assert [result["drop"][key] for key in ("mean", "low", "high")] == pytest.approx([0, -unseen, unseen], abs=1e-3)


@pytest.mark.slow
def test_an_export_keeps_the_budget_and_refuses_inputs_that_changed(digits):
    shutil.copytree(digits["model"], "model")
    result = prunelab.run(digits, model="model", data=photos(), size="1kB")
    run = prunelab.open_run(result["path"])

    def export(out):
        return prunelab.run(candidate_spec(run.spec, run.provenance, result["steps"], out))

    again = export("first")
    assert [again[key] for key in ("verdict", "test_size", "quality")] == [
        "missed",
        result["test_size"],
        result["quality"],
    ]
    assert "is missed" in Path("first/README.md").read_text()
    assert run.pinned["data"] not in Path("first/README.md").read_text()

    (image := next(Path("photos/3").iterdir())).rename("aside.png")
    with pytest.raises(prunelab.InputError, match=r"The data .* has changed"):
        export("second")
    Path("aside.png").rename(image)
    weights = load_file("model/model.safetensors")
    save_file(weights | {"head.bias": weights["head.bias"] + 1}, "model/model.safetensors")
    with pytest.raises(prunelab.InputError, match=r"The model .* has changed"):
        export("second")


@pytest.mark.slow
def test_a_damaged_list_of_harmed_examples_is_an_error_and_not_a_smaller_count(digits):
    run = prunelab.open_run(prunelab.run(digits, size="1kB")["path"])
    (run.path / "harm.json").write_text('{"noun": "ima')
    with pytest.raises(prunelab.InputError, match=r"harm\.json is damaged"):
        write_report(run)
    (run.path / "harm.json").unlink()
    assert "The images that suffered most\n" in write_report(run, form="md")[0].read_text()


@pytest.mark.slow
@torch.no_grad()
def test_a_multi_label_model_is_judged_by_its_thresholded_labels(tmp_path):
    folder, names = kinds.store("BertForSequenceClassification", tmp_path / "tags"), np.array(["urgent", "billing"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    settings = {"problem_type": "multi_label_classification", "id2label": dict(enumerate(names.tolist()))}
    module = transformers.AutoModelForSequenceClassification.from_pretrained(folder, **settings)

    def logits(model):
        return torch.cat([model(**tokenizer(text, return_tensors="pt")).logits for text in kinds.SENTENCES])

    module.classifier.bias -= logits(module).mean(0)
    module.save_pretrained(folder)
    truth = (logits(module) > 0).numpy()
    rows = [{"text": text, "labels": names[own].tolist()} for text, own in zip(kinds.SENTENCES, truth, strict=True)]
    Path("data").mkdir()
    Path("data/test.jsonl").write_text("\n".join(map(json.dumps, rows[:40])))
    Path("data/train.jsonl").write_text("\n".join(map(json.dumps, rows[40:])))
    spec = {"kind": "prune", "model": folder, "data": "data", "structure": "channels", "method": "magnitude"}
    result = prunelab.run(spec, sparsity=0.9, out="small")
    found, truth = (logits(prunelab.load_pruned("small")) > 0).numpy()[:40], truth[:40]
    f1 = f1_score(truth, found, average="micro")
    assert (result["measure"], result["dense"]["f1"], f1 < 1) == ("F1", 1, True)
    assert (result["pruned"]["f1"], result["drop"]["mean"]) == pytest.approx((f1, 1 - f1))
    assert result["pruned"]["agreement"] == pytest.approx((found == truth).all(1).mean())


@pytest.fixture
def chat(llama, monkeypatch):
    monkeypatch.setattr("prunelab.shrink.search.FRONTIER_SIZE", 1)
    Path("prompts.txt").write_text("\n".join(kinds.SENTENCES[:24]))
    return SHRINK | {"model": llama, "data": "prompts.txt", "window": 48, "distil_epochs": 1, "size": "1kB"}


@pytest.mark.slow
def test_the_vocabulary_is_cut_only_on_request_and_the_card_tells_of_general_text(chat, monkeypatch):
    monkeypatch.setattr("prunelab.evaluate.worst_examples.MAX_LISTED", 2)
    usual, asked = prunelab.run(chat, out="usual"), prunelab.run(chat, use="+vocabulary", out="asked")
    sizes = [transformers.AutoConfig.from_pretrained(name).vocab_size for name in ("usual", "asked")]
    assert sizes[0] == tiny.VOCABULARY > sizes[1]
    assert {step["step"] for step in usual["steps"]} < {step["step"] for step in asked["steps"]}
    assert (
        f"{asked['pruned']['kl']:.3g} on your data and {asked['general']['kl']:.3g} on general"
        in outline(asked).headline
    )

    before, after = (transformers.AutoTokenizer.from_pretrained(each) for each in (chat["model"], "asked"))
    lengths = [
        sum(map(len, each(general_texts()["code"], add_special_tokens=False)["input_ids"])) for each in (before, after)
    ]
    assert f"{lengths[1] / lengths[0] - 1:.0%} for code" in Path("asked/README.md").read_text()
    harm = json.loads(Path(usual["path"], "harm.json").read_text())
    assert len(harm["examples"]) == 2 < harm["total"]


@pytest.mark.slow
@pytest.mark.parametrize("calibration", [None, "builtin"])
def test_a_language_models_export_is_tested_on_the_same_prompts_or_refused(chat, calibration):
    result = prunelab.run(
        chat, calibration=calibration, calibration_samples=8, use="channels", size=None, max_drop="2%", distil_epochs=2
    )
    run = prunelab.open_run(result["path"])
    again = prunelab.run(candidate_spec(run.spec, run.provenance, result["steps"], "small"))
    assert (again["verdict"], again["drop"]) == (result["verdict"], pytest.approx(result["drop"]))
    Path("prompts.txt").write_text("\n".join(kinds.SENTENCES[1:25]))
    with pytest.raises(prunelab.InputError, match="has changed"):
        prunelab.run(candidate_spec(run.spec, run.provenance, result["steps"], "other"))


@pytest.mark.slow
@torch.no_grad()
def test_a_quantised_model_gets_its_kl_divergence(monkeypatch):
    monkeypatch.setattr("prunelab.tasks.language.SAMPLE_TOKENS", 1024)  # so that each passage is one row
    monkeypatch.setattr("prunelab.evaluate.teacher.LIKELIEST", tiny.VOCABULARY)
    (model := tiny.language_model(hidden_size=128, intermediate_size=128)).save(Path("model"))
    spec = {"kind": "prune", "model": "model", "calibration": "builtin", "calibration_samples": 2, "window": 32}
    result = prunelab.run(spec, quantise="W4A16", out="small", device="cpu")
    small, divergences = prunelab.load_pruned("small"), []
    for text in (text for texts in general_texts().values() for text in texts):
        tokens = model.tokenizer(text, return_tensors="pt")["input_ids"]
        dense, pruned = (each(tokens).logits[0, :-1].log_softmax(-1) for each in (model.module, small))
        divergences.append((dense.exp() * (dense - pruned)).sum(-1))
    assert result["general"]["kl"] == pytest.approx(float(torch.cat(divergences).mean()), rel=0.03)
    assert "KL divergence" in outline(result).headline
    assert "KL divergence" in Path("small/README.md").read_text()
    assert not result["warnings"]


@pytest.mark.slow
@torch.no_grad()
def test_a_language_model_that_collapses_gets_a_warning_without_any_data():
    model = tiny.language_model(tie_word_embeddings=False)
    model.module.lm_head.weight *= 30  # A confident model loses much with each token that it gets wrong.
    model.save(Path("model"))
    result = prunelab.run({"kind": "prune", "model": "model", "method": "magnitude", "sparsity": 0.95, "device": "cpu"})
    assert result["general"]["kl"] > 3
    assert ["collapsed on general text" in warning for warning in result["warnings"]] == [True]


@pytest.mark.parametrize(
    ("seconds", "load", "is_noisy", "passes"),
    [([0.1], 0, False, 6), ([0.1, 0.17, 0.3], 0, True, 26), ([0.1], 64, True, 6)],
)
def test_a_timing_that_disagrees_is_repeated_and_a_busy_machine_is_noticed(
    seconds, load, is_noisy, passes, monkeypatch
):
    clock = SimpleNamespace(now=0.0, passes=0)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now, monotonic=lambda: clock.now))
    monkeypatch.setattr(timing, "_seconds_of_other_processes", lambda: load * clock.now)

    def run():
        clock.now += seconds[clock.passes % len(seconds)]
        clock.passes += 1

    assert (timing.time_in_turns([(torch.nn.Identity(), run)], torch.device("cpu"))[0].is_noisy, clock.passes) == (
        is_noisy,
        passes,
    )


@pytest.mark.slow
def test_a_noisy_timing_stays_out_of_a_prunes_headline(vit, monkeypatch):
    def headline(is_noisy):
        timings = [timing.Timing(17, False), timing.Timing(10, is_noisy)]
        monkeypatch.setattr("prunelab.tasks.compared.time_in_turns", lambda *given: timings)
        spec = {"kind": "prune", "model": vit, "data": "digits", "method": "magnitude", "sparsity": 0.1}
        return outline(prunelab.run(spec, test_size=20)).headline

    assert ["1.7× as fast" in headline(each) for each in (False, True)] == [True, False]


def test_rounds_that_disagree_are_timed_again():
    rates = iter([1.0, 3.0, *[2.0] * 20])
    (speed,) = timing.compare_rates(lambda: {"images": 1.0}, lambda: {"images": next(rates)}, is_warm=True)
    assert (len(list(rates)), speed.speedup) == (7, pytest.approx((3 * 2**13) ** (1 / 15)))


@pytest.mark.slow
def test_a_repeated_shrink_times_its_candidates_again(digits, monkeypatch):
    monkeypatch.setattr("prunelab.shrink.search.FRONTIER_SIZE", 2)
    for ratio in (1.5, 2.5):
        speed = Speed(of="images", dense=1, pruned=ratio, speedup=ratio, low=ratio, high=ratio)
        monkeypatch.setattr(in_torch, "speeds", lambda *given, speed=speed: [speed])
        frontier = prunelab.run(digits, flops="70%")["frontier"]
        assert ({each["speedup"] for each in frontier}, len(frontier) > 1) == ({ratio}, True)


@pytest.mark.parametrize("data", [None, "builtin"])
def test_a_shrink_records_its_questions_under_the_name_of_their_source(llama, data, monkeypatch):
    monkeypatch.setattr("prunelab.tasks.language_sets.split_groups", lambda *given, **options: 1 / 0)  # It ends here.
    with pytest.raises(prunelab.RunError, match="ZeroDivisionError"):
        prunelab.run(SHRINK | {"model": llama, "data": data, "size": "70%"})
    assert prunelab.open_run().provenance["inputs"]["questions"]["name"] == "builtin"
