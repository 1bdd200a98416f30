import calendar
import re
import time
from collections import Counter

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from prunelab import InputError
from prunelab.data.questions.probe import load_sources
from prunelab.data.questions.reading import Question, QuestionSet
from prunelab.evaluate.questions.items import answer_type, make_items
from prunelab.evaluate.questions.matching import contains, exact_match, f1, gold_and_distractor, overlaps


@pytest.mark.slow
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


@pytest.mark.parametrize(
    ("text", "answer", "expected"),
    [
        ("-5", "5", False),
        ("5", "-5", False),
        ("x=−5", "-5", True),
        ("from 3 to -5 degrees", "-5", True),
        ("-$5", "5", False),
        ("温度是-5度", "5", False),
        ("3-4", "3/4", False),
        ("3/4", "3-4", False),
        ("3:4", "3-4", False),
        ("1/2", "2", False),
        ("½ a cup", "1 / 2", True),
        (r"\frac{1}{2}", "1/2", True),
        (".5", "5", False),
        (".5", "0.5", True),
        ("1990-1995", "1995", True),
        ("1990 -1995", "1990–1995", True),
        ("1990-1995", "-1995", False),
        ("1990年-1995年", "1995", True),
        ("5%-10%", "10%", True),
        ("COVID-19", "covid 19", True),
        ("- 5 apples", "5", True),
        ("on 12/05/1990", "1990", True),
        ("the 1990/91 season", "1990", True),
    ],
)
def test_a_number_keeps_its_sign_and_its_bar_and_a_range_its_ends(text, answer, expected):
    assert contains(text, answer, "en") is expected
    assert expected or not exact_match(text, [answer], "en")


@pytest.mark.parametrize(
    ("text", "gold", "wrong", "expected"),
    [
        ("I and II", "I and II", ["I", "II"], (True, False)),
        ("I and II", "I", ["I and II"], (False, True)),
        ("the city of New York", "York", ["New York"], (False, True)),
        ("York, not New York", "York", ["New York"], (True, True)),
        ("it is the vitamin A pill", "vitamin", ["vitamin A"], (False, True)),
        ("Aa", "Aa", ["AA", "aa"], (True, False)),
        ("Bath", "York", ["New York"], (False, False)),
    ],
)
def test_a_match_inside_a_longer_option_is_not_a_pick(text, gold, wrong, expected):
    assert gold_and_distractor(text, [gold], wrong, "en") == expected


PHRASES = st.lists(st.sampled_from(["red", "fox", "the", "a", "5", "-5", "Den"]), min_size=1, max_size=3).map(" ".join)


@given(st.lists(PHRASES, max_size=3).map(", ".join), PHRASES, PHRASES)
def test_gold_and_distractor_is_containment_where_options_do_not_overlap(text, gold, wrong):
    assume(not overlaps(gold, wrong, "en"))
    for said in (text, f"{gold} {wrong}", f"{text} {gold}"):
        assert gold_and_distractor(said, [gold], [wrong], "en") == (
            contains(said, gold, "en"),
            contains(said, wrong, "en"),
        )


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
    # A passage seldom holds four numbers or dates of one type, so only other answers can always hide in it.
    worded = [item for item in items if answer_type(item.options[item.gold], item.question.language) == "phrase"]
    assert sum(item.shortcut for item in worded) / len(worded) < 0.3
    assert {item.gold for item in items} == {0, 1, 2, 3}


def test_a_limit_takes_seeded_whole_passages_whatever_the_files_order():
    (questions,) = load_sources(["builtin"]).questions
    items = make_items(questions, 20, 0)
    assert len({item.question.passage for item in items}) == 10
    assert items == make_items(questions, None, 0)[:20] != make_items(questions, 20, 1)
    backwards = QuestionSet("en", questions.questions[::-1], 0)
    assert {item.question for item in make_items(backwards, 20, 0)} == {item.question for item in items}


def items_for(*questions, limit=None, seed=0):
    return make_items(QuestionSet("en", list(questions), 0), limit, seed)


@pytest.mark.parametrize(
    ("words", "digits", "language"),
    [
        ("seven", "7", "en"),
        ("Twenty-one guns", "21 guns", "und"),
        ("a hundred and five", "105", "en"),
        ("two hundred thousand three hundred", "200,300", "en"),
        ("nineteen hundred", "1900", "en"),
        ("six million", "6 million", "en"),
        ("the twenty-second", "22nd", "en"),
        ("eleventh", "11th", "en"),
        ("zwölf Tage", "12 Tage", "de"),
        ("cuatro", "4", "es"),
    ],
)
def test_a_number_in_words_equals_its_digits(words, digits, language):
    assert exact_match(words, [digits], language)
    assert contains(f"So: {words}.", digits, language)
    assert contains(f"So: {digits}.", words, language)


@pytest.mark.parametrize(
    ("text", "answer", "language"),
    [("forty-two", "2", "en"), ("six hundred", "six", "en"), ("stone", "1", "en"), ("once", "11", "en")],
)
def test_a_part_of_a_number_word_is_no_number(text, answer, language):
    assert not contains(text, answer, language)


MILL = (
    "The mill of Anna Berg opened on Tuesday, 4 March 1821 with six wheels. Its chimney is 32 feet tall. "
    "In 1850 it was sold to Karl Voss, and in June 1866 to Otto Lind, who employed 140 weavers and two clerks. "
    "They wove linen until 1903, when Maria Holm closed it."
)


@pytest.mark.parametrize(
    ("gold", "form"),
    [
        ("six", "two|three|four|five|seven|eight|nine|ten|eleven|twelve"),
        ("32 feet", r"\d{1,3} feet"),
        ("1850", "1821|1866|1903"),
        ("June 1866", "|".join(f"{month} 1866" for month in calendar.month_name[1:])),
        ("Tuesday", "|".join(calendar.day_name)),
        ("Karl Voss", "Anna Berg|Otto Lind|Maria Holm"),
        ("linen", "[a-z]+(?<!six)(?<!two)"),
    ],
)
def test_distractors_are_of_the_answers_type(gold, form):
    golds = ["six", "32 feet", "1850", "June 1866", "Tuesday", "Karl Voss", "linen"]
    for seed in range(5):
        items = items_for(*(Question(each, MILL, f"{each}?", (each,), language="en") for each in golds), seed=seed)
        (item,) = [each for each in items if each.question.id == gold]
        assert [bool(re.fullmatch(form, each)) for each in item.distractors] == [True] * 3, item.options


def test_questions_without_a_passage_take_other_answers_of_their_type():
    cities, foods = ["Lima", "Oslo", "Cairo", "Hanoi"], ["rice", "figs", "cod", "maize"]
    items = items_for(*(Question(each, "", f"{each}?", (each,)) for each in [*cities, *foods]))
    assert {frozenset(item.options) for item in items} == {frozenset(cities), frozenset(foods)}


def test_the_built_in_options_share_a_type_and_the_gold_is_not_alone_in_its_passage():
    for item in make_items(load_sources(["builtin"]).questions[0], None, 0):
        assert (item.shortcut, len({answer_type(each, "en") for each in item.options})) == (0.5, 1)


@pytest.mark.parametrize("options", [("York", "Bath"), ("New York", "York", "Bath", "Hull", "Ely")])
def test_own_options_are_neither_dropped_nor_padded(options):
    (item,) = items_for(Question("1", "No town is named here.", "q", ("York",), options))
    assert (sorted(item.options), item.options[item.gold]) == (sorted(options), "York")
    assert item.chance == item.shortcut == 1 / len(options)


def sums(*golds):
    return [Question(str(n), "", f"q{n}", (gold,), suite="reasoning") for n, gold in enumerate(golds)]


def test_reasoning_offers_other_answers_of_the_golds_length_and_spelling():
    items = items_for(*sums("1,000", "1000", "2400", "3,500", "9999", "7", "12"))
    (item,) = [each for each in items if each.question.id == "0"]
    assert sorted(item.options) == ["1,000", "2,400", "3,500", "9,999"]


@given(st.integers(-(10**7), 10**7), st.sampled_from(["{}", "{:,}", "${}", "{}.50", "{}%"]), st.integers(0, 99))
def test_a_lone_number_gets_three_others_that_look_like_it(number, form, seed):
    (item,) = items_for(*sums(gold := form.format(number)), seed=seed)
    assert len({float(each.strip("$%").replace(",", "")) for each in item.options}) == 4
    assert {len(each) for each in item.options} == {len(gold)} or number == 0


def test_the_golds_rank_among_nearby_numbers_gives_nothing_away():
    items = [items_for(*sums("457"), seed=seed)[0] for seed in range(400)]
    assert min(Counter(sorted(item.options).index("457") for item in items).get(rank, 0) for rank in range(4)) > 70


def test_many_questions_on_one_long_passage_are_quick():
    passage, start = "word " * 30_000, time.process_time()
    items = items_for(*(Question(str(n), passage, f"q{n}", (f"a{n}",)) for n in range(50_000)), limit=200)
    assert (len(items), {len(set(item.options)) for item in items}) == (200, {4})
    assert time.process_time() - start < 3


def test_too_few_wrong_options_are_refused():
    with pytest.raises(InputError, match="needs wrong options"):
        make_items(QuestionSet("en", [Question("1", "", "q", ("York",))], 0), None, 0)


@pytest.mark.parametrize("name", ["xquad/xquad.th.json", "xquad/xquad.zh.json", "tydiqa/tydiqa-goldp-dev-telugu.json"])
def test_distractors_on_real_questions(real_data, name):
    check_options(make_items(load_sources([str(real_data / name)]).questions[0], 100, 0))
