"""Recordings and their transcripts."""

from pathlib import Path

import numpy as np
import pytest
import soundfile

from prunelab import InputError
from prunelab.data.audio import loading
from prunelab.data.audio.loading import Recording, load_audio
from prunelab.files import digest


def tone(rate):
    return np.sin(2 * np.pi * 440 * np.arange(rate // 4) / rate) / 2


def record(*names, rate=8000, channels=1):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(name, np.tile(tone(rate)[:, None], channels), rate)


def said(recordings):
    return [(each.path.name, each.transcript) for each in recordings]


@pytest.mark.parametrize(("name", "rate"), [("a.WAV", 44100), ("ä.flac", 16000), ("a.ogg", 22050), ("a.mp3", 48000)])
def test_any_format_comes_as_mono_at_the_rate_asked(name, rate):
    record(f"set/{name}", rate=rate, channels=2)
    (recording,) = load_audio("set").test
    samples = recording.samples(16000)
    assert (samples.dtype, recording.transcript, recording.seconds) == (np.float32, None, pytest.approx(0.25, abs=1e-3))
    assert np.abs(samples[200:3800] - tone(16000)[200:3800]).max() < 0.05


def test_a_metadata_table_by_its_folder_or_itself():
    record("set/Train/a.wav", "set/test/b.wav", "set/test/c.wav", "set/test/unlisted.wav")
    rows = "File_Name;Transcription\nTrain\\a.wav;NA\n./test/c.wav;one, two\ntest/b.wav;7\ntest/gone.wav;x\n"
    Path("set/metadata.csv").write_text(rows)
    data = load_audio("set")
    assert (said(data.train), said(data.test)) == ([("a.wav", "NA")], [("c.wav", "one, two"), ("b.wav", "7")])
    assert "missing or empty (1 row: line 5)" in data.notes[0] and "no transcript: test/unlisted.wav" in data.notes[1]
    assert load_audio("set/metadata.csv").fingerprint == data.fingerprint
    Path("set/own.jsonl").write_text('{"Datei": "test/b.wav", "Satz": "sieben"}')
    assert said(load_audio("set/own.jsonl", columns={"audio": "Datei", "gold": "Satz"}).test) == [("b.wav", "sieben")]


def test_text_files_beside_the_recordings_and_librispeech():
    record("set/a.wav", "set/deep/b.flac", "libri/dev-clean/1/2/1-2-0.flac", "libri/train-clean-100/3/4/3-4-0.flac")
    Path("set/a.TXT").write_bytes("\ufeffone\r\ntwo\r\n".encode())
    Path("set/deep/b.flac.txt").write_text("three")
    Path("set/deep/back").symlink_to(Path("set").resolve())
    for name, content in (("._a.wav", "fork"), ("memo.m4a", "x"), ("empty.wav", "")):
        Path("set", name).write_text(content)
    data = load_audio("set")
    assert (data.train, said(data.test)) == ([], [("a.wav", "one two"), ("b.flac", "three")])
    assert data.notes[0].endswith(": empty.wav, memo.m4a.")
    Path("libri/dev-clean/1/2/1-2.trans.txt").write_text("1-2-0 HELLO THERE\n")
    data = load_audio("libri")
    assert (said(data.train), said(data.test)) == ([("3-4-0.flac", None)], [("1-2-0.flac", "HELLO THERE")])


def test_a_folder_with_a_table_for_each_split():
    record(*(f"set/clips/{name}.wav" for name in "abc"))
    for split, rows in {"train": "a.wav\teins", "dev": "b.wav\tzwei", "other": "c.wav\tdrei"}.items():
        Path(f"set/{split}.tsv").write_text(f"path\tsentence\n{rows}\n")
    Path("set/test_scores.csv").write_text("model,rate\nours,0.1\n")
    data = load_audio("set")
    assert (said(data.train), said(data.test)) == ([("a.wav", "eins")], [("b.wav", "zwei")])


def test_damaged_recordings_are_set_aside_by_name():
    record("set/a.wav", "set/d.wav")
    Path("set/b.wav").write_text("no sound")
    soundfile.write("set/c.wav", np.full(100, np.nan), 8000, "FLOAT")
    data, notes = load_audio("set"), []
    assert "cannot be read as sound: b.wav" in data.notes[-1]
    assert [each.path.name for each in loading.first_readable(data.test, 2, notes.append)] == ["a.wav", "d.wav"]
    assert notes == ["Recordings that are damaged or empty are set aside: c.wav."]


def test_the_fingerprint_follows_the_sound_unless_a_run_began_with_names_and_sizes():
    record("set/a.wav")
    stored = digest([], [("a.wav", Path("set/a.wav").stat().st_size, None)])
    before = load_audio("set").fingerprint
    soundfile.write("set/a.wav", -tone(8000), 8000)
    assert load_audio("set").fingerprint != before
    assert load_audio("set", pinned=stored).fingerprint == stored


def test_what_is_refused_names_the_cause(monkeypatch):
    record("set/a.wav", "set/b.wav")
    monkeypatch.setattr(loading, "MAX_SECONDS", 0)
    with pytest.raises(InputError, match=r"a\.wav is longer than the limit"):
        Recording(Path("set/a.wav"), None).samples(16000)
    for rows, message in (
        ("file_name,text\nc.wav,x", r"line 2: the file is missing.*c\.wav"),
        ("file_name,text,sentence\na.wav,x,y", "could be the transcript.*--columns"),
        ("a.wav|x", "no header"),
    ):
        Path("set/metadata.csv").write_text(rows)
        with pytest.raises(InputError, match=message):
            load_audio("set")
    monkeypatch.setattr(loading, "MAX_FILES", 2)
    with pytest.raises(InputError, match="limit of 2"):
        load_audio("set")


@pytest.mark.parametrize(("on_disk", "written"), [("\u00e9", "e\u0301"), ("e\u0301", "\u00e9")])
def test_accents_in_a_name_may_be_stored_either_way(on_disk, written):
    record(f"set/{on_disk}.wav")
    Path("set/metadata.csv").write_text(f"file_name,text\n{written}.wav,one", encoding="utf-8")
    assert [each.transcript for each in load_audio("set").test] == ["one"]
