"""Small tokenizers with the steps of published ones, trained on a text that has all their hard cases."""

import json

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, trainers

from lehr.data.tokenizer import Tokenizer

TEXTS = [
    "The glass cools slowly, and it's DONE when they'LL say so: camelCase, a/b/\n",
    "1 22 333 4444 1234567 3.14159 in 2024, and x2y",
    "a  b   c    d\t\te ",
    "one\ntwo\n\nthree \n \n\n  four\r\n\n",
    "🙂🙂 👩‍🔬 Kühlofen größer 玻璃很热。",
    "if (x != y) { return -1; } // ...",
    "<s>a</s> b<|end|>\nc <|end|><|end|>",
]
SPECIAL = ["<unk>", "<s>", "</s>", "<|end|>"]

_LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN2 = _LLAMA3.replace("{1,3}", "")
_QWEN3_5 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_GPT4O = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False)
_MARK_SPACES = normalizers.Replace(" ", "▁")


def split_by(pattern, behavior="isolated", invert=False):
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), behavior, invert), to_bytes])


KINDS = {
    "gpt2": {"pre_tokenizer": _BYTES},
    "smollm": {"pre_tokenizer": pre_tokenizers.Sequence([pre_tokenizers.Digits(True), _BYTES])},
    "llama3": {"pre_tokenizer": split_by(_LLAMA3), "ignore_merges": True},
    "olmo2": {"pre_tokenizer": split_by(_LLAMA3, "removed", invert=True)},
    "qwen2": {"pre_tokenizer": split_by(_QWEN2), "normalizer": normalizers.NFC()},
    "qwen3.5": {"pre_tokenizer": split_by(_QWEN3_5), "normalizer": normalizers.NFC()},
    "tekken": {"pre_tokenizer": split_by(_TEKKEN), "ignore_merges": True},
    "phi4-mini": {"pre_tokenizer": split_by(_GPT4O, "removed", invert=True)},
    "llama2": {
        "normalizer": normalizers.Sequence([normalizers.Prepend("▁"), _MARK_SPACES]),
        "byte_fallback": True,
    },
    "gemma": {
        "normalizer": _MARK_SPACES,
        "pre_tokenizer": pre_tokenizers.Split(" ", "merged_with_previous"),
        "byte_fallback": True,
    },
    "mistral": {
        "pre_tokenizer": pre_tokenizers.Metaspace(prepend_scheme="first", split=False),
        "byte_fallback": True,
    },
}


def tokenizer_like(kind, template=None, added=(), **changes):
    """Its merges cross the places where the rule cuts, so that a wrong rule gives other ids."""
    steps = {"normalizer": None, "pre_tokenizer": None} | KINDS[kind] | changes
    falls_back = steps.get("byte_fallback", False)
    backend = tokenizers.Tokenizer(models.BPE(unk_token="<unk>" if falls_back else None))
    if falls_back:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(split=False)
        backend.decoder = decoders.Sequence(
            [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        )
    else:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = decoders.ByteLevel()
    alphabet = [] if falls_back else pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=600,
        special_tokens=SPECIAL,
        initial_alphabet=alphabet,
        max_token_length=6,
        show_progress=False,
    )
    backend.train_from_iterator(TEXTS[:-1], trainer)
    backend.normalizer = steps["normalizer"]
    backend.pre_tokenizer = steps["pre_tokenizer"]
    parts = json.loads(backend.to_str())
    model = parts["model"]
    model |= {"byte_fallback": falls_back, "ignore_merges": steps.get("ignore_merges", False)}
    if falls_back:
        model["vocab"] |= {f"<0x{byte:02X}>": len(model["vocab"]) + byte for byte in range(256)}
    backend = tokenizers.Tokenizer.from_str(json.dumps(parts))
    backend.add_tokens(list(added))
    return Tokenizer.parse(backend.to_str(), settings={"chat_template": template} if template else {})
