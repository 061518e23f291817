"""Every layout distils what one process does, with tables that are padded differently."""

from functools import partial
from pathlib import Path

import pytest

import lehr
from tests.support import ranks
from tests.support.inputs import sentences, write_jsonl
from tests.support.matrix import IS_FULL
from tests.support.models import HYBRID, TINY
from tests.support.ranks import assert_agree, needs_ranks

pytestmark = [needs_ranks, pytest.mark.slow]

# With two ranks, the second has both ids that the teacher knows and spare rows.
STUDENT = TINY | {"vocab_size": 301, "head_bias": True, "logit_cap": 8}
USUAL = {
    "model": STUDENT,
    "init": 0.1,
    "phases": [{"steps": 2, "seq_len": 17}],
    "tokens_per_step": 5 * 17,
    "micro_batch": 2,
    "optimizer": {"name": "adamw", "eps": 1e-6},
    "isolate_documents": True,
    "eval": "off",
    "report": {"tensorboard": False, "sample_tokens": 0},
}
DISTILL = {"name": "distill", "teacher": "teacher", "temperature": 1.5}
WORK = {
    "forward": {"objective": DISTILL | {"cross_entropy": 0.25}},
    "reverse": {"objective": DISTILL | {"divergence": "reverse"}, "model": STUDENT | {"vocab_size": 530}},
    "experts": {"objective": DISTILL, "model": STUDENT | {"experts": 4, "active_experts": 2}},
    "own-answers": {
        "objective": DISTILL | {"group": 2, "max_tokens": 4},
        "sources": {"tasks": {"path": "tasks.jsonl", "kind": "tasks"}},
        "chat": "bare",
        "tokens_per_step": None,
        "isolate_documents": None,
        "samples_per_step": 3,
    },
    "nf4": {"objective": DISTILL, "model": "student", "init": None, "lora": {"rank": 2, "base": "nf4"}},
}
CASES = {"tensor=2 context=2": ["forward", "reverse"], "pipeline=2": ["forward"]}
if IS_FULL:
    layouts = ["replicate=2", "shard=3", "tensor=2", "context=2", "shard=2 pipeline=2", *CASES]
    CASES = dict.fromkeys(layouts, tuple(WORK)) | {"shard=2 expert=2": ["experts"]}


def train_each(works, layout, rank):
    for work in works:
        lehr.Trainer(lehr.load_run(f"{work}.yaml", f"output={work}", *ranks.overrides_of(layout))).train()


@pytest.mark.parametrize("layout", CASES)
def test_a_layout_distils_what_one_process_does(space, layout):
    works = CASES[layout]
    write_jsonl("data.jsonl", sentences(100, words=(1, 3)))
    write_jsonl("tasks.jsonl", [{"prompt": f"{n} + {7 * n}"} for n in range(12)])
    space.write(**USUAL | {"model": HYBRID | {"vocab_size": 263}, "init": 0.3})
    space.train("output=teacher")
    if "nf4" in works:
        space.write(**USUAL)
        space.train("output=student")
    for work in works:
        space.write(**USUAL | WORK[work])
        space.train(f"output={work}-alone")
        Path("run.yaml").rename(f"{work}.yaml")
    ranks.Launch(ranks.size_of(layout), plant=partial(train_each, works, layout)).finish()
    for work in works:
        assert_agree(space, work, f"{work}-alone")
