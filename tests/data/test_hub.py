import io
import json
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from huggingface_hub import constants

from lehr import Refusal
from lehr.config.run import Source
from lehr.data import hub as hub_module
from lehr.data.hub_layout import select_files
from tests.support.chats import chats
from tests.support.fake_hub import FakeHub
from tests.support.files import REPOSITORY
from tests.support.inputs import sentences, write_jsonl
from tests.support.models import TINY
from tests.support.tensors import assert_same_tensors

SOURCE = {"hub": "org/set", "config": "de"}
HANSE = REPOSITORY / "recipes/hanse-100m.yaml"


def parquet(texts):
    sink = io.BytesIO()
    pq.write_table(pa.table({"text": texts}), sink)
    return sink.getvalue()


@pytest.fixture
def hub(monkeypatch, space):
    server = FakeHub()
    splits = [{"split": split, "path": f"data/de/{split}/*"} for split in ("train", "test")]
    server.card = {
        "configs": [{"config_name": "de", "data_files": splits}, {"config_name": "en", "data_files": "en/*"}]
    }
    files = {f"data/de/train/{n:02}.parquet": parquet(sentences(60, n)) for n in range(14)}
    server.commit(
        files
        | {"data/de/test/0.parquet": parquet(["test text " * 30]), "en/a.jsonl": b'{"text": "english"}\n'}
    )
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 100)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(time, "sleep", lambda _: None)
    space.write(sources={"web": SOURCE}, lr={"peak": 1e-3, "warmup": 1, "decay": "none"})
    yield server
    server.shutdown()
    server.server_close()


def fetched(hub):
    return {name for name, _ in hub.downloads}


def test_only_what_the_plan_needs_is_stored_and_more_only_appends(hub, space):
    assert not space.json("plan", "run.yaml")["sources"]["web"]["exact"]
    assert hub.downloads == []
    space.train()
    first = fetched(hub)
    assert len(first) == len(hub.downloads) == 4
    assert first != {f"data/de/train/{n:02}.parquet" for n in range(4)}
    assert [path.name for path in Path("cache/downloads").iterdir()] == ["CACHEDIR.TAG"]

    space.train("phases.0.steps=200")
    assert len(fetched(hub)) == len(hub.downloads) == 8
    space.train("phases.0.steps=200", "output=unbroken", "cache=fresh")
    assert space.column("loss") == space.column("loss", "unbroken")
    assert space.metrics()[-1]["eval_loss"] == space.metrics("unbroken")[-1]["eval_loss"]
    origin = space.json("batch", "out", "--step", 200)["rows"][0]["origins"][0]
    assert origin.rpartition(":")[0].removeprefix("org/set/") in fetched(hub) - first


def test_an_epoch_reads_every_file(hub, space):
    source = space.json("prepare", "run.yaml", "phases.0={epochs: 1, seq_len: 32}")["sources"]["web"]
    assert (source["documents"], source["exact"]) == (14 * 60, True)


@pytest.mark.parametrize("revision", [None, "main"])
def test_the_revision_is_pinned_and_a_resume_needs_no_network(hub, space, revision):
    space.write(sources={"web": SOURCE | {"revision": revision}})
    pinned = hub.main
    space.train("output=unbroken", "tokenizer={train: 300}")
    assert len(hub.downloads) == 4  # the tokenizer and the store share them
    space.train("--stop-after", 3, "tokenizer={train: 300}")
    assert yaml.safe_load(Path("out/run.yaml").read_text())["sources"]["web"]["revision"] == pinned
    newer = hub.commit({"data/de/train/new.parquet": parquet(sentences(90, 99))})
    assert "sources.web: its files" in space.refusal(f"sources.web.revision={newer[:8]}")
    hub.answers_left = 0
    space.train("tokenizer={train: 300}")
    space.assert_same_run("out", "unbroken")


def test_dropped_connections_carry_on_from_their_byte(hub, space):
    space.train("output=unbroken", "cache=other")
    hub.downloads, hub.drop_after, hub.answers_left = [], 1000, 2
    assert "nothing downloaded is lost" in space.refusal()
    hub.answers_left = float("inf")
    space.train()
    assert [start for _, start in hub.downloads[:3]] == [0, 1000, 2000]
    assert len(set(hub.downloads)) == len(hub.downloads)
    space.assert_same_run("out", "unbroken")


def test_a_damaged_download_is_discarded(hub, space):
    space.write(sources={"web": SOURCE | {"config": "en", "revision": hub.main}}, eval="off")
    space.lehr("plan", "run.yaml")
    hub.commits[hub.main]["en/a.jsonl"] = b'{"text": "ENGLISH"}\n'
    assert "arrived damaged" in space.refusal()
    hub.commits[hub.main]["en/a.jsonl"] = b'{"text": "english"}\n'
    assert bytes(space.json("batch", "run.yaml")["rows"][0]["input_ids"][:7]) == b"english"


def test_another_split_can_be_the_evaluation(hub, space):
    space.train("eval=" + json.dumps({"sources": {"test": SOURCE | {"split": "test"}}}))
    assert "data/de/test/0.parquet" in fetched(hub)
    assert list(space.metrics()[-1]["eval_losses"]) == ["test"]


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        ("hub=org/other", "no data set org/other"),
        ("revision=0000000", "at revision 0000000"),
        ("config=dee", "Did you mean `de`?"),
        ("split=valid", "no split `valid`"),
        ("field=body", "has no field `body`"),
    ],
)
def test_wrong_names_are_refused(hub, space, edit, expected):
    assert expected in space.refusal(f"sources.web.{edit}")


@pytest.mark.parametrize(
    ("configs", "split", "expected"),
    [
        ([], "train", ["a/train-0.csv", "train/deep/b.jsonl.gz"]),
        ([], "validation", ["a/dev.csv"]),
        ([{"config_name": "x", "data_files": "a/*.csv"}], "train", ["a/dev.csv", "a/train-0.csv"]),
        (
            [{"config_name": "x", "data_files": ["**/b.*", "trainer.txt"]}],
            "train",
            ["train/deep/b.jsonl.gz", "trainer.txt"],
        ),
        (
            [{"config_name": "x"}, {"config_name": "y", "default": True, "data_dir": "a"}],
            "train",
            ["a/train-0.csv"],
        ),
        ([{"config_name": "x", "data_files": "train/*"}], "train", None),
    ],
)
def test_layouts(configs, split, expected):
    paths = [
        "README.md",
        "trainer.txt",
        "a/train-0.csv",
        "a/dev.csv",
        "a/.train.csv",
        "train/deep/b.jsonl.gz",
    ]
    arguments = (
        Source(hub="o/s", split=split),
        configs,
        lambda folder: {p: p for p in paths if p.startswith(folder)},
    )
    if expected:
        assert select_files(*arguments) == expected
    else:
        with pytest.raises(Refusal, match="has no files"):
            select_files(*arguments)


def test_the_hanse_recipe_is_planned_offline(hub, space, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(hub_module, "RETRY_PAUSES", ())
    plan = space.json("plan", HANSE, "--rates")
    assert plan["parameters"] == 99_144_320
    assert [phase["steps"] for phase in plan["phases"]] == [114_440, 30_517, 7629]
    assert sum("not checked" in warning for warning in plan["warnings"]) == 4
    assert plan["sources"]["wiki_en"]["planned_tokens"] == pytest.approx(1e9, rel=1e-4)
    rates = [plan["lr"][step - 1] for step in (1, 1145, 114_440, 114_441, 114_746, 144_957, 144_958, 152_586)]
    assert rates == pytest.approx([6e-4 / 1145, 6e-4, 6e-4, 3e-4 / 306, 3e-4, 3e-5, 3e-5, 1e-5], rel=1e-3)
    assert "cannot reach the hub" in space.lehr("prepare", HANSE, expect=2).err


def test_the_hanse_recipe_trains_scaled_down(space):
    write_jsonl("data.jsonl", [*(f"  {text}\n" for text in sentences(400)), " ", {"text": None}])
    local = "{path: data.jsonl, strip: true, bad_records: skip}"
    smaller = [f"sources.{name}={local}" for name in ("web_de", "web_en", "wiki_de", "wiki_en")]
    smaller += [
        f"phases.{n}.{key}={value}" for n in range(3) for key, value in (("steps", 3), ("seq_len", 16 << n))
    ]
    smaller += [
        f"model={json.dumps(TINY)}",
        "tokenizer.train=300",
        "tokens_per_step=256",
        "eval.tokens=256",
        "device=cpu",
    ]
    assert "skipped 2 bad records" in space.lehr("train", HANSE, *smaller, "output=out").err
    assert space.column("phase")[2::3] == ["base", "anneal", "long"]
    assert_same_tensors(space.weights(), space.weights(model="phases/long"))


def test_samples_on_the_hub_are_recognised_and_stored_whole(space, hub):
    def table(seed):
        sink = io.BytesIO()
        pq.write_table(pa.Table.from_pylist(chats(10, seed)), sink)
        return sink.getvalue()

    hub.commit({f"data/de/train/{n:02}.parquet": table(n) for n in range(6)})
    space.write(sources={"web": SOURCE}, phases=[{"steps": 2, "seq_len": 128}], eval="off")
    space.train()
    assert space.json("plan", "run.yaml")["sources"]["web"]["samples"]["count"] == 60
