import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers

import prunelab
from prunelab.errors import InputError, RunError
from prunelab.exports.base import PlannedChanges, RuntimeSetup, export_for
from prunelab.exports.onnx import opened, write_file
from prunelab.models.kinds.encoders import Embedder, TextClassifier
from prunelab.models.source import locate
from prunelab.quantisation.inputs import dynamically_rounded
from prunelab.specs.quantising import QuantiseSpec
from prunelab.steps.quantise import QuantiseStep
from prunelab.structure.tokens import set_merging
from tests import kinds, tiny

pytestmark = pytest.mark.slow


def in_int8(model, examples):
    step = QuantiseStep(QuantiseSpec(type="int8"), tiny.inputs(examples))
    notes = (scope := step.check(model, set())).notes
    step.apply(model, scope.tensors)
    return notes


def floats_in(file):
    return sum(np.prod(each.dims) for each in onnx.load(file).graph.initializer if each.data_type == each.FLOAT)


def test_inputs_are_rounded_as_onnx_defines_it():
    from onnx.reference.ops.op_dynamic_quantize_linear import DynamicQuantizeLinear

    for shift in (-9, 0.3, 9):
        x = torch.randn(5, 40, generator=torch.Generator().manual_seed(0)) + shift
        levels, step, zero = DynamicQuantizeLinear._run(None, x.numpy())
        np.testing.assert_allclose(dynamically_rounded(x), (levels.astype(np.float32) - zero) * step, atol=1e-5)


def test_an_embedder_gives_a_padded_text_its_own_embedding(tmp_path):
    model = Embedder.load(locate(str(kinds.store("BertModel", tmp_path / "model")))).ready("cpu", torch.float32)
    export_for("onnx").write(model, tmp_path / "a.onnx", torch.float32, {})
    session, texts = onnxruntime.InferenceSession(tmp_path / "a.onnx"), ["one", *kinds.SENTENCES[:2]]
    given = transformers.AutoTokenizer.from_pretrained(tmp_path)(texts, padding=True, return_tensors="np")
    (got,) = session.run(["embeddings"], dict(given))
    expected = [model.logits({name: row[None] for name, row in each.items()}) for each in model.encoded(texts)]
    torch.testing.assert_close(torch.from_numpy(got), torch.cat(expected), atol=1e-4, rtol=1e-4)
    assert b"site-packages" not in (tmp_path / "a.onnx").read_bytes()


def test_a_graph_that_is_right_at_only_some_lengths_is_refused_before_the_work(tmp_path):
    model = TextClassifier.load(locate(str(kinds.store("BertForSequenceClassification", tmp_path))))
    # As in a model that changes its attention for long texts. Tracing keeps only the branch that it took.
    model.module.bert.embeddings.register_forward_hook(
        lambda layer, given, output: -output if not torch.compiler.is_compiling() and output.shape[1] > 50 else output
    )
    with pytest.raises(InputError, match="right only for texts of some lengths"):
        export_for("onnx").check(model, PlannedChanges())


def test_a_text_classifier_leaves_in_int8_checked_and_timed(tmp_path):
    model, data = (
        kinds.store("DistilBertForSequenceClassification", tmp_path / "m"),
        kinds.data("labels", tmp_path / "d"),
    )
    spec = {"kind": "prune", "model": model, "data": data, "device": "cpu", "test_size": 20}
    result = prunelab.run(spec, structure="blocks", method="last", sparsity=0.6, quantise="INT8", out="a.onnx")
    written = result["export"]
    assert (written["format"], written["check"]["relative_error"] < 0.02) == ("onnx", True)
    assert [each["of"] for each in written["speeds"]] == ["texts"]
    assert (tmp_path / "a.onnx").stat().st_size == result["pruned"]["bytes"]
    assert (result["pruned"]["latency_ms"], result["pruned"]["kl"] > 0) == (None, True)
    assert json.loads((tmp_path / "a.onnx.config.json").read_text())["id2label"]["1"] == "POSITIVE"
    assert "MatMulInteger" in {node.op_type for node in onnx.load(tmp_path / "a.onnx").graph.node}


def test_convolutions_are_stored_as_integers_and_a_wrong_file_is_found(tmp_path):
    model, dense = tiny.image_model("resnet"), tiny.image_model("resnet")
    assert "no faster" in in_int8(model, pixels := tiny.pixels(model))[0]
    assert 0 < (model.logits(pixels) - dense.logits(pixels)).norm() < 0.1 * dense.logits(pixels).norm()
    write_file(model, file := tmp_path / "a.onnx")
    assert export_for("onnx").verify(model, file, RuntimeSetup()).relative_error < 1e-4
    assert floats_in(file) < 0.1 * sum(each.numel() for each in model.module.parameters())
    model.head_parameters()[0].neg_()
    with pytest.raises(RunError, match="does not give"):
        export_for("onnx").verify(model, file, RuntimeSetup())


def test_a_transformers_vit_keeps_its_merged_tokens_though_tracing_gives_it_a_mask(tmp_path):
    model = tiny.image_model("dinov2")
    pixels = tiny.pixels(model, 3)
    dense = model.logits(pixels)
    set_merging(model.image_blocks, [4, 2, 0], 1)
    write_file(model, tmp_path / "a.onnx")
    got = opened(tmp_path / "a.onnx")(pixels)
    torch.testing.assert_close(got, model.logits(pixels), atol=1e-3, rtol=1e-3)
    assert not torch.allclose(got, dense, atol=1e-2)
