"""Steps that are a number of samples; rows that come prepared; and sources that a program passes."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import lehr
from lehr.data.packing import kept_in_proportion
from tests.support import ranks
from tests.support.inputs import EOS, Payload, sentences, write_jsonl
from tests.support.models import TINY
from tests.support.ranks import assert_agree, needs_ranks
from tests.support.token_files import documents, flat, rows_of, write_bare

PAIRS = [{"prompt": f"{n}:", "completion": "x" * (n % 7 + 1)} for n in range(22)]


def by_sample(space, source, count=4, seq_len=32, **settings):
    usual = {"tokens_per_step": None, "samples_per_step": count, "eval": "off", "sources": {"data": source}}
    space.write(**usual | {"phases": [{"epochs": 2, "seq_len": seq_len}]} | settings)


def lines_of(space, step):
    return [int(origin.rpartition(":")[2]) for row in rows_of(space, step=step) for origin in row["origins"]]


def test_a_step_has_that_many_samples_packed_among_themselves(space):
    by_sample(space, str(write_jsonl("pairs.jsonl", PAIRS)), chat="bare")
    steps = [lines_of(space, step) for step in range(1, 13)]
    assert list(map(len, steps)) == [4, 4, 4, 4, 4, 2] * 2 and len(rows_of(space)) <= 2
    assert sorted(flat(steps[:6])) == sorted(flat(steps[6:])) == list(range(1, 23)) and steps[:6] != steps[6:]
    assert space.json("plan", "run.yaml")["steps"] == 12
    assert space.json("plan", "run.yaml", "phases.0.round_epochs=down")["steps"] == 10
    space.train("output=unbroken")
    space.train("--stop-after", 7)
    assert "samples_per_step: 4 → 5" in space.refusal("samples_per_step=5")
    space.train()
    space.assert_same_run("out", "unbroken")
    space.train("phases.0.epochs=3")
    space.lehr("train", "out/run.yaml", "output=replayed")
    assert space.column("loss") == space.column("loss", "replayed")


def test_rows_are_no_wider_than_their_samples_need_and_the_loss_is_the_same(space):
    by_sample(space, str(write_jsonl("pairs.jsonl", PAIRS)), seq_len=2048, chat="bare")
    assert [len(row["input_ids"]) for row in rows_of(space)] == [256]
    space.train()
    space.train("output=narrow", "phases.0.seq_len=12")
    assert space.column("loss") == pytest.approx(space.column("loss", "narrow"), rel=1e-4)


def test_a_document_is_a_sample_and_keeps_its_tail(space):
    texts = ["a" * 5, "", "".join(sentences(9)), "b" * 32, "unread"]
    by_sample(space, {"path": str(write_jsonl("t.jsonl", texts)), "shuffle": False, "first": 4}, count=3)
    result = space.json("batch", "run.yaml")
    labels = [label for row in result["rows"] for label in row["labels"] if label != -100]
    assert labels == flat([*text.encode()[1:], EOS] for text in texts[:4] if text)
    assert result["target_tokens"] == len(labels) and space.json("plan", "run.yaml")["steps"] == 2
    assert "both by samples and by tokens" in space.refusal("phases.1={steps: 1, tokens_per_step: 64}")


@pytest.mark.parametrize(
    ("lengths", "kept"),
    [
        ((40, 10), (22, 11)),
        ((10, 40), (10, 22)),
        ((30, 20), (20, 12)),
        ((0, 50), (0, 32)),
        ((17, 16), (17, 15)),
    ],
)
def test_the_proportional_rule_cuts_ends_and_keeps_the_end_of_a_whole_answer(lengths, kept):
    answers = np.arange(sum(lengths) + 1) >= lengths[0]
    expected = [*range(kept[0]), *range(lengths[0], lengths[0] + kept[1])]
    assert kept_in_proportion(answers, 32).tolist() == expected


def batch(rows, length, **more):
    ids = torch.randint(1, 100, (rows, length))
    return {"input_ids": ids, "labels": torch.where(ids % 3 == 0, -100, ids.flip(1))} | more


def preset(space, entries, **settings):
    torch.save(entries, "batches.pt")
    ids_alone = {"tokenizer": None, "model": TINY | {"vocab_size": 100}, "init": 0.3}
    by_sample(space, {"path": "batches.pt", "shuffle": False}, seq_len=None, **ids_alone | settings)


def test_preset_batches_replay_in_order_with_their_own_labels(space):
    padded = batch(1, 12, attention_mask=(torch.arange(12) < 9)[None], num_items_in_batch=3)
    entries = [batch(3, 10, position_ids=torch.arange(10).expand(4, 3, 10)), [padded, batch(2, 7)]]
    preset(space, entries)
    given = flat(zip(b["input_ids"], b["labels"], strict=True) for b in (entries[0], *entries[1]))
    given[3] = [part[:9] for part in given[3]]
    rows = rows_of(space) + rows_of(space, step=2)
    for row, (ids, labels) in zip(rows, given, strict=True):
        assert row["input_ids"] == [*ids, *[0] * (10 - len(ids))]
        assert row["labels"] == [*labels[1:], *[-100] * (11 - len(ids))]
    trainer = space.trainer()
    logits = torch.cat([trainer.model.logits(trainer.model(ids[None]))[0, :-1] for ids, _ in given[:4]])
    expected = F.cross_entropy(logits, torch.cat([labels[1:] for _, labels in given[:4]])).item()
    assert trainer.train_step()["loss"] == pytest.approx(expected, rel=1e-5)
    trainer.close()
    assert "never cut" in space.refusal("output=other", "phases.0.seq_len=8")


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([Payload()], "unpickles no code"),
        ([], "does not hold a list of batches"),
        ({"weight": torch.ones(2)}, "does not hold a list of batches"),
        ([{"input_ids": torch.ones(2, 3).long()}], "entry 1, has no `labels`"),
        (
            [batch(2, 5), batch(2, 5, pixel_values=torch.ones(2))],
            "entry 2, has `pixel_values`, which is vision",
        ),
        ([batch(1, 4, position_ids=torch.tensor([[0, 1, 0, 1]]))], "`position_ids` do not count up"),
        ([batch(1, 4, attention_mask=torch.tensor([[1, 0, 1, 1]]))], "`attention_mask` has gaps"),
        ([batch(2, 4, labels=torch.ones(2, 5).long())], "`labels` is not 4 whole numbers"),
        (
            [batch(1, 2, labels=torch.tensor([[1, 100]]))],
            "labels of row 1, holds the token id 100 at offset 1",
        ),
        ([batch(1, 2, labels=torch.full((1, 2), -100))], "no row with a target"),
        ([batch(1, 2, input_ids=torch.ones(1, 1).long().expand(1, 2**40))], "not a plain tensor"),
    ],
)
def test_a_bad_preset_is_refused_by_name(space, entries, message):
    preset(space, entries)
    refusal = space.refusal()
    assert message in refusal and "batches.pt" in refusal and not Path("ran").exists()


def test_a_programs_ids_train_as_the_same_ids_in_a_file_do(space):
    ids = flat(documents())
    space.write(
        tokenizer=None,
        model=TINY | {"vocab_size": 100},
        sources={"data": {"path": write_bare("set", [ids]), "ignore_id": 2}},
        eval={"sources": {"data": write_bare("held", documents(seed=1))}},
    )
    space.train("output=file")
    run = lehr.load_run("run.yaml")
    lehr.train(run, stop_after=3, sources={"data": ids})
    assert "comes from a Python program" in space.lehr("train", "out", expect=2).err
    with pytest.raises(lehr.Refusal, match="have changed"):
        lehr.Trainer(run, sources={"data": ids[::-1]})
    lehr.train(run, sources={"data": torch.tensor(ids)})
    space.assert_same_run("out", "file")
    for given, message in (
        ({"date": ids}, "Did you mean `data`"),
        ({"data": iter(ids)}, "must have a length"),
    ):
        with pytest.raises(lehr.Refusal, match=message):
            lehr.Trainer(lehr.load_run("run.yaml", "output=other"), sources=given)


def test_a_programs_data_set_trains_as_preset_batches_do(space):
    rows = batch(10, 8)
    preset(space, [rows])
    space.train("output=file")
    dataset = torch.utils.data.StackDataset(**rows)
    lehr.train(
        lehr.load_run("run.yaml", "sources.data={python: true, shuffle: false}"), sources={"data": dataset}
    )
    space.assert_same_run("out", "file")


@needs_ranks
@pytest.mark.slow
@pytest.mark.parametrize("layout", ["shard=3", "pipeline=2 context=2"])
def test_ranks_share_out_a_step_of_samples(space, layout):
    write_jsonl("pairs.jsonl", PAIRS)
    write_jsonl("t.jsonl", sentences(30, words=(1, 90)))
    phases = [{"epochs": 1, "seq_len": 512, "sources": [name]} for name in ("text", "pairs")]
    by_sample(space, None, sources={"text": "t.jsonl", "pairs": "pairs.jsonl"}, chat="bare", phases=phases)
    space.train("output=one")
    ranks.train(layout)
    assert_agree(space, "out", "one")
