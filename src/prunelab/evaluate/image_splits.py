"""Split images into training, calibration, development and held-out sets. No held-out image has another role."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from prunelab.data.contents import is_by_name_and_size
from prunelab.data.images.loading import ImageData, ImageScreener, ImageSplit
from prunelab.data.overlap import copies_notes
from prunelab.data.strata import with_rare_classes_first, with_rare_classes_last
from prunelab.errors import InputError
from prunelab.files import Json, seed_from
from prunelab.specs.choices import DIGITS_DATA

RESERVE_SHARE = 0.25
RESERVE_LIMIT = 4096
MIN_IMAGES = 4


def training_images(data: ImageData, size: int | None) -> ImageSplit:
    """Return the first `size` shuffled training images, or all but a reserve that a later study can calibrate on."""
    reserve = min(int(len(data.train) * RESERVE_SHARE), RESERVE_LIMIT)
    return data.train.take(slice(size or len(data.train) - reserve))


def trained_on(data: ImageData, training: Json | None) -> np.ndarray:
    """Return the hashes of the images that a model's record says it was fine-tuned on, in this data or in any other."""
    if not training:
        return np.zeros(0, np.uint64)
    if "images" in training:
        return np.array(training["images"], np.uint64)
    orders = data.earlier_training | {data.fingerprint: data.train.hashes}
    return orders.get(training["data_fingerprint"], data.train.hashes[:0])[: training["train_size"]]


def training_record(data: ImageData, images: ImageSplit, earlier: Json | None) -> Json:
    """Return the record of a model that has now seen `images`, besides those of its `earlier` record."""
    seen = np.union1d(trained_on(data, earlier), images.hashes)
    count = int(np.isin(data.train.hashes, seen).sum())
    return {"data_fingerprint": data.fingerprint, "train_size": count, "images": seen.tolist()}


def unseen_test_images(
    data: ImageData, training: Json | None, size: int, screener: ImageScreener, note: Callable[[str], None]
) -> ImageSplit:
    """Return the test images that the model has not seen. The first `size` are readable, and hold every class."""
    test = data.test
    if not _is_resumed_from_release_0_2(data):
        test = test.without(trained_on(data, training))
        for text in copies_notes("images", 0, len(data.test) - len(test), len(test)):
            note(text)
        test = test.take(with_rare_classes_first(test.labels, size))
    test = screener.screened(test, size)
    if not len(test):
        raise InputError(f"None of the test images in {data.name} can be read. Save them again as JPEG or PNG.")
    return test


def _is_resumed_from_release_0_2(data: ImageData) -> bool:
    """Return whether the run's stored cells were scored on the test split as it lies, which must then stay."""
    return data.name != DIGITS_DATA and is_by_name_and_size(data.fingerprint)


@dataclass(frozen=True)
class ImageSplits:
    held_out: ImageSplit
    calibration: ImageSplit
    proxy_pool: ImageSplit  # A search scores its candidates on a sample of these.
    proxy_size: int
    other_training: ImageSplit  # The model may have seen these.
    screener: ImageScreener
    development: ImageSplit | None = None  # These guide a shrink, and never calibrate.

    def for_calibration(self, count: int) -> ImageSplit:
        """Return the calibration images first, then the other unseen ones, and last the rest of the training split."""
        unseen = self.screener.first(self.calibration.followed_by(self.proxy_pool), count)
        return unseen.followed_by(self.screener.first(self.other_training, count - len(unseen)))

    def proxy(self, seed: int) -> ImageSplit:
        """Return a random sample whose classes take turns, since racing drops candidates on its first images."""
        order = np.random.default_rng(seed_from("proxy", seed)).permutation(len(self.proxy_pool))
        sample = self.screener.first(self.proxy_pool.take(order), self.proxy_size)
        return sample.take(stratified_order(sample.labels))


def stratified_order(labels: np.ndarray) -> np.ndarray:
    """Return an order in which every leading part holds each class in nearly its share of the whole."""
    position = np.empty(len(labels))
    for label, count in zip(*np.unique(labels, return_counts=True), strict=True):
        position[labels == label] = (np.arange(count) + 0.5) / count
    return np.argsort(position, kind="stable")


def split_images(
    data: ImageData,
    training: Json | None,
    test_size: int,
    calibration: int,
    proxy: int,
    development: int = 0,
    note: Callable[[str], None] = lambda text: None,
) -> ImageSplits:
    """Split images by the wanted sizes. `training` is the model's record of its fine-tuning, if it has one."""
    screener = ImageScreener(note)
    test = unseen_test_images(data, training, test_size, screener, note)
    held_out, spare_test = test.take(slice(test_size)), test.take(slice(test_size, None))
    wanted = development or calibration + proxy
    unseen = data.train.without(trained_on(data, training))
    if len(unseen) < len(data.train):
        pool = unseen if len(unseen) >= wanted else max(unseen, spare_test, key=len)
    elif len(spare_test) >= wanted:
        pool = spare_test
    else:
        pool = data.train
        if development or proxy:
            note(
                "The images that guide the search come from the training split, which the model may have seen. "
                "A smaller --test-size would leave unseen ones."
            )
    other = data.train if pool is spare_test else data.train.take(~np.isin(data.train.rows, pool.rows))
    pool = screener.screened(pool, calibration + proxy)
    if len(pool) < min(wanted, MIN_IMAGES):
        raise InputError(
            f"{data.name} has {len(pool)} images left that were neither trained on nor held out. "
            "Lower --test-size, or fine-tune with a smaller --train-size."
        )
    development_set = None
    if development:  # Only these images must be new to the model.
        count = min(development, len(pool) - 1, (len(pool) + len(other)) // 2)
        if not _is_resumed_from_release_0_2(data):
            pool = pool.take(with_rare_classes_last(pool.labels, count))
        development_set = screener.first(pool.take(slice(len(pool) - count, None)), count)
        pool = screener.screened(pool.take(slice(len(pool) - count)), calibration)
        proxy = 0
    elif len(pool) < wanted:
        proxy = min(proxy, len(pool) // 2)
        calibration = min(calibration, len(pool) - proxy)
        uses = f"{calibration} calibrate and {proxy} guide the search" if proxy else "they all calibrate"
        note(f"Only {len(pool)} images were neither trained on nor held out for the test: {uses}.")
    first, rest = pool.take(slice(calibration)), pool.take(slice(calibration, None))
    return ImageSplits(held_out, first, rest, proxy, other, screener, development_set)
