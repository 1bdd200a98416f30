"""Model-written chat templates that behave as Qwen3's, Mistral's and one with channels do."""

import re
from itertools import groupby

import pytest

from prunelab.data.questions.reading import Question
from prunelab.evaluate.conversations import CalibrationQuestions
from prunelab.evaluate.prompts import Prompter
from prunelab.specs.probing import Prompts
from tests import tiny

EACH = "{{{{ bos_token }}}}{{% for m in messages %}}{}{{% endfor %}}{{{{ {!r} if add_generation_prompt }}}}"
TEMPLATES = {
    "plain": tiny.TEMPLATE,
    "thinks in its last turn only": EACH.format(
        "{{ m.role }}\n{{ '<think></think>\n' if loop.last and m.role == 'assistant' }}{{ m.content }}</s>",
        "assistant\n<think></think>\n",
    ),
    "puts a space before a reply": EACH.format(
        "{{ '[Q] ' + m.content + '[/Q]' if m.role == 'user' else ' ' + m.content | trim + '</s>' }}", ""
    ),
    "has channels": EACH.format(
        "<{{ m.role }}{{ '|final' if m.role == 'assistant' }}>{{ m.content }}</s>", "<assistant"
    ),
    "moves its preamble to the last question": EACH.format(
        "{{ 'Be brief. ' if m.role == 'user' and loop.revindex < 3 }}{{ m.role }}>{{ m.content }}</s>", "assistant>"
    ),
}
ANSWERS = ["the river", "north", "in the morning"]
QUESTIONS = [Question(each, "A boat went north on the river.", f"Question {len(each)}?", (each,)) for each in ANSWERS]


@pytest.fixture(params=['The answer is "', "Answer:", ""])
def wording(request):
    return Prompts(reply=request.param)


@pytest.fixture(params=TEMPLATES)
def prompter(request, wording):
    return Prompter(tiny.tokenizer(TEMPLATES[request.param]), wording)


def as_the_template_writes(prompter, questions, answers):
    """Without the token that ends the last turn."""
    messages, reply = [], prompter.wording.reply.replace(":", ": ")
    for question, answer in zip(questions, answers, strict=True):
        asked = f"Question: {question.question}" if messages else prompter.request(question)
        messages += [{"role": "user", "content": asked}]
        messages += [{"role": "assistant", "content": reply + answer + prompter.closing}]
    return prompter.tokenizer.apply_chat_template(messages, return_dict=False)[:-1]


def test_a_reply_has_the_tokens_of_an_assistants_turn(prompter):
    prompt = prompter.text(QUESTIONS[0])
    before, after = prompter.encode([prompt, prompter.joined(prompt, "north") + prompter.closing])
    assert after == as_the_template_writes(prompter, QUESTIONS[:1], ["north"])
    assert after[: len(before)] == before or prompt.endswith("assistant: ")


def test_every_answer_is_marked_and_nothing_else(prompter):
    calibration = CalibrationQuestions([QUESTIONS], lambda _: prompter, 512).calibration(ANSWERS)
    tokens, marks = calibration.inputs[0].tolist(), calibration.is_answer[0].tolist()
    assert tokens == as_the_template_writes(prompter, QUESTIONS, ANSWERS)
    stretches = groupby(range(len(tokens)), marks.__getitem__)
    runs = [[tokens[place] for place in places] for is_marked, places in stretches if is_marked]
    assert [re.sub(r'^ |"$', "", prompter.tokenizer.decode(run)) for run in runs] == ANSWERS


def test_a_template_that_takes_questions_only_still_asks():
    template = "{{ raise_exception('one turn only') if messages | length > 1 }}" + tiny.TEMPLATE
    assert Prompter(tiny.tokenizer(template), Prompts()).text(QUESTIONS[0]).endswith('assistant: The answer is "')
