"""The bigram table. Layouts, isolation and decoding have it among their kinds of model."""

import random

import pytest
import torch

from lehr.model.bigrams import bigram_rows
from lehr.model.sequence import positions_in_documents
from tests.support.models import TINY

MODEL = TINY | {"bigram_table": 257}  # as many rows as the tokenizer has ids


@pytest.mark.parametrize("seed", range(5))
def test_rows_are_the_stored_hash_of_a_token_and_the_one_before_in_its_document(seed):
    draw = random.Random(seed)
    rows = draw.randrange(1, 2**24)
    ids = [draw.randrange(2**24) for _ in range(50)]
    starts = [place == 0 or draw.random() < 0.2 for place in range(50)]
    pairs = [(0 if starts[at] else ids[at - 1] + 1) * 1_000_003 + ids[at] for at in range(50)]
    expected = [pair * 1_597_334_677 % (2**31 - 1) % rows for pair in pairs]
    positions = positions_in_documents(torch.arange(50)[None], torch.tensor([starts]))
    assert bigram_rows(torch.tensor([ids], dtype=torch.int32), positions, None, rows).tolist() == [expected]


def test_it_learns_resumes_and_is_read_back(space):
    space.write(model=MODEL)
    space.train("output=unbroken")
    space.train("--stop-after", 3)
    space.train()
    space.assert_same_run("out", "unbroken")
    assert space.weights()["bigram_table.weight"].any()
    scores = [space.json("eval", path, "--data", "data.jsonl")["loss"] for path in ("out/final", "unbroken")]
    assert scores[0] == scores[1]


def test_it_has_its_own_rate_and_the_matrices_decay(space):
    space.write(model=MODEL, lr=1e-3)
    rows = space.json("plan", "run.yaml", "phases.0.steps=1000", "--parameters")["parameter_settings"]
    (row,) = (row for row in rows if row["parameter"] == "bigram_table.weight")
    assert (row["multiple"], row["weight_decay"]) == (5, 0.1)


def test_the_plan_and_each_foreign_export_name_it(space):
    space.write(model=MODEL)
    plan = space.lehr("plan", "run.yaml")
    assert "bigram_table" in plan.out + plan.err
    space.train()
    for form in ("hf", "gguf", "hermes"):
        assert "bigram_table" in space.lehr("export", "out", form, "--format", form, expect=2).err


def test_adapters_and_new_tokens_leave_it_as_it_is(space):
    space.write(model=MODEL)
    space.train("output=base")
    space.write(model={"base": "base/final"}, tokenizer={"add": ["<new>"]}, lora=2)
    space.train()
    assert torch.equal(space.weights()["bigram_table.weight"], space.weights("base")["bigram_table.weight"])
