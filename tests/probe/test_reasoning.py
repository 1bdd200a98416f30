import re
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prunelab.data.questions.reading import Question
from prunelab.evaluate.backend import Completion
from prunelab.evaluate.questions.grading import grade_reasoning
from prunelab.evaluate.questions.items import Item


def marked(text, gold):
    return grade_reasoning(
        Item(Question("1", "", "?", (gold,), suite="reasoning"), (gold, "7"), 0), Completion(text, True)
    )


@pytest.mark.parametrize(
    ("text", "gold", "answer", "right"),
    [
        ("She has 16 - 7 = 9 eggs, so she makes $18.", "18", "$18.", True),
        ("It is 18, not 9", "18", "9", False),
        ("1,000 in all", "1000", "1,000", True),
        ("1000 in all", "1,000", "1000", True),
        ("It falls to -5", "5", "-5", False),
        ("She has twelve left.", "12", "12", True),
        ("It is \\boxed{4}", "four", "4", True),
        ("No idea", "18", "", False),
        ("So $\\boxed{18}$. That took 3 steps.", "18", "18", True),
        ("#### 18\nQuestion: what is 2 + 2?", "18", "18", True),
        ("#### 1. Count\n#### Step 2\nThere are 18", "18", "18", True),
        ("First \\boxed{9}, and then \\boxed{18}", "18", "18", True),
        ("It is \\boxed{\\frac{1}{ 2}} of 3", "\\frac{1}{2}", "\\frac{1}{ 2}", True),
        ("It is \\boxed{\\frac{1}{3}}", "\\frac{1}{2}", "\\frac{1}{3}", False),
        ("Not Rome.\nIt must be Paris.", "Paris", "It must be Paris.", True),
        ("Not Paris.\nIt must be Rome.", "Paris", "It must be Rome.", False),
    ],
)
def test_the_last_number_or_the_marked_answer_is_judged(text, gold, answer, right):
    got = marked(text, gold)
    assert (got.answer, got.right) == (answer, right)


def test_the_right_value_in_another_form_is_right():
    got = marked("It costs $18.00.", "18")
    assert (got.right, marked("It costs 18.5", "18").right, marked("It costs 7.0", "18").says_distractor) == (
        True,
        False,
        True,
    )


def flexible_extraction(text, gold):
    """As lm-eval's gsm8k.yaml states it, except that numbers are compared by their values."""
    found = re.findall(r"(-?[$0-9.,]{2,})|(-?[0-9]+)", text)
    pair = ["".join(found[-1]) if found else "[invalid]", f"Working.\n#### {gold}"]
    for ignored in (",", r"\$", r"(?s).*#### ", r"\.$"):
        pair = [re.sub(ignored, "", each) for each in pair]
    with suppress(ValueError):
        return float(pair[0]) == float(pair[1])
    return pair[0].lower() == pair[1].lower()


PIECES = ["1", "8", "18", "0", "-", "$", ".", ",", " ", "\n", "so ", "#### ", "\\boxed{", "}"]


@settings(max_examples=400)
@given(st.lists(st.sampled_from(PIECES), max_size=8).map("".join), st.sampled_from(["18", "-8", "1", "1,800"]))
def test_a_stored_output_scores_as_in_lm_eval(text, gold):
    got = marked(text, gold)
    assert got.right == flexible_extraction(got.text, gold)
