"""Small texts, tokenizers and settings that tests train on."""

import json
import os
import random
from pathlib import Path

import tokenizers
from tokenizers import models, pre_tokenizers

from lehr.data.tokenizer import Tokenizer, byte_definition

EOS = 256  # of the `bytes` tokenizer
WORDS = ("the", "glass", "cools", "slowly", "in", "a", "long", "kiln", "and", "keeps", "its", "shape")
BYTES = Tokenizer.parse(byte_definition())
THREE_PHASES = [
    {"name": "one", "steps": 4, "seq_len": 16, "mix": {"data": 1}},
    {"name": "two", "steps": 4, "seq_len": 32, "mix": {"other": 1}, "reset_optimizer": True},
    {"name": "three", "steps": 4, "seq_len": 64, "mix": {"data": 1, "other": 3}, "lr": {"peak": 1e-4}},
]


def sentences(count, seed=0, words=(3, 30)):
    rng = random.Random(seed)
    return [f"{n} " + " ".join(rng.choices(WORDS, k=rng.randint(*words))) + "." for n in range(count)]


def write_jsonl(path, texts):
    records = (text if isinstance(text, dict) else {"text": text} for text in texts)
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return Path(path)


def word_tokenizer(words, special=("</s>",), path="tokenizer.json"):
    backend = tokenizers.Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, words[0]))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(list(special))
    backend.save(path)
    return backend


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)
