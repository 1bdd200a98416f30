"""Which folders are splits, which are classes, and what is passed over."""

import os
from pathlib import Path

import pytest

from prunelab import InputError
from prunelab.data.images.loading import load_images
from prunelab.files import digest
from tests.data.pictures import fill, placed, save, tops


@pytest.mark.parametrize(
    ("folders", "train", "test"),
    [
        ("seg_train/cat seg_train/dog seg_test/cat seg_test/dog", "seg_train", "seg_test"),
        (
            "seg_train/seg_train/cat seg_train/seg_train/dog seg_test/seg_test/cat seg_pred/seg_pred",
            "seg_train",
            "seg_test",
        ),
        ("training_set/cat training_set/dog test_set/cat test_set/dog", "training_set", "test_set"),
        ("train/cat train/dog test_set/cat test_set/dog", "train", "test_set"),
        ("train/images/cat train/images/dog val/images/cat val/images/dog", "train", "val"),
        ("train/cat train/dog val/cat/2020 val/cat/2021", "train", "val"),
        ("train/cat train/dog val/cat val/dog test", "train", "val"),
        ("train/cat train/dog val/cat val/dog test/unknown", "train", "val"),
        ("train/cat train/dog val/cat val/dog test_v2/cat test_v2/dog", "train", "val"),
        ("train/cat/images train/dog/images val/images", "train", "train"),
        ("train/cat train/dog test/test", "train", "train"),
        ("train/cat train/dog holdout/cat holdout/dog", "train", "train"),
        ("train/cat train/dog unlabelled plots outputs/1 outputs/2", "train", "train"),
        ("training_data/cat training_data/dog test_images/cat test_images/dog", "training_data", "test_images"),
    ],
)
def test_splits_are_known_by_the_class_folders_in_them(folders, train, test):
    fill(folders)
    data = load_images("set")
    assert (data.classes, tops(data, data.train), tops(data, data.test)) == (["cat", "dog"], {train}, {test})
    assert all(label in name.split("/") for name, label in placed(data).items())
    unused = {each.partition("/")[0] for each in folders.split()} - {train, test}
    assert all(f"{each}/" in " ".join(data.notes) for each in unused)


@pytest.mark.parametrize(
    "folders",
    [
        "bus car train",
        "car train",
        "invalid valid",
        "invalid/2020 invalid/2021 valid/2020 valid/2021",
        "bus/city bus/school car/sedan car/van train/diesel train/steam",
        "car train train/extra",
        "bullet_train/day bullet_train/night cat/day cat/night test_tube/day test_tube/night",
        "cat/test cat/train dog/test dog/train",
    ],
)
def test_a_class_may_have_a_splits_name(folders):
    fill(folders)
    data = load_images("set")
    assert len(placed(data)) == 3 * len(folders.split())
    assert all(name.startswith(f"{label}/") for name, label in placed(data).items())
    assert len(data.notes) == bool({"train", "valid"} & set(data.classes))


def test_a_folder_that_could_be_either_is_a_split_and_says_so():
    fill("car train/diesel train/steam")
    assert load_images("set").notes == [
        "set: 3 of its images are skipped, since they lie outside what is taken for the splits (train): car/.",
        "set: if train is a class and not a split, give its folder another name.",
    ]


def test_a_class_called_train_inside_the_splits():
    fill("train/car train/train test/train")
    data = load_images("set")
    assert (data.classes, set(placed(data, data.test).values())) == (["car", "train"], {"train"})


@pytest.mark.parametrize("folders", ["train test", "train/train test/test", "seg_train seg_test", "train test extra"])
def test_flat_splits_are_no_classes(folders):
    fill(folders)
    data = load_images("set", unlabelled=True)
    train, test, *_ = (each.partition("/")[0] for each in folders.split())
    assert (data.classes, tops(data, data.train), tops(data, data.test)) == ([], {train}, {test})
    with pytest.raises(InputError, match="fewer than two class folders"):
        load_images("set")


@pytest.mark.parametrize(
    ("folders", "is_sure"),
    [("cat dog", True), ("train/a train/b", True), ("train x", False), ("val/x/a val/x/b", False)],
)
def test_classes_that_may_not_be_meant_can_be_given_up(folders, is_sure):
    fill(folders)
    assert load_images("set").labels_found_in == (None if is_sure else "the folders of set")


@pytest.mark.parametrize("others", ["", "test", "train_more/a train_more/b", "test_v2/a test_v2/b", "plots/x"])
def test_the_fingerprint_that_models_and_runs_recorded_holds(others):
    names = ["Train/B/1.png", "Train/B/x/0.png", "Train/B/y.png", "Train/a/1.png", "val/B/1.png", "val/a/1.png"]
    for name in names:
        save(f"set/{name}")
    fill(others)
    data = load_images("set")
    assert list(data.earlier_training) == [digest([(name, Path("set", name).stat().st_size) for name in names])]
    assert list(placed(data)) == [names[place] for place in (2, 0, 1, 3, 4, 5)]


def test_the_folder_around_the_set_is_refused_with_the_one_to_give():
    fill("archive/cat archive/dog")
    with pytest.raises(InputError, match="inside archive read as classes or splits, give it as --data"):
        load_images("set")


def test_files_that_are_not_read_are_counted_and_named():
    fill("cat dog")
    for name in ("cat/a.heic", "dog/b.HEIC", "labels.xml", "cat/.DS_Store"):
        Path("set", name).write_bytes(b"x")
    save("set/loose.png")
    save(os.fsdecode(b"set/cat/caf\xe9.png"))
    Path("set/dog/gone.png").symlink_to("nowhere.png")
    Path("set/dog/self.png").symlink_to("self.png")
    data = load_images("set")
    assert len(placed(data)) == 6
    assert data.notes == [
        "set: files that are skipped, since they are links to nothing: dog/gone.png, dog/self.png.",
        "set: 2 .heic files are not read: cat/a.heic, dog/b.HEIC.",
        "set: 1 .xml file is not read: labels.xml.",
        "set: files that are skipped, since their names are not UTF-8: cat/caf\\xe9.png.",
        "set: files that are skipped, since they lie in no class folder: loose.png.",
    ]


def test_a_folder_of_heic_files_is_refused_by_cause():
    Path("set/cat").mkdir(parents=True)
    Path("set/cat/a.heic").write_bytes(b"x")
    with pytest.raises(InputError, match=r"no images that can be read.*1 \.heic file is not read"):
        load_images("set")


def test_linked_folders_are_read_but_not_in_a_circle():
    fill("cat dog", 2)
    save("elsewhere/more.png")
    save("birds/more.png")
    for name, target in (("cat/linked", "elsewhere"), ("bird", "birds"), ("dog/back", "set"), ("dog/up", ".")):
        Path("set", name).symlink_to(Path(target).resolve())
    found = placed(load_images("set"))
    assert (len(found), found["cat/linked/more.png"], found["bird/more.png"]) == (6, "cat", "bird")


def test_a_folder_that_cannot_be_opened_is_named(monkeypatch):
    def scandir(folder, real=os.scandir):
        if str(folder).endswith("lost+found"):
            raise PermissionError(13, "Permission denied")
        return real(folder)

    fill("cat dog lost+found")
    monkeypatch.setattr(os, "scandir", scandir)
    assert load_images("set").notes == ["set: folders that are skipped, since they cannot be opened: lost+found."]
    with pytest.raises(InputError, match="Permission denied"):
        load_images("set/lost+found")
