"""Which output of a classifier's head stands for which class of the data."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from prunelab.errors import InputError

SAME_LIST_SHARE = 0.99  # of the classes, named as the label in their own place


def numbered_labels(count: int) -> list[str]:
    return [f"LABEL_{index}" for index in range(count)]


def match_classes(labels: Sequence[str], classes: Sequence[str], name: str) -> tuple[list[int], list[str]]:
    """The head's output for each of the data's classes, and a note on each guess."""
    in_order, is_as_long = list(range(len(classes))), len(labels) == len(classes)
    found, notes = _by_name(labels, classes)
    misplaced = [place for place, each in enumerate(classes) if is_as_long and not _is_name_of(each, labels[place])]
    if is_as_long and not misplaced:
        return in_order, []
    if len(found) == len(classes):
        return [found[place] for place in in_order], notes
    if is_as_long and len(misplaced) <= (1 - SAME_LIST_SHARE) * len(classes):
        return in_order, [
            f"Class {classes[at]!r} is matched to the model's {labels[at]!r}, which has the same number."
            for at in misplaced
        ]
    notes = ["The model's outputs and the data's classes share no names, so they are paired in order."]
    if all(each.isdecimal() for each in classes) and sorted(map(int, classes)) == list(range(len(labels))):
        return [int(each) for each in classes], notes
    nameless = labels == numbered_labels(len(labels)) or all(re.fullmatch(r"n\d{8}", each) for each in classes)
    if is_as_long and nameless:
        return in_order, notes
    unknown = next(each for place, each in enumerate(classes) if place not in found)
    head = f"has {len(labels)} outputs, and none of its own for class {unknown!r}" if labels else "is untrained"
    raise InputError(
        f"The head of {name} {head}, so it does not fit the data's {len(classes)} classes. "
        "Fit it first: `prunelab finetune --model MODEL --data DATA --out DIR`."
    )


def _plain(text: str) -> str:
    return re.sub(r"[\s_-]+", " ", text.casefold()).strip()


def _is_name_of(name: str, label: str) -> bool:
    return _plain(name) in map(_plain, [label, *label.split(",")])


def _by_name(labels: Sequence[str], classes: Sequence[str]) -> tuple[dict[int, int], list[str]]:
    """The closest names are paired first, and no output twice: ImageNet has a Cardigan and a cardigan."""
    found: dict[int, int] = {}
    notes = []
    whole, synonyms = [[label] for label in labels], [label.split(",") for label in labels]
    firsts = [each[:1] for each in synonyms]
    rounds: list[tuple[list[list[str]], Callable[[str], str]]] = [
        (_numbered_repeats(labels), _plain),
        *((names, spelling) for spelling in (str.strip, _plain) for names in (whole, firsts)),
        (synonyms, _plain),
    ]
    for names, spelling in rounds:
        free, taken = defaultdict(list), set(found.values())
        for output, own in enumerate(names):
            for each in set(map(spelling, own)):
                free[each].append(output)
        for place, each in enumerate(classes):
            if place not in found and (outputs := [one for one in free[spelling(each)] if one not in taken]):
                found[place] = outputs[-1]
                taken.add(outputs[-1])
                if len(outputs) > 1:
                    notes.append(
                        f"Class {each!r} fits the model's outputs {outputs}. It is matched to the last of them."
                    )
    return found, notes


def _numbered_repeats(labels: Sequence[str]) -> list[list[str]]:
    """A data set cannot repeat a name, so the hub's ImageNet calls the second crane crane2."""
    seen, names = Counter[str](), []
    for label in labels:
        seen[label] += 1
        names.append([f"{label}{seen[label]}"] if seen[label] > 1 and f"{label}{seen[label]}" not in labels else [])
    return names
