"""Strings, chats and data sets from a program train as a JSONL file of the same records does."""

import json
from pathlib import Path

import numpy as np
import pytest

import lehr
from lehr.config import run_from_mapping
from lehr.data import memory
from tests.support.chats import chats
from tests.support.inputs import sentences, write_jsonl
from tests.support.ranks import Launch, assert_agree, needs_ranks

TEXTS = sentences(120)
SHORT = sentences(60, words=(1, 3))
STEPS = [{"steps": 3, "seq_len": 64}]
RECORDS = {
    "text": [{"text": text, "id": number} for number, text in enumerate(TEXTS)],
    "completions": [{"prompt": text, "completion": text.upper()} for text in SHORT],
    "alpaca": [{"instruction": "Say", "input": text, "output": text} for text in SHORT],
    "messages": chats(60),
}


def train(given, *overrides, **options):
    return lehr.train(lehr.load_run("run.yaml", *overrides), sources=given, **options)


def assert_trains_as_file(space, given, records, keys=None, **settings):
    """Each has a cache of its own, so neither finds the other's tokenizer or store."""
    write_jsonl("records.jsonl", records)
    settings = {"phases": STEPS, "tokenizer": {"train": 300}} | settings
    space.write(sources={"mine": {"path": "records.jsonl"} | (keys or {})}, **settings)
    space.train("output=file", "cache=other")
    space.write(sources={"mine": {"python": True} | (keys or {})}, **settings)
    train({"mine": given})
    assert "eval_loss" in space.metrics()[-1]
    space.assert_same_run("out", "file")
    assert Path("out/final/tokenizer.json").read_bytes() == Path("file/final/tokenizer.json").read_bytes()


@pytest.mark.parametrize("shape", RECORDS)
def test_records_train_as_their_file_does(space, shape):
    assert_trains_as_file(space, RECORDS[shape], RECORDS[shape])


@pytest.mark.parametrize("holder", [list, np.array])
def test_strings_are_documents(space, holder):
    assert_trains_as_file(space, holder(TEXTS), TEXTS)


def test_a_list_of_messages_is_a_chat(space):
    records = RECORDS["messages"]
    assert_trains_as_file(space, [tuple(record["messages"]) for record in records], records)


def test_messages_that_are_the_whole_source_are_one_chat(space):
    (record,) = chats(1)
    write_jsonl("data.jsonl", [record])
    space.write(phases=STEPS)
    space.train("output=file")
    train({"data": record["messages"]})
    space.assert_same_run("out", "file")


@pytest.mark.parametrize("shape", ["text", "messages"])
def test_a_data_set_trains_as_its_file_does(space, monkeypatch, shape):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(memory, "TABLE_ROWS", 7)
    shuffled = datasets.Dataset.from_list(RECORDS[shape]).shuffle(seed=1)
    assert_trains_as_file(space, shuffled, list(shuffled))


def test_the_keys_for_text_apply(space):
    records = [{"body": f"  {text} " if number % 9 else 7} for number, text in enumerate(TEXTS)]
    keys = {"field": "body", "strip": True, "bad_records": "skip", "first": 90, "seed": 3}
    assert_trains_as_file(space, records, records, keys)


def test_the_keys_for_samples_apply(space):
    records = [{"q": text, "a": text.upper()} for text in SHORT]
    keys = {"fields": {"prompt": "q", "completion": "a"}}
    assert_trains_as_file(space, records, records, keys, chat={"template": "human", "loss": "all"})


def test_they_replace_files_for_training_and_evaluation_and_keep_their_keys(space):
    training = [{"body": text} for text in TEXTS]
    held_out = RECORDS["completions"]
    write_jsonl("data.jsonl", training)
    write_jsonl("held.jsonl", held_out)
    sources = {"data": {"path": "data.jsonl", "field": "body", "first": 50}}
    space.write(sources=sources, phases=STEPS, chat="bare", eval={"sources": {"held": "held.jsonl"}})
    space.train("output=file")
    Path("data.jsonl").unlink()
    Path("held.jsonl").unlink()
    train({"data": training, "held": held_out})
    assert space.metrics()[-1]["eval_losses"].keys() == {"held"}
    space.assert_same_run("out", "file")


def test_a_run_resumes_on_the_same_items_and_on_no_others(space, caplog):
    space.write(sources={"mine": {"python": True}}, tokenizer={"train": 300})
    train({"mine": TEXTS}, "output=unbroken")
    train({"mine": TEXTS}, stop_after=3)
    for changed in ([*TEXTS[:-1], "another"], TEXTS[::-1], list(range(200))):
        with pytest.raises(
            lehr.Refusal, match=r"sources\.mine: its items.* have changed.* bring back the items"
        ):
            train({"mine": changed})
    lehr.train(lehr.load_run("out"), sources={"mine": [{"text": text} for text in TEXTS]})
    assert "Edits" not in caplog.text
    assert len(list(Path("cache/stores").glob("*/store.json"))) == 1
    space.assert_same_run("out", "unbroken")


def test_an_object_beside_the_text_does_not_change_the_fingerprint():
    first = [{"text": "glass", "image": object()}]
    second = [{"text": "glass", "image": object()}]
    assert (
        memory.GivenRecords("a", first, "text").content()
        == memory.GivenRecords("b", second, "text").content()
    )


def test_a_rows_origin_is_the_number_of_its_item(space):
    space.write(sources={"mine": {"python": True, "shuffle": False}}, eval="off")
    job = lehr.Trainer(lehr.load_run("run.yaml"), sources={"mine": ["a" * 20, "b" * 50, "c" * 99]}).job
    origins = [[str(origin) for origin in row.origins()] for row in job.batches().rows(1)]
    assert origins[0] == ["mine (from Python):1", "mine (from Python):2"]
    assert origins[3] == ["mine (from Python):3"]


@pytest.mark.parametrize(
    ("given", "keys", "message"),
    [
        ("one text", {}, "is one string"),
        ({"text": TEXTS}, {}, "is a mapping"),
        (iter(TEXTS), {}, "must have a length"),
        ([], {}, "holds neither"),
        (["a", "b", {"body": "c"}], {}, r"mine \(from Python\):3: the record has no field `text`"),
        (["a", None], {}, r"mine \(from Python\):2: the record is null"),
        ([*chats(2), {"messages": [{"role": "cat", "content": "x"}]}], {}, ":3: .* the role `cat`"),
        (TEXTS, {"eos_id": 2}, "eos_id: is for token files"),
        (list(range(99)), {"field": "body"}, "field: is for text"),
        (list(range(99)), {"kind": "text"}, "kind: is for text"),
    ],
)
def test_what_cannot_be_read_is_refused(space, given, keys, message):
    space.write(sources={"mine": {"python": True} | keys})
    with pytest.raises(lehr.Refusal, match=rf"sources\.mine.*{message}"):
        train({"mine": given})
    assert not Path("out").exists()


@pytest.mark.parametrize("given", [sentences(20), chats(8)], ids=["strings", "chats"])
def test_a_tiny_list_needs_no_settings_and_leaves_a_usable_folder(space, given):
    run = run_from_mapping({"output": "out", "sources": {"mine": {"python": True}}})
    assert lehr.train(run, sources={"mine": given}).state == "finished"
    losses = space.column("loss")
    assert losses[-1] < losses[0]
    write_jsonl("again.jsonl", given)
    assert space.json("eval", "out", "--data", "again.jsonl")["documents"] == len(given)
    assert "text" in space.json("generate", "out", "--prompt", "The", "--max-tokens", 4)
    space.lehr("export", "out", "exported")
    assert json.loads(Path("exported/config.json").read_text())["vocab_size"] > 256
    assert "sources.mine.python" in Path(space.json("report", "out")["output"]).read_text(encoding="utf-8")


def train_on_chats(rank):
    train({"mine": RECORDS["messages"]})


@needs_ranks
@pytest.mark.slow
def test_ranks_with_caches_of_their_own_train_as_one_process_does(space):
    space.write(sources={"mine": {"python": True}}, tokenizer={"train": 300}, phases=STEPS)
    Launch(2, plant=train_on_chats, nodes=2).finish()
    train({"mine": RECORDS["messages"]}, "output=one")
    assert_agree(space, "out", "one")
