"""Data sets on the hub: what is sampled of them, and what is kept."""

import io
from collections import Counter
from pathlib import Path

import datasets
import numpy as np
import pytest
from PIL import Image

from prunelab import InputError
from prunelab.data.hub import explaining_failure
from prunelab.data.images import loading
from prunelab.data.images.loading import load_images
from prunelab.data.questions.probe import load_sources
from prunelab.data.text.windows import BROAD_PARTS, BUILT_IN_TEXT
from tests import tiny
from tests.data.reading import text_windows

PARAGRAPHS = BUILT_IN_TEXT.read_text().split("\n\n")
SORTED = [label for label in range(10) for _ in range(10 + 30 * (label == 3))]


def windows(source, count=3, window=8, **options):
    return text_windows(source, tiny.tokenizer(), window, count, **options)[0].tolist()


def put_images(hub, labels, shards, names="abcdefghij", test_from=150):
    def picture(number):
        Image.new("L", (2, 2), number).save(file := io.BytesIO(), "BMP")
        return {"bytes": file.getvalue(), "path": None}

    features = datasets.Features({"img": datasets.Image(), "label": datasets.ClassLabel(names=list(names))})
    parts = np.array_split(np.arange(len(labels)), shards)
    tables = [{"img": [picture(int(n)) for n in part], "label": [labels[n] for n in part]} for part in parts]
    test = tables[0] | {"img": [picture(test_from + int(n)) for n in parts[0]]}
    hub.put("org/photos", {"train": tables, "test": [test]}, features)
    return next(hub.folder("org/photos").glob("*/train-00000*")).stat().st_size


def test_text_that_was_drawn_serves_any_seed_offline_and_more_names_the_remedy(hub):
    hub.put("allenai/c4", {"train": [{"text": PARAGRAPHS}], "validation": [{"text": PARAGRAPHS[5:]}]}, config="en")
    assert windows("c4") == windows("builtin")
    drawn, other_seed, held_out = windows("c4", seed=0), windows("c4", seed=1), windows("c4", held_out=True)
    assert drawn != other_seed and held_out != windows("c4")
    hub.go_offline()
    assert [windows("c4", seed=0), windows("c4", seed=1), windows("c4", held_out=True)] == [drawn, other_seed, held_out]
    for source, count in (("c4", 200), ("wikitext2", 1)):
        with pytest.raises(InputError, match=r"HF_HUB_OFFLINE is set.*prunelab fetch"):
            windows(source, count)


def test_a_longer_text_goes_on_from_the_cached_rows_and_a_failure_offline_leaves_them(hub):
    hub.put("org/pages", {"train": [{"text": PARAGRAPHS}]})
    short = windows("org/pages")
    hub.go_offline()
    with pytest.raises(InputError, match="prunelab fetch"):
        windows("org/pages", 200)
    hub.go_offline(False)
    hub.downloads.clear()
    assert (windows("org/pages"), hub.downloads) == (short, [])
    assert windows("org/pages", 200) == windows("builtin", 200)
    hub.go_offline()
    assert windows("org/pages", 200) == windows("builtin", 200)


def test_a_whole_split_is_kept_until_the_hub_changes_or_the_copy_is_damaged(hub):
    hub.put("Salesforce/wikitext", {"test": [{"text": PARAGRAPHS}]}, config="wikitext-2-raw-v1")
    assert windows("wikitext2", None, held_out=True) == windows("builtin", None)
    hub.downloads.clear()
    assert (windows("wikitext2", None, held_out=True), hub.downloads) == (windows("builtin", None), [])
    hub.put("Salesforce/wikitext", {"test": [{"text": PARAGRAPHS[1:]}]}, config="wikitext-2-raw-v1")
    assert (changed := windows("wikitext2", None, held_out=True)) != windows("builtin", None)
    next(Path("cache/prunelab/data").iterdir()).write_text('{"commit')
    assert windows("wikitext2", None, held_out=True) == changed


def test_a_broken_row_of_a_streamed_text_is_set_aside_unless_most_are(hub):
    hub.put("org/pages", {"train": [{"text": [PARAGRAPHS[0], None, *PARAGRAPHS[1:]]}]})
    rows, notes = text_windows("org/pages", tiny.tokenizer(), 8, 40)
    assert rows.tolist() == windows("builtin", 40)
    assert notes == ["pages: set aside, since it holds no text (1 row: row 2)."]
    hub.put("org/table", {"train": [{"body": PARAGRAPHS}]})
    with pytest.raises(InputError, match="org/table, row 1: it holds no text"):
        windows("org/table")


def test_questions_are_kept_by_their_config(hub):
    for code in ("en", "de"):
        hub.put("google/xquad", {"validation": [{"question": [code], "answer": ["a"]}]}, config=f"xquad.{code}")
    hub.put("org/quiz", {"test": [{"question": ["usual"], "answer": ["a"]}]})
    hub.put("org/quiz", {"test": [{"question": ["harder"], "answer": ["a"]}]}, config="hard")
    online = load_sources(sources := ["xquad:en", "org/quiz", "org/quiz:hard"])
    hub.go_offline()
    assert load_sources(sources) == online
    assert [each.question for found in online.questions for each in found.questions] == ["en", "usual", "harder"]
    with pytest.raises(InputError, match="prunelab fetch"):
        load_sources(["xquad:de"])


def test_sorted_shards_give_every_class_in_proportion_also_offline(hub, monkeypatch):
    monkeypatch.setattr(loading, "SAMPLED_BYTES", 2 * put_images(hub, SORTED, 5))
    data = load_images("org/photos")
    assert Counter(data.train.labels.tolist()) == {label: 16 if label == 3 else 4 for label in range(10)}
    assert [SORTED[image.getpixel((0, 0))[0]] for image in data.train.images()] == data.train.labels.tolist()
    hub.go_offline()
    again = load_images("org/photos")
    assert (again.fingerprint, again.train.images()) == (data.fingerprint, data.train.images())
    with pytest.raises(InputError, match="prunelab fetch"):
        load_images("org/photos", whole=True)


@pytest.mark.parametrize("is_sorted", [False, True])
def test_a_run_of_the_first_release_finds_its_sample(hub, monkeypatch, is_sorted):
    labels = SORTED if is_sorted else np.random.default_rng(0).permutation(SORTED).tolist()
    monkeypatch.setattr(loading, "SAMPLED_BYTES", 3 * put_images(hub, labels, 5, test_from=0))
    then = {False: "10fccf89fd50c651", True: "609aeeb42b01d293"}[is_sorted]
    assert load_images("org/photos", pinned=then).fingerprint == then
    assert any("train-00001" in path for path in hub.downloads) == is_sorted  # a shard outside that sample


def test_declared_classes_that_differ_in_case_stay_apart(hub):
    put_images(hub, [0, 1, 2, 1], 1, names=["Cardigan", "cardigan", "crane"])
    assert sorted(load_images("org/photos").train.labels) == [0, 1, 1, 2]


@pytest.mark.parametrize("is_offline", [False, True])
def test_a_name_that_the_hub_lacks_may_be_a_mistyped_folder(hub, is_offline):
    Path("photos").mkdir()
    hub.go_offline(is_offline)
    with pytest.raises(InputError, match=r"Did you mean photos/\?"):
        load_images("phtos")


def test_the_hubs_own_words_are_given_whole():
    said = "word " * 100 + "end"
    with pytest.raises(InputError, match=said), explaining_failure("."):
        raise ConnectionError(f"{said}\nRequest ID: 1")


def test_the_broad_text_mixes_prose_code_chat_and_languages_by_their_shares(hub):
    tokenizer = tiny.tokenizer()
    for digit, (name, config, _) in enumerate(BROAD_PARTS):
        texts = [f"{digit} " * 400] * 4
        chats = [[{"role": "user", "content": text}, {"role": "assistant", "content": text}] for text in texts]
        columns = {"messages": chats} if "talk" in name else {"content" if "code" in name else "text": texts}
        hub.put(name, {"train": [columns]}, config=config or "default")
    drawn = windows("broad", 32, 64, seed=0)
    parts = [int(Counter(filter(str.isdigit, tokenizer.decode(row))).most_common(1)[0][0]) for row in drawn]
    assert Counter(parts) == {part: 2 * share for part, (*_, share) in enumerate(BROAD_PARTS)}
    assert set(parts[:16]) == set(parts[16:]) == set(range(len(BROAD_PARTS)))
    hub.go_offline()
    assert windows("broad", 32, 64, seed=0) == drawn
    with pytest.raises(InputError, match="no held-out part"):
        windows("broad", held_out=True)
