import json
import os
from copy import deepcopy
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from prunelab import InputError
from prunelab.data.text.windows import BUILT_IN_TEXT
from tests import tiny
from tests.data.reading import lines, text_windows

TEXT = BUILT_IN_TEXT.read_text()
PARAGRAPHS = TEXT.split("\n\n")


def windows(source, count=3, **options):
    return text_windows(source, tiny.tokenizer(), 32, count, **options)[0]


def test_the_first_windows_are_the_texts_first_tokens_however_it_was_saved():
    Path("windows.txt").write_bytes(("\ufeff" + TEXT.replace("\n", "\r\n")).encode())
    Path("lines.jsonl").write_text("\n".join(json.dumps({"Text": each}) for each in PARAGRAPHS))
    expected = tiny.tokenizer()(TEXT, add_special_tokens=False)["input_ids"][:320]
    assert windows("windows.txt", 10).ravel().tolist() == windows("lines.jsonl", 10).ravel().tolist() == expected


def test_a_seed_draws_windows_that_do_not_overlap():
    everything = windows("builtin", None).tolist()
    places = [[everything.index(row) for row in windows("builtin", seed=seed).tolist()] for seed in (0, 0, 1)]
    assert places[0] == places[1] != places[2]
    assert len(set(places[0])) == 3


def test_chat_messages_go_through_the_template():
    Path("chat.jsonl").write_text(json.dumps({"messages": [{"role": "user", "content": TEXT}]}))
    assert tiny.tokenizer().decode(windows("chat.jsonl")[0]).startswith("<s>user: This text")


def test_text_shorter_than_a_window_is_refused():
    Path("short.txt").write_text("Too short.")
    with pytest.raises(InputError, match="less than a window of 32"):
        windows("short.txt")


@pytest.mark.parametrize(
    ("name", "hub_id"), [("c4", ("allenai/c4", "en")), ("wikitext2", ("Salesforce/wikitext", "wikitext-2-raw-v1"))]
)
def test_hub_text_is_streamed_and_joined_by_blank_lines(hub, name, hub_id):
    hub.put(hub_id[0], {"train": [{"text": PARAGRAPHS}]}, config=hub_id[1])
    assert np.array_equal(windows(name, 12), windows("builtin", 12))


@pytest.mark.parametrize(
    "record",
    [
        {"conversations": [{"from": "human", "value": "Go on.\n\nNow."}, {"from": "gpt", "value": PARAGRAPHS[0]}]},
        {"instruction": "Go on.", "input": "Now.", "output": PARAGRAPHS[0]},
    ],
    ids=["sharegpt", "alpaca"],
)
def test_other_chat_layouts_give_the_same_tokens_as_messages(record, hub):
    messages = [{"role": "user", "content": "Go on.\n\nNow."}, {"role": "assistant", "content": PARAGRAPHS[0]}]
    Path("chat.jsonl").write_text(json.dumps({"messages": messages}))
    Path("other.json").write_text(json.dumps([record]))
    hub.put("org/chats", {"train": [{key: [value] for key, value in record.items()}]})
    expected = windows("chat.jsonl").tolist()
    assert windows("other.json").tolist() == windows("org/chats").tolist() == expected
    hub.go_offline()
    assert windows("org/chats").tolist() == expected


def read(source, tokenizer=None, **options):
    """All of its text, and the notes."""
    tokenizer = tokenizer or tiny.tokenizer()
    tokens, notes = text_windows(source, tokenizer, 1, **options)
    return tokenizer.decode(tokens.ravel()), notes


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".parquet"):
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(content), name)
        else:
            Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())


def test_a_folder_of_text_files_each_in_its_own_encoding():
    write({"set/a.txt": "Größe".encode("cp1252"), "set/b.TXT": "süß".encode("utf-16"), "set/in/c.md": "été"})
    write({"set/d.pdf": "x", "set/.hidden.txt": "x", os.fsdecode(b"set/caf\xe9.txt"): "x"})
    text, notes = read("set", encoding="a.txt=cp1252,*.TXT=utf-16")
    assert text == "Größe\n\nsüß\n\nété"
    assert notes == [
        "set: 1 .pdf file is not read: d.pdf.",
        "set: files that are skipped, since their names are not UTF-8: caf\\xe9.txt.",
    ]
    with pytest.raises(InputError, match=r"--encoding a\.txt=cp1252"):
        read("set")


def test_parquet_and_a_downloaded_set_give_the_split_that_is_wanted():
    write({f"set/data/{split}-0.parquet": [{"text": split}, {"text": "end"}] for split in ("train", "test", "val")})
    write({"set/README.md": "A card.", "set/dataset_info.json": "{}"})
    assert read("set/data/val-0.parquet") == ("val\n\nend", [])
    assert (read("set")[0], read("set", held_out=True)[0]) == ("train\n\nend", "test\n\nend")
    assert read("set")[1] == [
        "set: files that are skipped, since they describe the data set: README.md, dataset_info.json.",
        "set: files that are skipped, since they are not of the train split: data/test-0.parquet, data/val-0.parquet.",
    ]


def test_a_record_that_cannot_be_used_is_set_aside_unless_most_cannot():
    half = {"text": "half \ud83d"}
    write({"a.jsonl": lines({"text": "one"}, half, {"text": "two"}), "b.jsonl": lines(half)})
    note = "a.jsonl: set aside, since half of a \\u surrogate pair is not text (1 row: line 2)."
    assert read("a.jsonl") == ("one\n\ntwo", [note])
    with pytest.raises(InputError, match=r"b\.jsonl, record 1: half of a"):
        read("b.jsonl")


def test_a_conversation_that_the_template_refuses_gets_a_message():
    tokenizer = deepcopy(tiny.tokenizer())
    tokenizer.chat_template = "{{ raise_exception('Roles must alternate.') }}"
    write({"a.json": lines([{"conversations": [{"from": "gpt", "value": "Hi"}]}])})
    with pytest.raises(InputError, match=r"record 1: the model's chat template refuses it \(Roles must alternate\)"):
        read("a.json", tokenizer)


def test_a_logged_tool_call_reaches_the_template_as_it_expects():
    call = {"function": {"name": "stock", "arguments": '{"count": 2}'}}
    parts = [{"type": "text", "text": "How"}, {"type": "text", "text": "many?"}]
    log = [{"role": "user", "content": parts, "tool_calls": None}, {"role": "assistant", "tool_calls": [call]}]
    write({"a.jsonl": lines({"messages": [*log, {"role": "tool", "content": None}]})})
    tokenizer = deepcopy(tiny.tokenizer())
    for arguments, expected in (("arguments | items | list", "[('count', 2)]"), ("arguments + ''", '{"count": 2}')):
        tokenizer.chat_template = (
            "{% for m in messages %}{{ m.role }}={{ m.content }}"
            "{% if 'tool_calls' in m %}{{ m.tool_calls[0].function." + arguments + " }}{% endif %};{% endfor %}"
        )
        assert read("a.jsonl", tokenizer) == (f"user=How\nmany?;assistant={expected};tool=;", [])


def test_an_encoding_that_names_no_file_is_refused_for_a_folder_of_several():
    write({"set/a.txt": "Größe".encode("cp1252"), "set/b.txt": "süß"})
    with pytest.raises(InputError, match=r"would apply to 2 files.*--encoding set=cp1252"):
        read("set", encoding="cp1252")
    assert read("set", encoding="cp1252,b.txt=utf-8")[0] == "Größe\n\nsüß"


def test_a_table_gives_its_column_of_text_or_else_all_that_it_holds():
    write({"a.csv": 'id,Text\n1,"one, two"\n2,three', "b.csv": "id,word\n1,one"})
    assert read("a.csv") == ("one, two\n\nthree", [])
    note = "b.csv: no column is called text, so it is read whole, with its header and its separators."
    assert read("b.csv") == ("id,word\n1,one", [note])
