"""Pairs and labelled answers that are made by a rule, and a tiny run on them."""

from tests.support.inputs import sentences, write_jsonl
from tests.support.models import TINY

METHODS = ("dpo", "orpo", "simpo", "kto")


def pairs(count, seed=0):
    """The chosen answer is in small letters. Prompts and answers are of uneven lengths."""
    prompts, good, bad = (sentences(count, 3 * seed + n, words=(1, 3)) for n in range(3))
    return [
        {
            "prompt": f"{n} {prompts[n][: n % 11]}",
            "chosen": good[n][: 2 + n % 13].lower(),
            "rejected": "X" + bad[n][: 1 + n % 17].upper(),
        }
        for n in range(count)
    ]


def labelled(count):
    return [
        {
            "prompt": pair["prompt"],
            "completion": pair["chosen" if n % 3 else "rejected"],
            "label": bool(n % 3),
        }
        for n, pair in enumerate(pairs(count))
    ]


def write_run(space, method="dpo", steps=4, **settings):
    """`method` is a name, or the whole objective."""
    name = method if isinstance(method, str) else method["name"]
    write_jsonl("pairs.jsonl", pairs(120))
    write_jsonl("labelled.jsonl", labelled(120))
    write_jsonl("chats.jsonl", [{"prompt": p["prompt"], "completion": p["rejected"]} for p in pairs(60, 1)])
    usual = {
        "model": TINY,
        "chat": "bare",
        "sources": {"data": "labelled.jsonl" if name == "kto" else "pairs.jsonl"},
        "tokens_per_step": None,
        "phases": [
            {"name": "main", "steps": steps, "seq_len": 48, "samples_per_step": 5, "objective": method}
        ],
        "lr": {"peak": 2e-3, "warmup": 0, "decay": "none"},
        "optimizer": {"name": "adamw", "eps": 1e-6},
        "eval": {"holdout": "10%", "tokens": 250},
        "report": {"tensorboard": False, "sample_tokens": 2},
    }
    space.write(**usual | settings)


def after_imitation(method="dpo", steps=4):
    """Settings for a phase of chats, and then one of preferences."""
    tuning = {"name": "sft", "sources": ["chats"], "steps": 2, "seq_len": 48, "samples_per_step": 3}
    main = {"name": "main", "sources": ["data"], "steps": steps, "seq_len": 48, "samples_per_step": 5}
    return {
        "sources": {"chats": "chats.jsonl", "data": "labelled.jsonl" if method == "kto" else "pairs.jsonl"},
        "phases": [tuning, main | {"objective": method, "lr": {"peak": 2e-3, "warmup": 0, "decay": "none"}}],
    }
