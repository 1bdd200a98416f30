import pytest

from prunelab import InputError
from prunelab.models.classes import match_classes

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


def test_each_guess_is_named():
    outputs, (note,) = match_classes(LABELS, ["crane bird", *LABELS[1:]], "m")
    assert (outputs, "'crane bird' is matched to the model's 'crane'" in note) == (IN_ORDER, True)
    outputs, (note,) = match_classes(LABELS, ["crane", "missile"], "m")
    assert (outputs, "'crane' fits the model's outputs [0, 3]" in note) == ([3, 6], True)
