import struct
from pathlib import Path

import datasets
import numpy as np
import pytest
from PIL import Image, ImageOps

from prunelab import InputError
from prunelab.data.images import loading, pixels
from prunelab.data.images.loading import load_images
from prunelab.evaluate.image_splits import split_images, stratified_order, training_images
from tests.data.pictures import distinct_image, save


def pictures(count):
    return [distinct_image() for _ in range(count)]


def test_class_folders_as_they_come():
    exif = Image.Exif()
    exif[0x0112] = 6
    save("set/Train/cat/grey.PNG", Image.new("L", (5, 5), 200))
    save("set/Train/cat/deep.png", Image.fromarray(np.full((4, 4), 200 << 8, np.uint16)))
    save("set/Train/dog/alpha.png", Image.new("RGBA", (6, 8), (200, 200, 200, 255)))
    save("set/Train/dog/print.JPG", Image.new("RGB", (8, 8), (200, 200, 200)).convert("CMYK"))
    save("set/val/Dog/turned.jpeg", exif=exif)
    save("set/Train/.ipynb_checkpoints/stray.png")
    Path("set/Train/cat/._grey.PNG").write_bytes(b"resource fork")
    Path("set/Train/cat/Thumbs.db").write_bytes(b"x")
    data = load_images("set")
    assert (data.classes, sorted(data.train.labels), list(data.test.labels)) == (["cat", "dog"], [0, 0, 1, 1], [1])
    assert all(image.mode == "RGB" and abs(np.asarray(image).mean() - 200) < 3 for image in data.train.images())
    assert data.test.images()[0].size == (7, 9)


def test_without_splits_a_balanced_fifth_is_held_out_and_only_what_is_used_is_decoded():
    for number in range(20):
        save(f"set/{'ab'[number % 2]}/{number}.png")
    data = load_images("set")
    assert (sorted(data.test.labels), len({*data.train.rows, *data.test.rows})) == ([0, 0, 1, 1], 20)
    Path("set/a/0.png").write_bytes(b"not a picture")
    data = load_images("set")
    with pytest.raises(InputError, match=r"Cannot read .*a/0\.png"):
        data.train.images(), data.test.images()


def test_images_that_cannot_be_decoded_get_no_role_and_are_named():
    for split, count in (("train", 12), ("test", 6)):
        for number in range(count):
            save(f"set/{split}/{'ab'[number % 2]}/{split}{number}.png")
    Path("set/test/a/page.png").write_text("<html>")
    Image.effect_noise((64, 64), 50).save(cut := Path("set/train/b/cut.jpg"))
    cut.write_bytes(cut.read_bytes()[:900])
    notes = []
    roles = split_images(load_images("set"), None, 100, 2, 0, 4, notes.append)
    assert [len(each.images()) for each in (roles.held_out, roles.development)] == [6, len(roles.development)]
    assert len(roles.for_calibration(100).images()) + len(roles.development) == 12
    assert "a/page.png (it is not an image)" in notes[0] and "b/cut.jpg (image file is truncated" in notes[-1]


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_every_orientation_is_undone_as_pillow_undoes_it(name, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    save(name, exif=exif)
    with Image.open(name) as image:
        assert pixels.open_image({"path": name, "bytes": None}, 0).tobytes() == ImageOps.exif_transpose(image).tobytes()


def test_a_tag_of_the_wrong_type_does_not_keep_a_photo_from_being_turned():
    tags = struct.pack(">HHIHH", 0x112, 3, 1, 8, 0) + struct.pack(">HHI4s", 0x11B, 2, 4, b"300")
    save("a.jpg", exif=b"Exif\0\0MM\0*" + struct.pack(">IH", 8, 2) + tags + bytes(4))
    assert pixels.open_image({"path": "a.jpg", "bytes": None}, 0).size == (7, 9)


def test_an_image_past_the_limit_is_named(monkeypatch):
    monkeypatch.setattr(pixels, "MAX_PIXELS", 50)
    save("big.png")
    with pytest.raises(InputError, match=r"big\.png.*over the limit"):
        pixels.open_image({"path": "big.png", "bytes": None}, 0)


@pytest.mark.parametrize(
    ("name", "kind", "white"),
    [
        ("a.pgm", np.uint16, 65535),
        ("a.tif", np.uint16, 65535),
        *(("a.tif", np.float32, white) for white in (1, 1.5, 255, 4095, 65535)),
        ("a.tif", np.int32, 255),
        ("a.tif", np.int32, 1 << 20),
    ],
)
def test_deep_and_float_images_keep_their_greys(name, kind, white):
    save(name, Image.fromarray((np.array([[0, 0.2, 0.6, 1]]) * white).astype(kind)))
    greys = np.asarray(pixels.open_image({"path": name, "bytes": None}, 0))[0, :, 0]
    assert greys.tolist() == pytest.approx([0, 51, 153, 255], abs=1)


def test_a_scale_that_is_guessed_gets_a_note():
    save("set/a.tif", Image.fromarray(np.array([[-1000, 0, np.nan, 3000]], np.float32)))
    save("set/b.tif")
    data = load_images("set", unlabelled=True)
    assert data.notes == [f"set: {pixels.UNKNOWN_RANGE}: a.tif."]
    greys = np.asarray(pixels.open_image({"path": "set/a.tif", "bytes": None}, 0))[0, :, 0]
    assert greys.tolist() == [0, 64, 64, 255]


def test_a_stored_split_goes_by_its_whole_name(hub):
    features = datasets.Features({"img": datasets.Image(), "label": datasets.ClassLabel(names=["a", "b"])})
    sizes = {"train": 10, "test_shifted": 2, "validation": 4}
    splits = {name: [{"img": pictures(n), "label": [0, 1] * (n // 2)}] for name, n in sizes.items()}
    hub.put("org/photos", splits, features)
    files = "".join(f"  - split: {name}\n    path: default/{name}-*\n" for name in sizes)
    card = f"---\nconfigs:\n- config_name: default\n  data_files:\n{files}---\n"
    (hub.folder("org/photos") / "README.md").write_text(card)
    data = load_images("org/photos")
    assert (len(data.train), len(data.test)) == (10, 4)
    assert data.notes == ["photos: the images come from train and validation, and not from test_shifted."]


def test_of_many_parquet_shards_in_the_hubs_schema_only_some_are_read(monkeypatch, tmp_path):
    features = datasets.Features({"img": datasets.Image(), "label": datasets.ClassLabel(names=["zebra", "ant"])})
    for name in [f"train-0000{n}-of-00005" for n in range(5)] + ["test-00000-of-00001"]:
        table = datasets.Dataset.from_dict({"img": pictures(6), "label": [0, 1] * 3}, features=features)
        table.to_parquet(tmp_path / f"set/data/{name}.parquet")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(
        loading, "SAMPLED_BYTES", 2 * (tmp_path / "set/data/train-00000-of-00005.parquet").stat().st_size
    )
    sampled, whole = load_images(str(tmp_path / "set")), load_images(str(tmp_path / "set"), whole=True)
    assert (len(sampled.train), len(whole.train), sampled.classes) == (12, 30, ["zebra", "ant"])
    assert len(load_images(str(tmp_path / "set/data/test-00000-of-00001.parquet")).train) == 4


@pytest.mark.parametrize(("train_size", "test_size"), [(None, 2000), (1437, 100), (1400, 2000)])
def test_no_image_has_two_roles(train_size, test_size):
    data = load_images("digits")
    training = training_images(data, train_size)
    roles = split_images(data, {"data_fingerprint": data.fingerprint, "train_size": len(training)}, test_size, 64, 64)
    rows = np.concatenate([each.rows for each in (training, roles.calibration, roles.proxy(0), roles.held_out)])
    assert len(set(rows)) == len(rows)
    assert list(roles.proxy(0).rows) != list(roles.proxy(1).rows)


@pytest.mark.parametrize("fitted_on", [None, 2, 11])
def test_more_images_than_are_unseen_come_from_the_training_split(fitted_on, tmp_path):
    for split, shades in {"train": range(12), "test": range(100, 110)}.items():
        for shade in shades:
            (folder := tmp_path / split / str(shade % 2)).mkdir(parents=True, exist_ok=True)
            Image.new("L", (2, 2), shade).save(folder / f"{shade}.png")
    data = load_images(str(tmp_path))
    roles = split_images(data, fitted_on and {"data_fingerprint": data.fingerprint, "train_size": fitted_on}, 4, 4, 0)

    def shades_of(split):
        return [each.getpixel((0, 0))[0] for each in split.images()]

    unseen, everything = shades_of(roles.calibration) + shades_of(roles.proxy_pool), roles.for_calibration(1000)
    shades = shades_of(everything)
    assert sorted(shades) == sorted({*range(12), *unseen})
    assert shades[: len(unseen)] == unseen
    assert set(shades).isdisjoint(shades_of(roles.held_out))
    assert everything.labels.tolist() == [each % 2 for each in shades]
    assert all(shades_of(roles.for_calibration(count)) == shades[:count] for count in (3, len(unseen) + 1))


@pytest.mark.slow
def test_cifar(real_data):
    data = load_images(str(real_data / "cifar10"))
    assert (len(data.train), len(data.test), data.classes[0]) == (20000, 5000, "airplane")


@pytest.mark.parametrize(
    ("folders", "sizes"), [([""], (8, 2)), (["only"], (8, 2)), (["Train", "val"], (10, 10)), (["test"], (8, 2))]
)
def test_images_without_classes_are_read_only_if_asked_for(folders, sizes):
    for name in (f"set/{folder}/{number}.png" for folder in folders for number in range(10)):
        save(name)
    data = load_images("set", unlabelled=True)
    assert (data.classes, len(data.train), len(data.test.images())) == ([], *sizes)
    assert not data.train.labels.any() and not data.test.labels.any()
    with pytest.raises(InputError, match="class"):
        load_images("set")


def test_a_hub_set_with_no_label_column(hub):
    features = datasets.Features({"img": datasets.Image()})
    hub.put("org/photos", {"train": [{"img": pictures(5)}, {"img": pictures(5)}]}, features)
    with pytest.raises(InputError, match="a label column"):
        load_images("org/photos")
    data = load_images("org/photos", unlabelled=True)
    assert (data.classes, len(data.train), len(data.test.images())) == ([], 8, 2)
    hub.go_offline()
    assert load_images("org/photos", unlabelled=True).fingerprint == data.fingerprint


def test_allowing_unlabelled_images_changes_nothing_for_labelled_ones():
    for number in range(10):
        save(f"set/train/{'ab'[number % 2]}/{number}.png")
    save("set/test/hidden.png")
    both = [load_images("set", unlabelled=each) for each in (False, True)]
    first, second = [(each.fingerprint, each.classes, [*each.train.rows], [*each.test.rows]) for each in both]
    assert first == second


@pytest.mark.parametrize("seed", range(5))
def test_every_leading_part_of_a_stratified_order_holds_each_class_in_its_share(seed):
    rng = np.random.default_rng(seed)
    labels = rng.choice(6, 200, p=rng.dirichlet(np.full(6, 5)))
    order = stratified_order(labels)
    assert sorted(order) == list(range(200))
    seen = np.eye(6)[labels[order]].cumsum(0)
    assert np.abs(seen - np.arange(1, 201)[:, None] * seen[-1] / 200).max() < 1.5
