"""No example is tested on twice, or after it trained or calibrated the model, and a changed input is never reused."""

import os
import shutil
from collections import Counter
from pathlib import Path

import datasets
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from prunelab import InputError
from prunelab.data import contents
from prunelab.data.images.loading import load_images
from prunelab.data.overlap import HeldOutTexts, is_marked, phrase_marks, seen_windows
from prunelab.data.strata import with_rare_classes_first
from prunelab.data.text.examples import Example
from prunelab.evaluate.image_splits import split_images, training_images, training_record
from prunelab.evaluate.splits import split_examples
from prunelab.files import digest
from tests import tiny
from tests.data.pictures import distinct_image, fill, placed
from tests.data.reading import lines, text_windows

INSTRUCTION = "Read the ticket below and say in one short sentence which team should handle it: "


def files_of(data, *splits):
    return {Path("set", name).read_bytes() for name in placed(data, *splits)}


def test_test_images_that_are_training_images_leave_the_test():
    fill("train/a train/b test/a test/b")
    shutil.copy("set/train/a/0.png", "set/test/a/renamed.png")
    shutil.copy("set/test/b/0.png", "set/test/b/again.png")
    data = load_images("set")
    assert (len(data.train), len(data.test), len(files_of(data))) == (6, 6, 12)
    assert data.notes == [
        "1 of the images repeat another one, and are left out.",
        "1 of the test images are also training images, and are left out of the test.",
    ]
    shutil.rmtree("set/test")
    shutil.copytree("set/train", "set/test")
    with pytest.raises(InputError, match="All 6 test images are copies of training images"):
        load_images("set")


def test_copies_in_a_set_without_splits_fall_on_one_side():
    fill("a b", 20)
    for file in list(Path("set").rglob("*.png")):
        for copy in range(3):
            shutil.copy(file, file.with_stem(f"{file.stem}-{copy}"))
    data = load_images("set")
    assert len(data.train) + len(data.test) == len(files_of(data)) == 40
    assert 4 <= len(data.test) <= 12


def test_what_a_model_was_fitted_on_stays_out_of_the_test_when_the_data_grows():
    fill("a b", 30)
    before = load_images("set")
    fitted = training_images(before, None)
    record, seen = training_record(before, fitted, None), files_of(before, fitted)
    fill("a/more b/more", 7)
    data, notes = load_images("set"), []
    roles = split_images(data, record, 100, 4, 0, 8, notes.append)
    assert (overlap := len(seen & files_of(data, data.test))) > 0
    assert not seen & files_of(data, roles.held_out, roles.development)
    assert notes == [f"{overlap} of the test images are also training images, and are left out of the test."]


def test_a_record_of_fine_tuning_from_release_0_2_is_honoured():
    fill("a b", 30)
    files = sorted(Path("set").rglob("*.png"), key=str)
    stored = digest([(os.path.relpath(each, "set"), each.stat().st_size) for each in files])
    then, data = load_images("set", pinned=stored), load_images("set")
    roles = split_images(data, {"data_fingerprint": stored, "train_size": 40}, 100, 100, 0)
    assert then.fingerprint == stored
    assert files_of(data, roles.calibration) == files_of(then, then.train.take(slice(40, None)))


def rewrite(path, write):
    """Change a file as `rsync --inplace --times` would, so that its inode and modification time stay."""
    before = Path(path).stat()
    write(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_large_set_is_hashed_once_and_again_where_it_changed(monkeypatch):
    monkeypatch.setattr(contents, "CACHED_ABOVE_BYTES", 0)
    monkeypatch.setattr(contents, "SETTLED_SECONDS", 0)
    read, hash_file = [], contents._file_hash
    monkeypatch.setattr(contents, "_file_hash", lambda file: read.append(file.name) or hash_file(file))
    Path("set").mkdir()
    for shade in range(5):
        Image.new("L", (2, 2), shade).save(f"set/{shade}.bmp")
    before = load_images("set", unlabelled=True).fingerprint
    read.clear()
    assert (load_images("set", unlabelled=True).fingerprint, read) == (before, [])
    rewrite("set/3.bmp", Image.new("L", (2, 2), 99).save)
    assert load_images("set", unlabelled=True).fingerprint != before
    assert read == ["3.bmp"]


@pytest.mark.parametrize("source", ["set/train.parquet", "set"])
def test_one_edited_row_of_a_parquet_file_is_read_and_changes_the_fingerprint(source):
    pictures = [distinct_image() for _ in range(200)]

    def write(path):
        datasets.Dataset.from_dict({"image": pictures, "label": [0, 1] * 100}).to_parquet(path)

    write("set/train.parquet")
    before = load_images(source)
    pictures[101] = Image.new("RGB", (3, 3))
    rewrite("set/train.parquet", write)
    data = load_images(source)
    assert data.fingerprint != before.fingerprint
    assert (3, 3) in {each.size for each in data.train.images() + data.test.images()}


def examples(texts, label="x"):
    return [Example(text, None, label, (label,)) for text in texts]


def test_texts_are_distinct_whatever_their_case_and_spacing():
    train, test = examples(["Seen it", "one", "two", "two"]), examples(["seen  IT", "new", "New", "newer"])
    roles = split_examples(train, test, 10, spares_some=True, development=1)
    assert sorted(each.text.lower() for each in roles.held_out) == ["new", "newer"]
    assert sorted(each.text for each in roles.spare + roles.development) == ["Seen it", "one", "two"]
    assert [each[:22] for each in roles.notes] == ["2 of the examples repe", "1 of the test examples"]
    with pytest.raises(InputError, match="All 3 test examples are copies"):
        split_examples(train, train, 10, spares_some=True)
    with pytest.raises(InputError, match="too few distinct"):
        split_examples([], examples(["same"] * 50), 10, spares_some=True, development=5)


def test_a_rare_class_reaches_every_role():
    rows = examples(map(str, range(3980))) + examples("abcdefghijklmnopqrst", "fraud")
    roles = split_examples([], rows, 100, spares_some=True, development=100)
    found = [Counter(each.gold for each in part) for part in (roles.held_out, roles.development, roles.spare)]
    assert [each.total() for each in found] == [100, 100, 3800]
    assert found[0]["fraud"] >= 1 and found[1]["fraud"] == 8 and found[2]["fraud"] >= 8


@given(st.lists(st.sampled_from("aaaaaaaabbbbcd"), max_size=60), st.integers(0, 70))
def test_a_sample_holds_each_class_that_has_two_examples(labels, count):
    order = with_rare_classes_first(labels := np.array(labels), count)
    assert sorted(order) == list(range(len(labels)))
    if count >= 2 * len(set(labels)):
        assert set(labels[order[:count]]) >= {each for each, size in Counter(labels).items() if size > 1}


def test_the_sample_of_balanced_classes_stays_as_drawn():
    labels = np.random.default_rng(0).integers(10, size=1000)
    assert with_rare_classes_first(labels, 200, 8).tolist() == list(range(1000))


def test_a_held_out_text_is_found_by_its_own_words():
    texts = [
        INSTRUCTION + "my parcel is wet",
        INSTRUCTION + "the lift has stopped",
        "Hello there",
        "请把这封信翻译成法语",
    ]
    index = HeldOutTexts(texts)
    assert index.found_in(f"user: {texts[0].upper()}!") == {texts[0]}
    assert index.found_in("sentence which team should handle it:\nthe lift has stopped. Facilities") == {texts[1]}
    assert index.found_in("hello, there\n他说请把这封信翻译成法语吧") == set(texts[2:])
    assert index.found_in(f"Hello there, all. {INSTRUCTION}nobody came") == set()


def test_marks_of_a_calibration_text_recognise_only_what_it_held():
    marks = phrase_marks(f"[INST] {INSTRUCTION}my parcel is wet [/INST]")
    found = [is_marked(each, marks) for each in (INSTRUCTION + "My parcel is wet.", INSTRUCTION + "my car", "wet")]
    assert found == [True, False, False]


def test_calibration_text_loses_the_records_and_lines_that_are_tested():
    asked, tokenizer = ["Why is the harbour closed today?", "Name three kinds of rope."], tiny.tokenizer()
    chats = [[{"role": "user", "content": each}, {"role": "assistant", "content": each[::-1]}] for each in asked]
    Path("a.jsonl").write_text(lines(*({"messages": each} for each in chats)))
    Path("a.txt").write_text("\n\n".join(asked))
    for name, rest in (
        ("a.jsonl", tokenizer.apply_chat_template(chats[1], tokenize=False)),
        ("a.txt", f"\n{asked[1]}"),
    ):
        tokens, notes = text_windows(name, tokenizer, 1, tested=HeldOutTexts(asked[:1]))
        assert tokenizer.decode(tokens.ravel()) == rest
        assert "left out of calibration as part of the test" in notes[0]
        with pytest.raises(InputError, match=r"[01] tokens left to calibrate on"):
            text_windows(name, tokenizer, 4, tested=HeldOutTexts(asked))


def test_windows_are_seen_at_any_offset_but_not_for_a_shared_opening():
    windows = np.random.default_rng(0).integers(1000, size=(6, 200))
    windows[:, :60] = windows[0, :60]
    other_chat = np.concatenate([windows[0, :60], np.arange(140)])
    seen = seen_windows(windows, [other_chat, windows.ravel()[330:530]])
    assert seen.tolist() == [False, True, True, False, False, False]
    assert seen_windows(np.tile(windows[0], (3, 1)), [windows[0]]).all()
