import pytest

from prunelab import InputError
from prunelab.data.questions import Question, QuestionSet, load_questions
from prunelab.probe.suites.items import make_items
from prunelab.probe.suites.matching import contains, exact_match, f1, overlaps


@pytest.mark.parametrize(
    ("text", "answer", "language", "expected"),
    [
        ("in 1427", "1", "en", False),
        ("1.5 litres", "5", "en", False),
        ("80000 books", "80,000", "en", True),
        ("It was the Denver BRONCOS!", "The Denver Broncos", "en", True),
        ("vitamin C", "vitamin A", "en", False),
        ("vitamin A helps", "vitamin A", "en", True),
        ("category", "cat", "en", False),
        ("答案是丹佛野马队。", "丹佛野马", "zh", True),
        ("共１４２７年", "1427", "zh", True),
        ("共1427年", "14", "zh", False),
        ("उत्तर दिल्ली।", "दिल्ली", "hi", True),
        ("दिल", "दल", "hi", False),
        ("คำตอบคือกรุงเทพมหานคร", "กรุงเทพ", "th", True),
        ("ไม้", "ไม", "th", False),
        ("İSTANBUL", "istanbul", "tr", True),
        ("ISPARTA", "ısparta", "tr", True),
        ("১৯৭১ সালে", "1971", "bn", True),
        ("STRASSE", "Straße", "de", True),
        ("anything", "", "en", False),
    ],
)
def test_containment_in_each_script(text, answer, language, expected):
    assert contains(text, answer, language) is expected


def test_exact_match_and_f1_as_squad_defines_them():
    assert exact_match("the Eiffel Tower.", ["x", "Eiffel tower"], "en")
    assert f1("Eiffel Tower in Paris", ["the Eiffel Tower"], "en") == pytest.approx(2 / 3)
    assert f1("丹佛", ["丹佛野马"], "zh") == pytest.approx(2 / 3)


def check_options(items):
    for item in items:
        question = item.question
        assert (len(set(item.options)), item.options[item.gold]) == (4, question.answers[0])
        assert not any(
            overlaps(wrong, gold, question.language) for wrong in item.distractors for gold in question.answers
        )
    assert sum(item.shortcut for item in items) / len(items) < 0.3
    assert {item.gold for item in items} == {0, 1, 2, 3}


def test_a_limit_takes_seeded_whole_passages_whatever_the_files_order():
    (questions,) = load_questions(["builtin"])
    items = make_items(questions, 20, 0)
    check_options(items)
    assert len({item.question.passage for item in items}) == 4
    assert items == make_items(questions, None, 0)[:20] != make_items(questions, 20, 1)
    backwards = QuestionSet("en", questions.questions[::-1], 0)
    assert {item.question for item in make_items(backwards, 20, 0)} == {item.question for item in items}


def test_own_options_come_first_and_too_few_are_refused():
    own = Question("1", "", "q", ("York",), ("New York", "York", "Bath", "Hull", "Ely"))
    assert sorted(make_items(QuestionSet("en", [own], 0), None, 0)[0].options) == ["Bath", "Ely", "Hull", "York"]
    with pytest.raises(InputError, match="needs 3 wrong options"):
        make_items(QuestionSet("en", [Question("1", "", "q", ("York",))], 0), None, 0)


@pytest.mark.parametrize("name", ["xquad/xquad.th.json", "xquad/xquad.zh.json", "tydiqa/tydiqa-goldp-dev-telugu.json"])
def test_distractors_on_real_questions(real_data, name):
    check_options(make_items(load_questions([str(real_data / name)])[0], 100, 0))
