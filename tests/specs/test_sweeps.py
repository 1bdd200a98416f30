import pytest

from prunelab import InputError, load_spec
from prunelab.specs.load import runs_by_sparsity

PRUNE = {"kind": "prune", "model": "org/model"}


@pytest.mark.parametrize(
    ("out", "first"),
    [
        ("small", "small-0.25"),
        ("small/", "small-0.25"),
        ("v1.5", "v1.5-0.25"),
        ("a/small.ONNX", "a/small-0.25.ONNX"),
        (".", "./0.25"),
        (None, None),
    ],
)
@pytest.mark.parametrize("sparsity", ["50%, 0.25,0.5", [0.5, 0.25]])
def test_each_sparsity_is_a_run_with_an_export_of_its_own(sparsity, out, first):
    runs = runs_by_sparsity(PRUNE | {"sparsity": sparsity, "out": out})
    assert [each["out"] for each in runs] == [first, first and first.replace("0.25", "0.5")]
    assert [load_spec(each).sparsity for each in runs] == [0.25, 0.5]


def test_one_sparsity_and_other_jobs_stay_one_run():
    assert runs_by_sparsity(PRUNE | {"sparsity": [0.5], "out": "small"}) == [PRUNE | {"sparsity": 0.5, "out": "small"}]
    assert runs_by_sparsity(study := {"kind": "study", "sparsity": "0.5,0.7"}) == [study]


@pytest.mark.parametrize("sparsity", ["0,5", "0.5,70", []])
def test_a_bad_list_starts_no_run(sparsity):
    with pytest.raises(InputError, match="sparsity"):
        [load_spec(each) for each in runs_by_sparsity(PRUNE | {"sparsity": sparsity})]
