"""Which tokens a step gets. In these texts every token is unique, so its id tells where it stood."""

import random
from collections import Counter
from pathlib import Path

import pytest

import lehr
from lehr.data.batches import evaluation_batches
from lehr.data.permutation import Permutation
from lehr.data.selection import Selection
from lehr.resolve.inputs import Inputs
from lehr.resolve.resolver import resolve
from lehr.values import IGNORED
from tests.support.inputs import word_tokenizer, write_jsonl

END = 9000


@pytest.fixture
def numbered(space):
    """Writes sources from their documents' lengths. Source n's ids count up from 3000 n."""
    word_tokenizer([str(n) for n in range(END)])

    def write(lengths, **settings):
        for number, (name, sizes) in enumerate(lengths.items()):
            ids = iter(range(3000 * number, END))
            write_jsonl(f"{name}.jsonl", [" ".join(str(next(ids)) for _ in range(size)) for size in sizes])
        sources = {name: f"{name}.jsonl" for name in lengths}
        space.write(**{"tokenizer": "tokenizer.json", "sources": sources, "eval": "off"} | settings)

    return write


def rows(*overrides):
    job = resolve(lehr.load_run("run.yaml", *overrides), Inputs("read"))
    batches = job.corpus.batches(job.run, job.plan)
    return [row.tolist() for step in range(1, job.plan.steps + 1) for row in batches[step].input_ids]


def words(some_rows):
    return [token for row in some_rows for token in row if token != END]


def test_a_permutation_is_a_seeded_bijection():
    rng = random.Random(0)
    for size in [1, 2, 3, 63, 64, 65, *(rng.randint(4, 3000) for _ in range(15))]:
        assert sorted(Permutation(size, size)) == list(range(size))
    assert list(Permutation(50, 1)) == list(Permutation(50, 1)) != list(Permutation(50, 2))
    assert Permutation(10**15, 1)[10**15 - 1] < 10**15
    firsts = Counter(Permutation(5, seed)[0] for seed in range(2000))
    assert all(330 < count < 470 for count in firsts.values())


def test_each_pass_has_every_token_once_in_a_fresh_order(numbered):
    numbered({"a": [99, 199, 19]}, phases=[{"epochs": 3, "seq_len": 8}], tokens_per_step=32)
    epochs = [rows()[start : start + 40] for start in (0, 40, 80)]
    assert all(sorted(words(one)) == list(range(317)) for one in epochs)
    assert epochs[0] != epochs[1] != epochs[2] != epochs[0]
    assert rows("seed=1") != rows() == rows("micro_batch=1")
    assert words(rows("sources.a.shuffle=false")) == list(range(317)) * 3


def test_a_long_document_is_trained_on_in_full(numbered, space):
    numbered({"a": [3, 325, 1]}, phases=[{"epochs": 1, "seq_len": 32}], tokens_per_step=32)
    assert set(words(rows())) == set(range(329))
    assert len(words(rows()[:-1])) == len(set(words(rows()[:-1])))  # only the last row is filled up
    source = space.json("plan", "run.yaml", "tokens_per_step=128")["sources"]["a"]
    assert source["tokens"] + source["separator_tokens"] == source["planned_tokens"] + source["unread_tokens"]
    assert source["planned_tokens"] == 256


def test_labels_are_the_next_tokens_of_the_text(numbered, space):
    numbered({"a": [50, 7, 120]}, phases=[{"steps": 1, "seq_len": 24}], tokens_per_step=168, chunk_length=10)
    following = {n: n + 1 for n in range(177)} | {49: END, 56: END, 176: END}
    for isolate in (False, True):
        step = space.json("batch", "run.yaml", f"isolate_documents={isolate}")
        for row in step["rows"]:
            for token, label in zip(row["input_ids"], row["labels"], strict=True):
                assert (
                    label == following[token]
                    if token != END
                    else label in ([IGNORED] if isolate else [0, 50, 57])
                )
            lines = {1 if token < 50 else 2 if token < 57 else 3 for token in words([row["input_ids"]])}
            assert {f"{Path('a.jsonl').absolute()}:{line}" for line in lines} <= set(row["origins"])
    assert "⟦" in space.lehr("batch", "run.yaml", "isolate_documents=true").out
    assert "steps 1 to 1" in space.lehr("batch", "run.yaml", "--step", 2, expect=2).err


def test_phases_read_their_own_sources_and_repeat_nothing(numbered):
    phases = [
        {"steps": 7, "seq_len": 8, "mix": {"a": 1}},
        {"steps": 5, "seq_len": 16, "mix": {"b": 1}},
        {"steps": 9, "seq_len": 32, "mix": {"a": 1, "c": 2}},
    ]
    numbered({name: [100] * 10 for name in "abc"}, phases=phases, tokens_per_step=32)
    all_rows = rows()
    by_phase = all_rows[:28], all_rows[28:38], all_rows[38:]
    assert [{token // 3000 for token in words(part)} for part in by_phase] == [{0}, {1}, {0, 2}]
    assert len(words(all_rows)) == len(set(words(all_rows)))


def test_a_weight_is_a_share_of_tokens_over_any_hundred_steps(numbered, space):
    phases = [{"steps": 300, "seq_len": 8, "mix": {"a": 0.7, "b": 0.3}}]
    numbered({"a": [9] * 300, "b": [900] * 3}, phases=phases, tokens_per_step=8)
    from_b = [words([row])[0] >= 3000 for row in rows()]
    assert all(abs(sum(from_b[start : start + 100]) - 30) <= 1 for start in range(200))
    source = space.json("plan", "run.yaml")["sources"]["a"]
    assert (source["planned_tokens"], source["passes"]) == (1680, 1680 / 3000)


def test_repeats_are_shown_and_can_be_forbidden(numbered, space):
    numbered({"a": [300]})
    assert "(repeats)" in space.lehr("plan", "run.yaml").out
    assert "sources.a.repeat: the run takes 1,024 tokens" in space.refusal("sources.a.repeat=false")


def test_a_late_step_reads_only_its_own_rows(numbered, monkeypatch):
    numbered({"a": [500], "b": [500]}, phases=[{"steps": 10**9, "seq_len": 32}])
    job = resolve(lehr.load_run("run.yaml"), Inputs("read"))
    read, counts = Selection.read, []
    monkeypatch.setattr(
        Selection, "read", lambda self, start, count: counts.append(count) or read(self, start, count)
    )
    job.corpus.batches(job.run, job.plan).fetch(10**9)
    assert counts == [33] * 4


def test_evaluation_has_each_target_once(numbered):
    numbered({"a": [100]})
    selection = resolve(lehr.load_run("run.yaml"), Inputs("read")).corpus.training["a"].training
    labels = [
        label for batch in evaluation_batches(selection, 16, None, 3, False) for label in batch.labels.ravel()
    ]
    assert labels == [*range(1, 100), END, *[IGNORED] * 12]
    (batch,) = evaluation_batches(selection, 10, 20, 8, False)
    assert batch.input_ids[:, 0].tolist() == [0, 50]
