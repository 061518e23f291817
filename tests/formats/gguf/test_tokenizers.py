"""llama.cpp cuts a text into lehr's ids, and a tokenizer that it cannot follow is refused."""

import json
from pathlib import Path

import pytest
from tokenizers import AddedToken, normalizers, pre_tokenizers

from lehr import Refusal
from lehr.data.tokenizer import Tokenizer, trained_definition
from lehr.formats.gguf.vocabulary import Vocabulary
from lehr.generation import prompt_ids
from tests.support.files import REPOSITORY
from tests.support.inputs import BYTES, word_tokenizer
from tests.support.llama_cpp import exported, needs_llama_cpp, saved_model, serving
from tests.support.published_tokenizers import KINDS, TEXTS, split_by, tokenizer_like

PROSE = (REPOSITORY / "CONTRIBUTING.md").read_text(encoding="utf-8")
STRIPPING = [AddedToken(text, rstrip=True, normalized=False, special=True) for text in ("</s>", "<|end|>")]
TOKENIZERS = {
    "bytes": lambda: BYTES,
    "trained": lambda: Tokenizer.parse(trained_definition([PROSE, *TEXTS, *TEXTS], 900)).with_tokens(
        ["Kühlofen", "<|end|>"]
    ),
    "llama3-with-start": lambda: tokenizer_like("llama3").with_leading_bos(),
    "phi3": lambda: tokenizer_like("llama2", added=[*STRIPPING, AddedToken("<|endoftext|>", special=True)]),
} | {kind: lambda kind=kind: tokenizer_like(kind) for kind in KINDS.keys() - {"mistral"}}


def edited(tokenizer, edit):
    parts = json.loads(tokenizer.definition)
    edit(parts["model"])
    return Tokenizer.parse(json.dumps(parts))


def words():
    word_tokenizer(["a", "b"])
    return Tokenizer.load(Path("tokenizer.json"))


REFUSED = {
    "WordLevel": words,
    "Lowercase": lambda: tokenizer_like("gpt2", normalizer=normalizers.Lowercase()),
    "NFKC": lambda: tokenizer_like("llama2", normalizer=normalizers.NFKC()),
    "[a-z]+": lambda: tokenizer_like("gpt2", pre_tokenizer=split_by("[a-z]+")),
    '"add_prefix_space": true': lambda: tokenizer_like("gpt2", pre_tokenizer=pre_tokenizers.ByteLevel()),
    '"split": true': lambda: tokenizer_like("mistral", pre_tokenizer=pre_tokenizers.Metaspace()),
    "`byte_fallback`": lambda: edited(
        tokenizer_like("llama2"), lambda model: model.update(byte_fallback=False)
    ),
    "<0xC3>": lambda: edited(tokenizer_like("llama2"), lambda model: model["vocab"].pop("<0xC3>")),
    "no merge": lambda: edited(tokenizer_like("gemma"), lambda model: model["merges"].pop()),
    "`ignore_merges: true`": lambda: edited(
        tokenizer_like("qwen2", ignore_merges=True), lambda model: model["merges"].pop()
    ),
}


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize("kind", sorted(TOKENIZERS))
def test_llama_cpp_gives_lehrs_ids(kind):
    saved = saved_model(TOKENIZERS[kind](), name="like phi-3")  # by which llama.cpp would strip spaces
    tokenizer = saved.tokenizer()
    with serving(exported(saved)) as server:
        for text in (*TEXTS, "  leading spaces", "unseen: ℵ ☃ \x7f", PROSE):
            assert server.ids(text) == prompt_ids(tokenizer, text), text


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize("template", [None, "<s>[INST] {{ messages[-1].content }} [/INST]"])
def test_a_space_before_only_the_first_piece_is_right_for_chats_or_else_for_plain_text(template, caplog):
    tokenizer = tokenizer_like("mistral", template)
    text = "<s>[INST] The glass [/INST]" if template else "The glass"
    with serving(exported(saved_model(tokenizer))) as server:
        assert server.ids(text) == tokenizer.encode(text)
    assert "space before" in caplog.text


@pytest.mark.parametrize("reason", REFUSED)
def test_what_llama_cpp_would_cut_otherwise_is_refused_by_name(reason):
    with pytest.raises(Refusal) as refusal:
        Vocabulary.of(REFUSED[reason](), [])
    assert reason in str(refusal.value)


def test_a_token_that_takes_spaces_is_refused_where_a_chat_has_some_beside_it():
    tokenizer = tokenizer_like("gpt2", added=STRIPPING[1:])
    (notice,) = Vocabulary.of(tokenizer, ["a<|end|>b"]).notices()
    assert "`<|end|>` (`rstrip`)" in notice
    with pytest.raises(Refusal, match="rstrip"):
        Vocabulary.of(tokenizer, ["a<|end|>\nb"])
