"""Tiny runs of GRPO: digits to reverse, a tokenizer that knows nothing else, and rewards for them."""

import json
import random
from pathlib import Path

import tokenizers

from lehr.report import answers
from tests.support.models import TINY

VOCABULARY = ["</s>", "=", *"0123456789"]
REWARDS = '''
def places(prompt, answer, record):
    """The share of the expected digits that stand in their place."""
    return sum(found == wanted for found, wanted in zip(answer, record["answer"])) / len(record["answer"])


def nothing(prompt, answer, record):
    return 0.0
'''
GRPO = {"name": "grpo", "reward": "places", "group": 4, "max_tokens": 6}
PLUGIN = ("--plugin", "rewards.py")


def write_tasks(path, digits, numbers):
    texts = (f"{number:0{digits}}" for number in numbers)
    lines = (json.dumps({"prompt": f"{text}=", "answer": text[::-1]}) + "\n" for text in texts)
    Path(path).write_text("".join(lines))


def write_digits(vocabulary=VOCABULARY, path="tokenizer.json"):
    """Longer tokens have no merges, so only sampling gives them."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({t: n for n, t in enumerate(vocabulary)}, []))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.save(path)


def write_run(space, objective=(), **settings):
    write_digits()
    write_tasks("tasks.jsonl", 3, random.Random(0).sample(range(1000), 60))
    Path("rewards.py").write_text(REWARDS)
    usual = {
        "tokenizer": "tokenizer.json",
        "model": TINY,
        "sources": {"tasks": "tasks.jsonl"},
        "objective": GRPO | dict(objective),
        "tokens_per_step": None,
        "samples_per_step": 3,
        "phases": [{"name": "main", "steps": 3}],
        "optimizer": {"name": "adamw"},
        "lr": {"peak": 0.01, "warmup": 0, "decay": "none"},
        "eval": "off",
        "guard": {"isolate_rewards": False},  # a process would cost more than the steps
        "report": {"sample_tokens": 0, "tensorboard": False},
    }
    space.write(**usual | settings)


def kept(output="out"):
    """Every step's groups."""
    folder = Path(output) / "answers"
    return {step: answers.read(folder, step) for step in answers.kept_steps(folder)}


def sampled_ids(output="out"):
    return {
        step: [[answer.ids for answer in group.answers] for group in groups]
        for step, groups in kept(output).items()
    }
