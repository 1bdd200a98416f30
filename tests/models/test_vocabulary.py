"""Cutting small tokenizers of each real kind, and saving them."""

import json
import shutil
from functools import cache

import numpy as np
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from prunelab.data.text.windows import BUILT_IN_TEXT
from prunelab.errors import InputError
from prunelab.exports.safetensors.tokenizer import named_ids, renumbered, stale_files, write_tokenizer
from prunelab.models.tokenizer.serialised import tokenizer_json
from prunelab.models.tokenizer.vocabulary import Vocabulary

TEXT = BUILT_IN_TEXT.read_text(encoding="utf-8")[:6000]
SEEN = " ".join(TEXT.split()[:25])
TEMPLATE = "{% for message in messages %}<turn>{{ message.role }}\n{{ message.content }}{% endfor %}"
BYTES = pre_tokenizers.ByteLevel.alphabet()
KINDS = ["gpt2", "roberta", "llama3", "whisper", "clip", "llama2", "gemma", "bert", "mpnet", "t5", "xlm-r"]
texts = st.lists(st.text(max_size=6) | st.sampled_from([*TEXT.split()[:400], " ", " ", "<turn>"])).map(" ".join)
quick = settings(max_examples=15, derandomize=True, deadline=None, database=None)


def trained(splitter, text=TEXT, **options):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = splitter
    backend.train_from_iterator([text], trainers.BpeTrainer(vocab_size=750, show_progress=False, **options))
    model = json.loads(backend.to_str())["model"]
    return sorted(model["vocab"], key=model["vocab"].get), [tuple(pair) for pair in model["merges"]]


def numbered(*tokens):
    return {token: index for index, token in enumerate(dict.fromkeys(tokens))}


def built(kind):
    if kind in ("bert", "mpnet"):
        tokens, _ = trained(pre_tokenizers.BertPreTokenizer(), TEXT.lower(), continuing_subword_prefix="##")
        unused = [f"[unused{index}]" for index in range(5)]
        if kind == "bert":
            return transformers.BertTokenizer(numbered("[PAD]", *unused, *tokens, "[UNK]", "[CLS]", "[SEP]", "[MASK]"))
        return transformers.MPNetTokenizer(numbered("<s>", "<pad>", "</s>", *unused, "[UNK]", *tokens, "<mask>"))
    if kind in ("t5", "xlm-r"):
        scored = [(token, -2 - index**0.3) for index, token in enumerate(trained(pre_tokenizers.Metaspace())[0])]
        if kind == "t5":
            first, last = ["<pad>", "</s>", "<unk>"], [("<extra_id_1>", 0.0), ("<extra_id_0>", 0.0)]
            return transformers.T5Tokenizer([(token, 0.0) for token in first] + scored + last, extra_ids=2)
        first = ["<s>", "<pad>", "</s>", "<unk>"]
        return transformers.XLMRobertaTokenizer([(token, 0.0) for token in first] + scored + [("<mask>", 0.0)])
    if kind in ("llama2", "gemma"):
        tokens, merges = trained(pre_tokenizers.Metaspace(), TEXT.replace("\n", " "))
        vocab = numbered("<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *tokens)
        return (transformers.LlamaTokenizer if kind == "llama2" else transformers.GemmaTokenizer)(vocab, merges)
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False)
    if kind == "clip":
        words = pre_tokenizers.Sequence([pre_tokenizers.Whitespace(), splitter])
        tokens, merges = trained(words, TEXT.lower(), end_of_word_suffix="</w>")
        letters = [letter + end for end in ("", "</w>") for letter in sorted(BYTES)]
        return transformers.CLIPTokenizer(numbered(*letters, *tokens, "<|startoftext|>", "<|endoftext|>"), merges)
    tokens, merges = trained(splitter, initial_alphabet=BYTES)
    if kind == "llama3":  # every way to join two tokens into a third, and a word that no merge reaches
        vocab = numbered(*tokens, "Ġzzqz")
        merges = [(t[:at], t[at:]) for t in tokens for at in range(1, len(t)) if t[:at] in vocab and t[at:] in vocab]
        backend = Tokenizer(models.BPE(vocab, merges, ignore_merges=True))
        backend.pre_tokenizer, backend.decoder = splitter, built("gpt2").backend_tokenizer.decoder
        return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", add_bos_token=True)
    name = {"gpt2": "GPT2Tokenizer", "roberta": "RobertaTokenizer", "whisper": "WhisperTokenizer"}[kind]
    tokenizer = getattr(transformers, name)(vocab=numbered(*tokens), merges=merges)
    if kind == "whisper":
        tokenizer.add_tokens(["<|startoftranscript|>", "<|notimestamps|>"], special_tokens=True)
        tokenizer.set_prefix_tokens()
    return tokenizer


@cache
def case(kind):
    tokenizer = built(kind)
    tokenizer.add_tokens(["<turn>"])
    tokenizer.chat_template, tokenizer.padding_side = TEMPLATE, "left"
    vocabulary = Vocabulary(tokenizer)
    counts = np.bincount(tokenizer.encode(SEEN), minlength=vocabulary.size)
    kept = vocabulary.choose(counts, len(vocabulary.required()) + 150)
    return tokenizer, vocabulary, kept, vocabulary.cut(kept)


@pytest.mark.parametrize("kind", KINDS)
@quick
@given(text=texts)
def test_any_text_decodes_as_before(kind, text):
    original, _, kept, cut = case(kind)
    before, after = original.encode(text), cut.encode(text)
    assert cut.decode(after) == original.decode(before)
    assert after.count(cut.unk_token_id) == before.count(original.unk_token_id)
    for word in text.split():
        if set(ids := original.encode(word)) <= set(kept):
            assert kept[cut.encode(word)].tolist() == ids


@pytest.mark.parametrize("kind", KINDS)
def test_seen_text_chat_and_settings_are_unchanged(kind):
    original, vocabulary, kept, cut = case(kind)
    assert len(cut) == len(kept) == len(vocabulary.required()) + 150 < len(original) == vocabulary.size
    assert (type(cut), cut.padding_side) == (type(original), "left")
    assert kept[cut.encode(SEEN)].tolist() == original.encode(SEEN)
    chat = [{"role": "user", "content": TEXT[-200:]}]
    before, after = (each.decode(each.apply_chat_template(chat, return_dict=False)) for each in (original, cut))
    assert after == before


@pytest.mark.parametrize("kind", KINDS)
def test_pieces_spell_each_token_in_its_place(kind):
    original, vocabulary, kept, cut = case(kind)
    pieces = vocabulary.pieces(kept)
    assert [pieces[old] for old in kept] == [[new] for new in range(len(kept))]
    assert all(pieces)
    ids = original.encode(TEXT[-1500:])
    assert cut.decode([piece for old in ids for piece in pieces[old]]) == original.decode(ids)


@pytest.mark.parametrize("kind", ["llama3", "bert", "t5"])
def test_the_count_is_exact_and_named_tokens_stay(kind):
    _, vocabulary, kept, _ = case(kind)
    named = max(set(range(vocabulary.size)) - set(kept))
    least = len(vocabulary.required([named]))
    for keep in (0, least + 1, least + 2, vocabulary.size - 1, vocabulary.size + 9):
        chosen = vocabulary.choose(np.arange(vocabulary.size) % 3, keep, also=[named, -1, 10**6])
        assert named in chosen
        assert len(chosen) == np.clip(keep, least, vocabulary.size)


def test_a_token_with_several_merges_keeps_the_one_that_builds_it():
    vocab, merges = numbered("a", "b", "c", "ab", "bc", "abc"), [("b", "c"), ("a", "b"), ("ab", "c"), ("a", "bc")]
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE(vocab, merges)))
    assert Vocabulary(tokenizer).required([vocab["abc"]]) == set(vocab.values()) - {vocab["ab"]}


@pytest.mark.parametrize("kind", KINDS)
def test_the_saved_folder_loads_and_holds_no_stale_id(kind, tmp_path):
    original, _, kept, cut = case(kind)
    source, draft = tmp_path / "source", tmp_path / "draft"
    original.save_pretrained(source)
    original.backend_tokenizer.model.save(str(source))
    config = json.loads((source / "tokenizer_config.json").read_bytes())
    config["added_tokens_decoder"] = {at: each.__getstate__() for at, each in original.added_tokens_decoder.items()}
    (source / "tokenizer_config.json").write_text(json.dumps(config))
    (source / "added_tokens.json").write_text(json.dumps({"<turn>": len(original) - 1}))
    (source / "tokenizer.model").write_bytes(b"old")
    shutil.copytree(source, draft)
    assert stale_files(draft) == ["tokenizer.model"]

    write_tokenizer(cut, draft)

    assert {path.name for path in source.iterdir()} - {path.name for path in draft.iterdir()} == {"tokenizer.model"}
    again = transformers.AutoTokenizer.from_pretrained(draft)
    assert (type(again), again.chat_template) == (type(original), TEMPLATE)
    text = TEXT[-300:] + "<turn> né 世界"
    assert again.encode(text) == cut.encode(text) == Tokenizer.from_file(str(draft / "tokenizer.json")).encode(text).ids
    assert json.loads((draft / "added_tokens.json").read_bytes()) == {"<turn>": len(kept) - 1}
    decoder = json.loads((draft / "tokenizer_config.json").read_bytes())["added_tokens_decoder"]
    assert all(cut.convert_ids_to_tokens(int(at)) == each["content"] for at, each in decoder.items())
    model = tokenizer_json(cut)["model"]
    if model["type"] == "BPE":
        vocab, merges = models.BPE.read_file(str(draft / "vocab.json"), str(draft / "merges.txt"))
        assert vocab == model["vocab"]
        assert merges == [tuple(pair) for pair in model["merges"]]
    if model["type"] == "WordPiece":
        assert models.WordPiece.read_file(str(draft / "vocab.txt")) == model["vocab"]


def test_truncation_of_an_earlier_call_is_not_saved(tmp_path):
    original, vocabulary, kept, _ = case("bert")
    original.save_pretrained(tmp_path)
    cut = vocabulary.cut(kept)
    cut(SEEN, truncation=True, max_length=4)
    write_tokenizer(cut, tmp_path)
    assert Tokenizer.from_file(str(tmp_path / "tokenizer.json")).truncation is None


def test_what_cannot_be_cut_is_refused():
    def wrapped(model):
        return transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(model))

    for tokenizer, cause in [
        (transformers.ByT5Tokenizer(), "no `tokenizers` backend"),
        (wrapped(models.BPE(numbered(*BYTES), [])), "only bytes"),
        (wrapped(models.WordLevel(numbered("?", "word"), "?")), "WordLevel"),
        (wrapped(models.BPE({"a": 0, "aa": 2}, [("a", "a")])), "gaps"),
    ]:
        with pytest.raises(InputError, match=cause):
            Vocabulary(tokenizer)
    _, vocabulary, kept, _ = case("gpt2")
    with pytest.raises(ValueError, match="required"):
        vocabulary.cut(kept[1:])


def test_a_class_that_fixes_an_id_is_refused():
    class Fixed(transformers.BertTokenizer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.backend_tokenizer.post_processor = original.backend_tokenizer.post_processor

    original, _, _, _ = case("bert")
    vocabulary = Vocabulary(Fixed(original.get_vocab()))
    with pytest.raises(InputError, match="post_processor"):
        vocabulary.cut(vocabulary.choose(np.zeros(vocabulary.size), 200))


def test_configs_are_renumbered():
    def config(a, b, c):
        return {
            "bos_token_id": -1,
            "eos_token_id": [a, b],
            "sep_token_id": None,
            "hidden_size": 20,
            "image_token_index": 99,
            "text_config": {"pad_token_id": c, "vocab_size": 40},
            "codec_config": {"bos_token_id": 10, "vocab_size": 2},
            "suppress_tokens": [a, c],
            "bad_words_ids": [[a, b]],
            "forced_decoder_ids": [[10, None], [20, b]],
            "sequence_bias": [[[a, c], 10]],
            "lang_to_id": {"<|en|>": b},
        }

    new_ids = {10: 0, 20: 1, 30: 2}
    assert renumbered(config(10, 20, 30), new_ids) == config(0, 1, 2)
    assert named_ids(config(10, 20, 30)) == {10, 20, 30, 99}
    gone = {"pad_token_id": 99, "suppress_tokens": [15, 20, 99], "bad_words_ids": [[10, 15], [30]]}
    assert renumbered(gone, new_ids) == {"pad_token_id": None, "suppress_tokens": [1], "bad_words_ids": [[2]]}
    with pytest.raises(ValueError, match="eos_token_id"):
        renumbered({"eos_token_id": 15}, new_ids)


def test_where_room_is_scarce_a_word_seen_once_does_not_displace_a_common_one():
    _, vocabulary, _, _ = case("bert")
    optional = sorted(set(range(vocabulary.size)) - vocabulary.required())
    counts = np.zeros(vocabulary.size)
    counts[optional[-60:]], counts[optional[-1]] = 1, 500
    kept = vocabulary.choose(counts, len(vocabulary.required()) + 60)
    assert {optional[0], optional[-1]} <= set(kept)
