"""Tasks that are made by a rule, and runs on them."""

import lehr
from lehr.resolve.inputs import Inputs
from lehr.resolve.resolver import resolve
from tests.support.inputs import write_jsonl

GRPO = {"name": "grpo", "group": 2, "max_tokens": 4}


def sums(count, start=0):
    return [{"prompt": f"{n}+1=", "answer": str(n + 1)} for n in range(start, start + count)]


def write_run(space, records=None, **settings):
    write_jsonl("tasks.jsonl", sums(12) if records is None else records)
    usual = {
        "sources": {"data": "tasks.jsonl"},
        "objective": GRPO,
        "tokens_per_step": None,
        "phases": [{"steps": 6, "samples_per_step": 4}],
        "eval": False,
        "report": {"sample_tokens": 0},
    }
    space.write(**usual | settings)


def job_of(*overrides, **given):
    return resolve(lehr.load_run("run.yaml", *overrides), Inputs("read", sources=given))
