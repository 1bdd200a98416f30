"""Which images train, calibrate, guide a search and judge the result. No held-out image has another role."""

from dataclasses import dataclass, replace

import numpy as np

from prunelab.data.images import ImageData, Split
from prunelab.errors import InputError
from prunelab.files import Json, seed_from

RESERVE_SHARE = 0.25
RESERVE_LIMIT = 4096
LEAST_IMAGES = 4


def training_images(data: ImageData, size: int | None) -> Split:
    """The first of the shuffled split; by default all but a reserve that a later study can calibrate on."""
    reserve = min(int(len(data.train) * RESERVE_SHARE), RESERVE_LIMIT)
    return data.train.take(slice(size or len(data.train) - reserve))


@dataclass(frozen=True)
class Roles:
    held_out: Split
    calibration: Split
    proxy_pool: Split
    proxy_size: int
    other_training: Split  # which the model may have seen
    notes: list[str]
    development: Split | None = None  # which guide a shrink, and never calibrate

    def developing(self) -> "Roles":
        assert self.development is not None
        return replace(self, held_out=self.development)

    def for_calibration(self, count: int) -> Split:
        """The usual images first, then the other unseen ones, and last the rest of the training split."""
        unseen = self.calibration.followed_by(self.proxy_pool).take(slice(count))
        return unseen.followed_by(self.other_training.take(slice(count - len(unseen))))

    def proxy(self, seed: int) -> Split:
        """A random sample whose classes take turns, since a race judges candidates by its first images."""
        order = np.random.default_rng(seed_from("proxy", seed)).permutation(len(self.proxy_pool))
        sample = self.proxy_pool.take(order[: self.proxy_size])
        return sample.take(stratified_order(sample.labels))


def stratified_order(labels: np.ndarray) -> np.ndarray:
    """An order in which every leading part holds each class in nearly its share of the whole."""
    position = np.empty(len(labels))
    for label, count in zip(*np.unique(labels, return_counts=True), strict=True):
        position[labels == label] = (np.arange(count) + 0.5) / count
    return np.argsort(position, kind="stable")


def assign_roles(
    data: ImageData, training: Json | None, test_size: int, calibration: int, proxy: int, development: int = 0
) -> Roles:
    """`training` is the model's record of its fine-tuning, if it has one."""
    held_out, spare_test = data.test.take(slice(test_size)), data.test.take(slice(test_size, None))
    wanted, notes = development or calibration + proxy, []
    if training and training["data_fingerprint"] == data.fingerprint:
        unseen = data.train.take(slice(training["train_size"], None))
        pool = unseen if len(unseen) >= wanted else max(unseen, spare_test, key=len)
    elif len(spare_test) >= wanted:
        pool = spare_test
    else:
        pool = data.train
        notes.append(
            "Images that calibrate or guide a search come from the training split, which the model may have seen. "
            "A smaller --test-size would leave unseen ones."
        )
    if len(pool) < min(wanted, LEAST_IMAGES):
        raise InputError(
            f"{data.name} has {len(pool)} images left that were neither trained on nor held out. "
            "Lower --test-size, or fine-tune with a smaller --train-size."
        )
    other = data.train if pool is spare_test else data.train.take(~np.isin(data.train.rows, pool.rows))
    if development:  # they alone must be new to the model
        start = len(pool) - min(development, len(pool) - 1, (len(pool) + len(other)) // 2)
        first, rest = (pool.take(each) for each in np.split(np.arange(start), [calibration]))
        return Roles(held_out, first, rest, 0, other, notes, pool.take(slice(start, None)))
    if len(pool) < wanted:
        proxy = min(proxy, len(pool) // 2)
        calibration = min(calibration, len(pool) - proxy)
        uses = f"{calibration} calibrate and {proxy} guide the search" if proxy else "they all calibrate"
        notes.append(f"Only {len(pool)} images were neither trained on nor held out for the test: {uses}.")
    return Roles(held_out, pool.take(slice(calibration)), pool.take(slice(calibration, None)), proxy, other, notes)
