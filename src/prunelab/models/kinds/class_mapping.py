"""Which output of a classifier's head stands for which class of the data."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.stats import binom

from prunelab.errors import InputError

SAME_LIST_SHARE = 0.99  # of the classes, named as the label in their own place
CHECKED_EXAMPLES = 512  # on which a guessed pairing is compared with the original model's predictions
NAMES_SHOWN = 6
SIGNIFICANCE = 1e-3
INTEGER = re.compile(r"[-+]?\d+")


def numbered_labels(count: int) -> list[str]:
    return [f"LABEL_{index}" for index in range(count)]


def match_classes(labels: Sequence[str], classes: Sequence[str], name: str) -> tuple[list[int], list[str]]:
    """Return the head's output for each of the data's classes, and a note on each guess."""
    in_order = list(range(len(classes)))
    same_count = len(labels) == len(classes)
    matched, notes = _by_name(labels, classes)
    misplaced = [index for index in in_order if same_count and not _is_name_of(classes[index], labels[index])]
    if same_count and not misplaced:
        return in_order, []
    if len(matched) == len(classes):
        return [matched[index] for index in in_order], notes
    if same_count and len(misplaced) <= (1 - SAME_LIST_SHARE) * len(classes):
        note = "Class {!r} is matched to the model's {!r}, which has the same number."
        return in_order, [note.format(classes[index], labels[index]) for index in misplaced]
    is_nameless = list(labels) == numbered_labels(len(labels))
    if (outputs := _by_number(labels, classes)) is not None:
        if is_nameless and outputs == list(map(int, classes)):
            return outputs, []
        return outputs, [_pairing_note("by their numbers", labels, classes, outputs)]
    if same_count and (is_nameless or all(re.fullmatch(r"n\d{8}", synset) for synset in classes)):
        are_numbers = all(map(INTEGER.fullmatch, classes))
        outputs = np.argsort(np.argsort(list(map(int, classes)))).tolist() if are_numbers else in_order
        return outputs, [_pairing_note("in order", labels, classes, outputs)]
    unknown = next(classes[index] for index in in_order if index not in matched)
    head = f"has {len(labels)} outputs, and none of its own for class {unknown!r}" if labels else "is untrained"
    raise InputError(
        f"The head of {name} {head}, so it does not fit the data's {len(classes)} classes. "
        "Fit it first: `prunelab finetune --model MODEL --data DATA --out DIR`."
    )


def _by_number(labels: Sequence[str], classes: Sequence[str]) -> list[int] | None:
    """Return the outputs of classes that are numbered from 0 or from 1, if they include both the first and the last."""
    if not all(map(INTEGER.fullmatch, classes)):
        return None
    numbers = list(map(int, classes))
    # Beside outputs named 0 to 9, a class 10 need not be the last one: in SVHN it is the digit 0.
    starts = (0,) if all(map(INTEGER.fullmatch, labels)) else (0, 1)
    if (first := min(numbers)) not in starts or max(numbers) != first + len(labels) - 1:
        return None
    return [number - first for number in numbers]


def _first_few(names: Sequence[str]) -> str:
    return ", ".join(names[:NAMES_SHOWN]) + (", …" if len(names) > NAMES_SHOWN else "")


def _pairing_note(how: str, labels: Sequence[str], classes: Sequence[str], outputs: Sequence[int]) -> str:
    pairs = _first_few([f"{name} is {labels[output]}" for name, output in zip(classes, outputs, strict=True)])
    return f"The model's outputs and the data's classes share no names, so they are paired {how}: {pairs}."


def checked_pairing(
    labels: Sequence[str],
    classes: Sequence[str],
    guess: tuple[list[int], list[str]],
    truth: np.ndarray,
    predicted: np.ndarray,
) -> tuple[list[int], list[str]]:
    """Test a guess of `match_classes` against the original model, and return it or the pairing that the model shows.

    `truth` has the index in `classes` of some examples, and `predicted` the original's output for each of them.
    """

    def best_pairing(part: slice) -> tuple[np.ndarray, np.ndarray]:
        confusion = np.zeros((len(classes), len(labels)))
        np.add.at(confusion, (truth[part], predicted[part]), 1)
        confusion[np.arange(len(classes)), guess[0]] += 0.5  # the guess wins a tie
        return linear_sum_assignment(confusion, maximize=True)[1], confusion

    if len(classes) > len(labels):  # such as both 1 and 01
        return guess
    # Each half is scored by the pairing from the other, since a pairing can be fitted even to random predictions.
    even, odd = slice(0, None, 2), slice(1, None, 2)
    right = sum(
        int((best_pairing(fitted)[0][truth[scored]] == predicted[scored]).sum())
        for fitted, scored in ((even, odd), (odd, even))
    )
    guessed = float((np.array(guess[0])[truth] == predicted).mean())
    majority = np.bincount(truth).max() / len(truth)
    if binom.sf(right - 1, len(truth), max(guessed, majority)) > SIGNIFICANCE:
        return guess
    outputs, confusion = best_pairing(slice(None))
    figures = f"{right / len(truth):.0%} of {len(truth):,} examples right, against {guessed:.0%}"
    moved = np.flatnonzero(outputs != guess[0])
    if (2 * confusion[moved, outputs[moved]] <= confusion[moved].sum(1) + 1).any():
        raise InputError(
            f"The data's classes do not name the model's outputs, and another order than theirs fits the model better "
            f"({figures}). Name the classes as the model does, or write their names in its config's id2label."
        )
    how = f"by the original model's predictions ({figures} in order)"
    return outputs.tolist(), [_pairing_note(how, labels, classes, outputs.tolist())]


def multi_hot(labels: Sequence[str], label_sets: Sequence[Sequence[str]], data_name: str) -> np.ndarray:
    """Return a mask with a row for each example and a column for each output of a multi-label model.

    Labels are the outputs' names or their numbers. Numbers count from 0, unless the highest shows otherwise.
    """
    classes = sorted(set[str]().union(*label_sets))
    outputs = {classes[index]: output for index, output in _by_name(labels, classes)[0].items()}
    if len(outputs) < len(classes) and all(map(str.isdecimal, classes)):
        first = 1 if max(map(int, classes)) == len(labels) else 0
        outputs = {name: int(name) - first for name in classes if 0 <= int(name) - first < len(labels)}
    if unknown := [name for name in classes if name not in outputs]:
        raise InputError(
            f"{data_name} has labels ({_first_few(unknown)}) that the model lacks "
            f"({_first_few(labels)}). Write the model's names, or their numbers from 0."
        )
    mask = np.zeros((len(label_sets), len(labels)), bool)
    for row, names in zip(mask, label_sets, strict=True):
        row[[outputs[name] for name in names]] = True
    return mask


def _plain(text: str) -> str:
    return re.sub(r"[\s_-]+", " ", text.casefold()).strip()


def _is_name_of(name: str, label: str) -> bool:
    return _plain(name) in map(_plain, [label, *label.split(",")])


def _by_name(labels: Sequence[str], classes: Sequence[str]) -> tuple[dict[int, int], list[str]]:
    """Return the output of each class that has a label's name, by the class's index, and notes on ambiguous names.

    The closest names are paired first, and no output twice: ImageNet has a Cardigan and a cardigan.
    """
    matched: dict[int, int] = {}
    notes = []
    whole = [[label] for label in labels]
    synonyms = [label.split(",") for label in labels]
    firsts = [names[:1] for names in synonyms]
    rounds: list[tuple[list[list[str]], Callable[[str], str]]] = [
        (_numbered_repeats(labels), _plain),
        *((names, spelling) for spelling in (str.strip, _plain) for names in (whole, firsts)),
        (synonyms, _plain),
    ]
    for names, spelling in rounds:
        outputs_by_name, taken = defaultdict(list), set(matched.values())
        for output, alternatives in enumerate(names):
            for name in set(map(spelling, alternatives)):
                outputs_by_name[name].append(output)
        for index, name in enumerate(classes):
            free = [output for output in outputs_by_name[spelling(name)] if output not in taken]
            if free and index not in matched:
                matched[index] = free[-1]
                taken.add(free[-1])
                if len(free) > 1:
                    notes.append(f"Class {name!r} fits the model's outputs {free}. It is matched to the last of them.")
    return matched, notes


def _numbered_repeats(labels: Sequence[str]) -> list[list[str]]:
    """Name each repeated label as a data set must: the hub's ImageNet calls the second crane crane2."""
    seen, names = Counter[str](), []
    for label in labels:
        seen[label] += 1
        numbered = f"{label}{seen[label]}"
        names.append([numbered] if seen[label] > 1 and numbered not in labels else [])
    return names
