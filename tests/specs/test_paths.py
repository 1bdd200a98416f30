"""The files that a spec names, and their encodings."""

import os
from pathlib import Path

import pytest

from prunelab import InputError, load_spec
from prunelab.errors import shortened
from prunelab.files import encoding_of

PROBE = {"kind": "probe", "model": "org/model", "method": "wanda", "sparsity": 0.5, "data": "builtin"}
PRUNE = {"kind": "prune", "model": "org/model", "sparsity": 0.5}
LATIN_1 = os.fsdecode(b"caf\xe9.csv")


@pytest.fixture(autouse=True)
def files(runs):
    Path("photos/cat").mkdir(parents=True)
    Path("link").symlink_to("gone")
    Path("circle").symlink_to("circle")
    for name in ("a.csv", "b.txt", "c.parquet", LATIN_1):
        Path(name).touch()


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"data": "link"}, "link is a link to gone, which does not exist"),
        ({"data": "circle"}, "circle is a link"),
        ({"out": "circle/x"}, "cannot follow"),
        ({"data": LATIN_1}, "data: it holds a name or text that is not UTF-8"),
        ({"out": "\ud83d"}, "out: it holds a name or text that is not UTF-8"),
        ({"data": "\ud83d"}, "data: it holds a name or text that is not UTF-8"),
        ({"data": "~nobody-here/x"}, "There is no user nobody-here"),
        ({"out": "~nobody-here/x"}, "There is no user nobody-here"),
        ({"data": "phtos/"}, r"Did you mean photos/\?"),
        ({"data": "./phtos/cat"}, r"Did you mean photos/cat/\?"),
        ({"data": "a.csv", "encoding": "a.cvs=cp1252"}, "Did you mean 'a.csv'"),
        ({"data": "a.csv", "encoding": ".=cp1252"}, "unknown file"),
        ({"encoding": "hex"}, "unknown encoding"),
        ({"encoding": "cp1252,utf-16"}, "two encodings"),
    ],
)
def test_a_bad_name_gets_a_message_that_can_be_printed(values, message):
    with pytest.raises(InputError, match=message) as caught:
        load_spec(PRUNE | values)
    str(caught.value).encode()


def test_the_home_folder_is_expanded(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    spec = load_spec(PRUNE, data="~/photos", out="~/small")
    assert (spec.data, spec.out) == (str(tmp_path / "photos"), str(tmp_path / "small"))


@pytest.mark.parametrize("name", ["a.csv", "./a.csv", "../{folder}/a.csv", "{path}/a.csv", "*.csv"])
def test_a_file_is_named_for_its_encoding_as_it_was_for_the_data(name, tmp_path):
    setting = f"{name.format(folder=tmp_path.name, path=tmp_path)}=Windows-1252, UTF16"
    spec = load_spec(PROBE, data="a.csv", calibration="b.txt", encoding=setting)
    assert [encoding_of(Path(each), spec.encoding) for each in (*spec.data, spec.calibration)] == ["cp1252", "utf-16"]


@pytest.mark.parametrize(
    ("calibration", "encoding", "is_refused"),
    [
        ("b.txt", "cp1252", True),
        ("b.txt", "utf-8", False),
        ("b.txt", "a.csv=cp1252", False),
        ("b.txt", "cp1252,b.txt=utf-8", False),
        ("a.csv", "cp1252", False),
        ("c.parquet", "cp1252", False),
        ("builtin", "cp1252", False),
    ],
)
def test_one_encoding_for_several_files_is_refused(calibration, encoding, is_refused):
    settings = {"data": "a.csv", "calibration": calibration, "encoding": encoding}
    if is_refused:
        with pytest.raises(InputError, match=r"would apply to a.csv and b.txt.* as in a.csv=cp1252,b.txt=cp1252"):
            load_spec(PROBE, **settings)
    else:
        assert load_spec(PROBE, **settings).encoding == encoding


def test_a_long_message_is_cut_between_words():
    assert (shortened("one two\nthree", 13), shortened("one two three", 10)) == ("one two three", "one two…")
