import numpy as np
import pytest

from prunelab import InputError
from prunelab.models.kinds.class_mapping import checked_pairing, match_classes, multi_hot, numbered_labels

# The names that ImageNet-1k repeats, among model-written others.
CLASHING = ["crane", "Cardigan, Cardigan Welsh corgi", "cardigan", "crane", "maillot", "maillot, tank suit"]
LABELS = [*CLASHING, "missile", "projectile, missile", *(f"thing {number}, object" for number in range(192))]
ON_THE_HUB = [*LABELS[:3], "crane2", *LABELS[4:]]
IN_ORDER = list(range(len(LABELS)))


def test_classes_are_matched_by_name_not_by_order():
    labels = ["tabby, Cat", "sea lion", "dog"]
    assert match_classes(labels, ["dog", "cat", "Sea_Lion"], "m") == ([2, 0, 1], [])
    for classes in (["ant", "bee", "fly"], ["tabby", "sea lion", "wolf"], ["tabby", "cat"]):
        with pytest.raises(InputError, match="prunelab finetune"):
            match_classes(labels, classes, "m")


@pytest.mark.parametrize("classes", [LABELS, ON_THE_HUB, [each.partition(",")[0] for each in LABELS]])
def test_imagenet_fits_a_head_whose_labels_repeat(classes):
    assert match_classes(LABELS, classes, "m") == (IN_ORDER, [])


def test_so_does_a_part_of_it_in_another_order():
    classes = ["tank suit", "projectile", "missile", "maillot", "crane2", "crane", "cardigan", "Cardigan"]
    assert match_classes(LABELS, classes, "m") == ([5, 7, 6, 4, 3, 0, 2, 1], [])


@pytest.mark.parametrize(
    ("outputs", "classes", "expected"),
    [
        (11, sorted(map(str, range(1, 12))), [0, 9, 10, *range(1, 9)]),
        (3, ["-1", "-2", "5"], [1, 0, 2]),
        (5, ["1", "3", "5"], [0, 2, 4]),
        (5, ["0", "4"], [0, 4]),
    ],
)
def test_numbers_are_paired_as_numbers(outputs, classes, expected):
    assert match_classes(numbered_labels(outputs), classes, "m")[0] == expected


@pytest.mark.parametrize(("labels", "classes"), [("bad neutral good", "0 1"), ("a b c d", "1 2 3"), ("0 1 2", "1 2 3")])
def test_numbers_that_could_mean_several_outputs_are_refused(labels, classes):
    with pytest.raises(InputError, match="does not fit"):
        match_classes(labels.split(), classes.split(), "m")


def checked(classes, truth, predicted):
    labels, names = numbered_labels(classes), [f"class {number:03}" for number in range(classes)]
    return checked_pairing(labels, names, match_classes(labels, names, "m"), truth, predicted)


def test_a_guess_gives_way_to_the_order_that_the_model_predicts():
    rng = np.random.default_rng(0)
    truth, own = rng.integers(3, size=90), np.array([2, 0, 1])
    noisy = np.where(rng.random(90) < 0.2, rng.integers(3, size=90), truth)
    outputs, (note,) = checked(3, truth, own[noisy])
    assert (outputs, "class 000 is LABEL_2" in note) == ([2, 0, 1], True)
    assert checked(3, truth, noisy)[0] == [0, 1, 2]


def test_an_order_that_the_examples_cannot_settle_is_refused():
    truth = np.random.default_rng(0).integers(150, size=400)
    with pytest.raises(InputError, match="id2label"):
        checked(150, truth, (truth + 1) % 150)


@pytest.mark.parametrize("classes", [2, 100])
def test_predictions_that_know_nothing_change_no_guess(classes):
    rng = np.random.default_rng(0)
    truth = np.where(rng.random(300) < 0.7, 0, rng.integers(classes, size=300))
    for predicted in (rng.integers(classes, size=300), np.ones(300, int)):
        assert checked(classes, truth, predicted)[0] == list(range(classes))


def test_a_label_that_a_multi_label_model_lacks_is_named():
    with pytest.raises(InputError, match=r"t\.csv has labels \(awe\) that the model lacks \(joy, fear\)"):
        multi_hot(["joy", "fear"], [["Joy", "awe"]], "t.csv")


def test_each_guess_is_named():
    outputs, (note,) = match_classes(LABELS, ["crane bird", *LABELS[1:]], "m")
    assert (outputs, "'crane bird' is matched to the model's 'crane'" in note) == (IN_ORDER, True)
    outputs, (note,) = match_classes(LABELS, ["crane", "missile"], "m")
    assert (outputs, "'crane' fits the model's outputs [0, 3]" in note) == ([3, 6], True)
