"""Make sure that a sample of labelled data holds its rare classes."""

import numpy as np

# A search cannot notice that a class collapsed from the one or two examples that its share would give it.
MIN_FOR_DEVELOPMENT = 8


def with_rare_classes_first(labels: np.ndarray, count: int, minimum: int = 1) -> np.ndarray:
    """Return an order of shuffled examples in which the first `count` hold every class.

    A class is rare if it has under half of an even share. It gets its share of the sample, or `minimum` examples if
    that is more and leaves half of the class for other uses. Only the swaps that this takes are made, so the sample
    of balanced data stays as it was drawn.
    """
    order = np.arange(len(labels))
    _, classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    if not len(sizes) <= count < len(labels):
        return order
    is_rare = 2 * len(sizes) * sizes < len(labels)
    floor = np.minimum(np.where(is_rare, np.clip(count // (2 * len(sizes)), 1, minimum), 1), sizes // 2)
    wanted = np.maximum(floor, np.where(is_rare, np.rint(sizes * count / len(labels)), 0))
    surplus = np.bincount(classes[:count], minlength=len(sizes)) - wanted
    leaving = count - 1
    for entering in (count + np.flatnonzero(surplus[classes[count:]] < 0)).tolist():
        if surplus[classes[entering]] >= 0:
            continue
        while leaving >= 0 and surplus[classes[leaving]] <= 0:
            leaving -= 1
        if leaving < 0:
            break
        order[[leaving, entering]] = entering, leaving
        surplus[classes[[leaving, entering]]] += -1, 1
        leaving -= 1
    return order


def with_rare_classes_last(labels: np.ndarray, count: int) -> np.ndarray:
    """Return an order in which the last `count` examples, which become the development set, hold every class."""
    return (len(labels) - 1 - with_rare_classes_first(labels[::-1], count, MIN_FOR_DEVELOPMENT))[::-1]
