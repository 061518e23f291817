import json
import random
from pathlib import Path

import pytest
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers, trainers

from lehr import Refusal
from lehr.data import pieces
from lehr.data.tokenizer import Tokenizer, byte_definition, trained_definition
from tests.support.inputs import EOS, sentences, word_tokenizer, write_jsonl


def test_bytes_are_their_own_ids():
    tokenizer, text = Tokenizer.parse(byte_definition()), "".join(map(chr, range(600))) + " 玻璃🔥"
    assert tokenizer.encode(text) == list(text.encode())
    assert tokenizer.decode(tokenizer.encode(text)) == text
    assert (tokenizer.size, tokenizer.eos_id) == (257, EOS)


def test_a_trained_tokenizer_repeats_and_loses_nothing():
    definition = trained_definition(sentences(300), 300)
    assert definition == trained_definition(sentences(300), 300)
    tokenizer = Tokenizer.parse(definition)
    assert tokenizer.decode(tokenizer.encode(" unseen\t玻璃\n")) == " unseen\t玻璃\n"
    assert [tokenizer.id_of(role) for role in ("pad", "bos", "eos")] + [tokenizer.size] == [0, 1, 2, 300]
    assert tokenizer.encode("<|unk|><|system|><|tool_result|><|end_of_turn|>") == [3, 4, 8, 9]


def test_the_end_token_is_the_first_known_one_unless_named():
    word_tokenizer(["a"], ["<|eos|>", "</s>", "<|eot_id|>", "[END]"])
    assert Tokenizer.load(Path("tokenizer.json")).settings["eos_token"] == "</s>"
    assert Tokenizer.load(Path("tokenizer.json"), eos="[END]").eos_id == 4
    Path("tokenizer_config.json").write_text(json.dumps({"eos_token": {"content": "<|eot_id|>"}}))
    assert Tokenizer.load(Path()).eos_id == 3
    word_tokenizer(["a"], ["[END]"])
    with pytest.raises(Refusal, match=r"tokenizer\.eos"):
        Tokenizer.load(Path("tokenizer.json"))


def test_a_tokenizers_truncation_and_padding_are_ignored():
    backend = word_tokenizer(["a"])
    backend.enable_truncation(3)
    backend.enable_padding(length=20)
    assert Tokenizer.parse(backend.to_str()).encode("a " * 10) == [0] * 10


def sentencepiece_like(legacy):
    backend = tokenizers.Tokenizer(models.BPE(unk_token="</s>"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    trainer = trainers.BpeTrainer(vocab_size=90, special_tokens=["</s>"], show_progress=False)
    backend.train_from_iterator([*sentences(100), "\n"], trainer)
    if legacy:
        backend.pre_tokenizer = None
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return backend.to_str()


@pytest.mark.parametrize("kind", ["byte-level", "metaspace", "prepending"])
def test_a_document_in_pieces_gets_the_ids_of_the_whole(monkeypatch, kind):
    texts = sentences(100)
    definition = (
        trained_definition(texts, 330) if kind == "byte-level" else sentencepiece_like(kind == "prepending")
    )
    tokenizer, rng = Tokenizer.parse(definition), random.Random(0)
    for _ in range(20):
        monkeypatch.setattr(pieces, "PIECE_CHARS", rng.randint(30, 90))
        text = "".join(line + rng.choice([" ", "\n\n", "   "]) for line in rng.sample(texts, 10))
        size = rng.randint(1, 200)
        parts = list(pieces.pieces(text[start : start + size] for start in range(0, len(text), size)))
        assert len(parts) > 3
        encoded = pieces.encode_pieces(tokenizer, [(context, piece) for context, piece, _ in parts])
        assert [token for ids in encoded for token in ids] == tokenizer.encode(text)


def test_text_without_spaces_is_cut_and_kept(monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_CHARS", 7)
    tokenizer, text = Tokenizer.parse(trained_definition(["ab" * 50], 280)), "ab" * 40 + "玻璃。" * 9
    parts = [(context, piece) for context, piece, _ in pieces.pieces([text])]
    assert max(len(piece) for _, piece in parts) == 7
    assert (
        tokenizer.decode([token for ids in pieces.encode_pieces(tokenizer, parts) for token in ids]) == text
    )


def test_ids_on_both_sides_of_16_bits_survive(space):
    word_tokenizer([f"w{n}" for n in range(65_535)], ["</s>", "<added>"])
    write_jsonl("data.jsonl", ["w65534 <added> w7"] * 20)
    space.write(
        tokenizer="tokenizer.json", eval="off", sources={"data": {"path": "data.jsonl", "shuffle": False}}
    )
    assert space.json("batch", "run.yaml")["rows"][0]["input_ids"][:4] == [65_534, 65_536, 7, 65_535]


def test_an_id_beyond_the_table_is_refused_and_a_larger_table_is_not(space):
    message = space.refusal("model.vocab_size=200")
    assert all(part in message for part in ("sources.data", "id 256", "200 rows"))
    space.train("model.vocab_size=320")
    assert space.weights()["model.embed_tokens.weight"].shape[0] == 320
    assert space.json("generate", "out", "--temperature", 100, "--seed", 1)["text"]


def test_a_tokenizer_that_cannot_spell_the_text_is_named(space):
    word_tokenizer(["<unk>", "glass"])
    assert "no tokens for much of this text" in space.lehr("plan", "run.yaml", "tokenizer=tokenizer.json").err
    backend = tokenizers.Tokenizer(models.WordLevel({"</s>": 0}, "absent"))
    backend.save("tokenizer.json")
    assert "sources.data: the tokenizer cannot encode" in space.refusal("tokenizer=tokenizer.json")
