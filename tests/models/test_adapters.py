"""A merged adapter gives the outputs of the model that peft trained, also once it is exported."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import prunelab
from prunelab import InputError
from prunelab.exports.base import export
from prunelab.models.kinds.detection import task_of
from prunelab.models.kinds.encoders import Embedder, TextClassifier
from prunelab.models.kinds.image import load_image_model
from prunelab.models.kinds.language import load_config, load_language_model
from prunelab.models.source import locate
from tests import kinds, tiny

peft = pytest.importorskip("peft")
TOKENS = {"input_ids": tiny.tokens(2, 9)}


def trained(module, **settings):
    """Save an adapter whose every trainable tensor has moved, and return the model with it."""
    adapted = peft.get_peft_model(module, peft.LoraConfig(r=2, **settings))
    torch.manual_seed(3)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += 0.2 * torch.randn_like(parameter)
    adapted.save_pretrained("adapter")
    return adapted.eval()


def qwen(**settings):
    tiny.language_model("qwen3", **settings).save(Path("base"))
    return transformers.AutoModelForCausalLM.from_pretrained("base")


def assert_exports_alike(model, adapted, auto_class, inputs):
    Path("out").mkdir()
    export(model, ["safetensors"], Path("out"), torch.float32, {})
    reopened = auto_class.from_pretrained("out")
    torch.testing.assert_close(reopened(**inputs).logits, adapted(**inputs).logits, atol=1e-4, rtol=1e-4)
    return reopened


@pytest.mark.filterwarnings("ignore::UserWarning")  # peft's, about tied layers
@pytest.mark.parametrize(
    ("settings", "stays_tied"),
    [
        ({"target_modules": ["embed_tokens", "up_proj"]}, False),
        ({"target_modules": ["up_proj"], "modules_to_save": ["lm_head"]}, False),
        ({"target_modules": ["up_proj"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
        ({"target_modules": ["up_proj"], "trainable_token_indices": [5, 9]}, True),
        ({"target_modules": ["up_proj"], "use_dora": True}, True),
    ],
)
def test_a_tied_head_is_untied_if_the_adapter_trained_it_apart(settings, stays_tied):
    adapted = trained(qwen(tie_word_embeddings=True), task_type="CAUSAL_LM", **settings)
    model = load_language_model(locate("adapter"), torch.float32).copy()
    reopened = assert_exports_alike(model, adapted, transformers.AutoModelForCausalLM, TOKENS)
    assert reopened.config.tie_word_embeddings == stays_tied


@pytest.mark.filterwarnings("ignore::UserWarning")  # peft's, about resized embeddings
@pytest.mark.parametrize(("is_tied", "whole"), [(True, None), (False, None), (True, ["embed_tokens", "lm_head"])])
def test_added_tokens_get_the_rows_that_the_adapter_holds(is_tied, whole):
    module, tokenizer = qwen(tie_word_embeddings=is_tied), tiny.tokenizer()
    tokenizer.add_tokens(["[ticket]"])
    module.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=16, mean_resizing=False)
    adapted = trained(module, target_modules=["o_proj"], modules_to_save=whole)
    tokenizer.save_pretrained("adapter")
    model, inputs = load_language_model(locate("adapter"), torch.float32), tokenizer("a [ticket]", return_tensors="pt")
    assert_exports_alike(model, adapted, transformers.AutoModelForCausalLM, inputs)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_added_tokens_without_their_rows_are_refused():
    module, tokenizer = qwen(), tiny.tokenizer()
    tokenizer.add_tokens(["[ticket]"])
    module.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    trained(module, target_modules=["o_proj"]).save_pretrained("adapter", save_embedding_layers=False)
    tokenizer.save_pretrained("adapter")
    with pytest.raises(InputError, match="tokens that its base model lacks"):
        load_language_model(locate("adapter"), torch.float32)


@pytest.mark.parametrize("base", ["BertModel", "BertForSequenceClassification", "a decoder"])
def test_a_classifiers_adapter_brings_its_own_head(base):
    qwen() if base == "a decoder" else kinds.store(base, Path("base"))
    auto_class = transformers.AutoModelForSequenceClassification
    module = auto_class.from_pretrained("base", num_labels=5, ignore_mismatched_sizes=True)
    adapted = trained(module, task_type="SEQ_CLS")
    source = locate("adapter")
    assert task_of(source, has_data=True) == "classifier"
    assert_exports_alike(TextClassifier.load(source), adapted, auto_class, TOKENS)


def test_a_classifier_whose_pooler_was_never_saved_is_refused():
    kinds.store("BertForMaskedLM", Path("base"))
    trained(transformers.AutoModelForSequenceClassification.from_pretrained("base"), task_type="SEQ_CLS")
    with pytest.raises(InputError, match=r"lacks bert\.pooler"):
        TextClassifier.load(locate("adapter"))


def test_an_image_classifiers_adapter_brings_its_own_head():
    kinds.store("ViTModel", Path("base"))
    auto_class = transformers.AutoModelForImageClassification
    adapted = trained(
        auto_class.from_pretrained("base", num_labels=3), target_modules="all-linear", modules_to_save=["classifier"]
    )
    model = load_image_model(locate("adapter"))
    assert model.labels == ["LABEL_0", "LABEL_1", "LABEL_2"]
    assert_exports_alike(model, adapted, auto_class, {"pixel_values": model.example})


def test_an_embedders_adapter_pools_as_its_own_folder_says():
    kinds.store("BertForMaskedLM", Path("base"))
    adapted = trained(transformers.AutoModel.from_pretrained("base"), task_type="FEATURE_EXTRACTION")
    pooled = kinds.store("BertModel", Path("pooled"))  # by its first token, to length 1
    for name in ("modules.json", "1_Pooling"):
        (pooled / name).rename(Path("adapter", name))
    model = Embedder.load(locate("adapter"))
    expected = torch.nn.functional.normalize(adapted(**TOKENS)[0][:, 0], dim=-1)
    torch.testing.assert_close(model.logits(TOKENS), expected, atol=1e-5, rtol=1e-4)
    Path("out").mkdir()
    export(model, ["safetensors"], Path("out"), torch.float32, {})
    assert Path("out/1_Pooling/config.json").exists()


def test_an_adapter_of_another_task_is_refused_as_what_it_makes():
    kinds.store("BertModel", Path("base"))
    trained(transformers.AutoModelForTokenClassification.from_pretrained("base"), task_type="TOKEN_CLS")
    with pytest.raises(InputError, match="is a token classifier"):
        task_of(locate("adapter"))


def test_an_adapter_on_a_quantised_base_is_refused_with_the_key_to_change():
    trained(qwen(), target_modules=["o_proj"])
    config = json.loads((path := Path("base/config.json")).read_text())
    path.write_text(json.dumps(config | {"quantization_config": {"quant_method": "awq", "bits": 4}}))
    with pytest.raises(InputError, match="Set base_model_name_or_path"):
        load_config(locate("adapter", weights=False))


def test_a_diverged_adapter_is_named(prune_spec):
    trained(qwen(), target_modules=["o_proj"], modules_to_save=["norm"])
    tensors = load_file(path := "adapter/adapter_model.safetensors")
    tensors["base_model.model.model.norm.weight"][3] = torch.nan
    save_file(tensors, path)
    with pytest.raises(InputError, match=r"weights of the adapter .* are damaged: model\.norm\.weight"):
        prunelab.run(prune_spec, model="adapter")
