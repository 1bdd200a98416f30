"""Images that a table lists."""

from pathlib import Path

import pytest

from prunelab import InputError
from prunelab.data.images.loading import load_images
from tests.data.pictures import fill, placed, save, tops

LABELS = {f"images/{number}.png": ["cat", "Bär"][number % 2] for number in range(6)}


def write(name, header, rows, encoding="utf-8"):
    Path("set", name).write_text("\n".join([header, *(",".join(row) for row in rows)]), encoding=encoding)


@pytest.mark.parametrize("source", ["set", "set/labels.csv"])
@pytest.mark.parametrize("written", ["images/{}.png", "images\\{}.png", "./images/{}.png", "{}.png", "{}"])
def test_a_table_is_read_by_itself_or_found_in_its_folder(source, written):
    fill("images", 6)
    write("labels.csv", "file_name,label", [(written.format(n), label) for n, label in enumerate(LABELS.values())])
    data = load_images(source)
    assert placed(data) == LABELS
    assert data.labels_found_in == ("labels.csv" if source == "set" else None)


@pytest.mark.parametrize("source", ["set", "set/labels.csv"])
def test_named_columns_and_an_encoding_hold_also_beside_other_folders(source):
    fill("images masks", 6)
    write("labels.csv", "Datei,Art", LABELS.items(), "cp1252")
    assert placed(load_images(source, "labels.csv=cp1252", {"image": "Datei", "label": "Art"})) == LABELS
    with pytest.raises(InputError, match="no column 'Klasse', only Datei, Art"):
        load_images(source, "cp1252", {"image": "Datei", "label": "Klasse"})


def test_rows_and_images_that_are_left_out_are_named():
    fill("images", 8)
    write("labels.csv", "path,class", [*LABELS.items(), ("9.png", "cat"), ("6.png", ""), ("0.png", "dog")])
    data = load_images("set")
    assert placed(data) == LABELS
    assert data.notes == [
        "set/labels.csv: set aside, since its image is missing (1 row: line 8).",
        "set/labels.csv: set aside, since it has no label (1 row: line 9).",
        "set/labels.csv: set aside, since an earlier row names the same image (1 row: line 10).",
        "set: the images and their classes are taken from labels.csv.",
        "set: files that are skipped, since no row with a label names them: images/6.png, images/7.png.",
    ]


@pytest.mark.parametrize("layout", ["column", "paths", "tables", "metadata"])
def test_splits_come_from_a_column_the_paths_or_a_table_each(layout):
    fill("train test", 2)
    rows = {split: [(f"{split}/0.png", "0"), (f"{split}/1.png", "1.0")] for split in ("train", "test")}
    if layout == "column":
        write("all.csv", "image,label,split", [(*row, split.title()) for split in rows for row in rows[split]])
    elif layout == "paths":
        write("all.csv", "image,label", [*rows["train"], *rows["test"]])
    for split in rows if layout in ("tables", "metadata") else ():
        name = f"{split}.csv" if layout == "tables" else f"{split}/metadata.csv"
        write(name, "image,label", rows[split] if layout == "tables" else [("0.png", "0"), ("1.png", "1")])
    data = load_images("set")
    assert (data.classes, tops(data, data.train), tops(data, data.test)) == (["0", "1"], {"train"}, {"test"})


def test_a_column_called_set_that_names_no_split_divides_nothing():
    fill("images", 6)
    write("labels.csv", "file,label,set", [(*row, str(place)) for place, row in enumerate(LABELS.items())])
    data = load_images("set/labels.csv")
    assert (placed(data), data.notes) == (LABELS, ["labels.csv: columns that are not used: set."])


def test_another_label_or_split_is_other_data():
    fill("cat dog", 2)
    fingerprints = set()
    for last, cut in (("dog", 2), ("cat", 2), ("dog", 3)):
        rows = [("cat/0.png", "cat"), ("dog/0.png", "dog"), ("cat/1.png", "cat"), ("dog/1.png", last)]
        write("t.csv", "file,label,split", [(*row, "train" if n < cut else "test") for n, row in enumerate(rows)])
        fingerprints.add(load_images("set/t.csv").fingerprint)
    assert len(fingerprints) == 3


def test_a_run_that_began_without_the_table_goes_on_without_it():
    fill("images", 6)
    (before,) = load_images("set", unlabelled=True).earlier_training
    write("labels.csv", "file,label", LABELS.items())
    assert load_images("set", unlabelled=True).classes == ["Bär", "cat"]
    assert load_images("set", unlabelled=True, pinned=before).fingerprint == before


def test_what_is_refused_names_the_cause():
    fill("images", 6)
    write("a.csv", "file,label", LABELS.items())
    write("b.csv", "file,label", LABELS.items())
    with pytest.raises(InputError, match=r"each of a\.csv, b\.csv could give the classes"):
        load_images("set")
    save("set/more/0.png")
    for header, rows, message in (
        ("file,label", [("0.png", "cat")], "line 2: several images have that name"),
        ("file,label", [("x.png", "cat")], "line 2: its image is missing"),
        ("file,label", [], "lists no images"),
        ("file,Art", LABELS.items(), "--columns label=NAME"),
        ("Datei,Art", LABELS.items(), "--columns image=NAME,label=NAME"),
    ):
        write("a.csv", header, rows)
        with pytest.raises(InputError, match=message):
            load_images("set/a.csv")


@pytest.mark.parametrize(("on_disk", "written"), [("\u00e9", "e\u0301"), ("e\u0301", "\u00e9")])
def test_accents_in_a_name_may_be_stored_either_way(on_disk, written):
    fill(on_disk, 2)
    save(f"set/{on_disk}.png")
    write("t.csv", "file,label", [(f"{written}/0.png", "a"), (f"{written}/1.png", "a"), (f"{written}.png", "b")])
    assert len(placed(load_images("set/t.csv"))) == 3


def test_a_label_that_may_be_a_slip_is_mended_or_set_aside():
    fill("images", 6)
    write("t.csv", "file,label", zip(LABELS, ["cat", "Cat", "cat.", "C", "C++", "NaN"], strict=True))
    assert load_images("set/t.csv").notes == [
        "t.csv: set aside, since the label 'NaN' stands for none (1 row: line 7).",
        "t.csv: the label 'cat.' is read as 'cat' (1 row: line 4).",
    ]
