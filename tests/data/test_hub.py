import io
import json
import shutil
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from huggingface_hub import constants

from lehr import Refusal
from lehr.config.run import Source
from lehr.corpus.recognise import list_source
from lehr.data import hub as hub_module
from lehr.data.cache import Cache, key_of
from lehr.data.hub_layout import select_files
from lehr.data.readers import read
from lehr.data.source import Lookup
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
    server.pauses = []
    monkeypatch.setattr(time, "sleep", server.pauses.append)
    space.write(sources={"web": SOURCE}, lr={"peak": 1e-3, "warmup": 1, "decay": "none"})
    yield server
    server.shutdown()
    server.server_close()


def fetched(hub):
    return {name for name, _ in hub.downloads}


def listed(patient=True, **keys):
    source = Source(**{"hub": "org/set", "kind": "text"} | keys)
    listing = list_source("web", source, Lookup(Cache("cache"), patient=patient))
    return [file for segment in listing.segments for file in segment.inputs]


def names(**keys):
    return [file.label.removeprefix("org/set/") for file in listed(patient=False, shuffle=False, **keys)]


def first_text(**keys):
    with listed(**keys)[0].fetch() as file:
        return "".join(next(read(file, Source(hub="org/set"))).blocks)


@pytest.mark.slow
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
    printed = space.train(f"sources.web.{edit}", "tokenizer={train: 300}", expect=2).err
    assert expected in printed and "Training a tokenizer" not in printed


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
def test_layouts_by_the_first_rules(configs, split, expected):
    paths = [
        "README.md",
        "trainer.txt",
        "a/train-0.csv",
        "a/dev.csv",
        "a/.train.csv",
        "train/deep/b.jsonl.gz",
    ]
    arguments = (
        Source(hub="o/s", split=split, rules=1),
        configs,
        lambda folder: {p: p for p in paths if p.startswith(folder)},
    )
    if expected:
        assert select_files(*arguments) == expected
    else:
        with pytest.raises(Refusal, match="has no files"):
            select_files(*arguments)


SHARDS = [f"data/{split}-00000-of-00001.jsonl" for split in ("test", "train", "train_unfiltered")]


def test_datasets_chooses_the_files_and_none_is_downloaded_for_that(hub, caplog):
    hub.card = None
    hub.commit(dict.fromkeys([*SHARDS, "data/more.jsonl.xz", "LICENSE.md", "../outside.jsonl"], b"x"))
    assert names() == [SHARDS[1]]
    assert "in no split: data/more.jsonl.xz." in caplog.text
    assert names(split="train_unfiltered") == [SHARDS[2]]
    assert names(data_files=("data/*.xz", "gone/*")) == ["data/more.jsonl.xz"]
    assert hub.downloads == []


def test_a_card_beside_the_readme_wins(hub):
    card = b"configs: [{config_name: x, data_files: b.jsonl}]"
    hub.commit({".huggingface.yaml": card, "a.jsonl": b"x", "b.jsonl": b"x"})
    assert names() == ["b.jsonl"]


def test_a_script_is_refused_also_where_a_card_names_files(hub):
    hub.commit({"set.py": b"", "en/a.jsonl": b"x"})
    with pytest.raises(Refusal, match=r"a script, set\.py"):
        names(config="en")


def test_a_cards_options_reach_the_reader_also_from_the_kept_listing(hub):
    hub.card = {"configs": [{"config_name": "x", "data_files": "a.csv", "names": ["id", "text"], "sep": "~"}]}
    commit = hub.commit({"a.csv": b"1~glass, cooled\n"})
    options = listed()[0].options
    hub.requests.clear()
    assert listed(revision=commit)[0].options == options and hub.requests == []
    assert first_text(revision=commit) == "glass, cooled"


@pytest.mark.parametrize("pattern", ["many/{}.*.jsonl", "many/{}/*.jsonl"])
def test_a_folder_is_listed_once_for_all_patterns_and_configs(hub, pattern):
    patterns = [pattern.format(n) for n in range(108)]
    files = [each.replace("*", "a") for each in patterns[:18]]
    configs = {"other": "other/*", "all": patterns, "again": patterns[:20]}
    hub.card = {"configs": [{"config_name": name, "data_files": its} for name, its in configs.items()]}
    hub.commit(dict.fromkeys([*files, "other/a.jsonl"], b"x"))
    assert names(config="all") == names(config="again") == files
    assert [path for action, path in hub.requests if action == "tree"] == ["many"] * 6  # its pages


def test_a_begun_run_keeps_its_files_and_is_told(hub, caplog):
    hub.card = None
    commit = hub.commit(dict.fromkeys([*SHARDS, "data/train-more.jsonl.xz"], b"x"))
    assert names(rules=1) == SHARDS[1:]
    assert f"the split `train`, and {SHARDS[2]} besides" in caplog.text
    shutil.rmtree("cache")
    release = json.dumps([commit, [[name, 1, "0" * 40] for name in SHARDS[1:]]])
    Cache("cache").keep("listings", key_of("org/set", None, None, commit), release)
    hub.answers_left = 0
    assert names(rules=1, revision=commit) == SHARDS[1:] and hub.pauses == []


@pytest.mark.parametrize("action", ["revision", "tree", "resolve"])
@pytest.mark.parametrize(
    ("fault", "count", "seconds"),
    [
        ((429, b"{}", {"Retry-After": 200}), 1, 200),
        ((429, b"{}", {"RateLimit": '"api";r=0;t=290'}), 1, 290),
        ((200, b"<html>Please sign in</html>"), 2, 3),
    ],
)
def test_a_passing_fault_is_waited_out(hub, action, fault, count, seconds):
    hub.faults[action] = [fault] * count
    assert first_text(config="en") == "english"
    assert seconds <= sum(hub.pauses) <= seconds + 2


def test_a_rate_limit_is_waited_out_for_five_minutes_but_not_for_a_day(hub):
    hub.faults["revision"] = [(429, b'{"error": "Too many"}')] * 99
    with pytest.raises(Refusal, match="429: Too many"):
        listed(config="en")
    assert sum(hub.pauses) > 300
    hub.faults["revision"] = [(429, b"{}", {"Retry-After": 86_400})]
    with pytest.raises(Refusal, match="Wait 86,401 s"):
        listed(config="en")


@pytest.mark.parametrize("action", ["revision", "tree", "resolve"])
@pytest.mark.parametrize(("code", "expected"), [("GatedRepo", "is gated"), ("Other", "refuses org/set")])
def test_the_hubs_reason_is_passed_on(hub, action, code, expected):
    hub.faults[action] = [(403, b"{}", {"X-Error-Code": code, "X-Error-Message": "It awaits a review."})]
    with pytest.raises(Refusal, match=f"{expected} .403: It awaits a review"):
        first_text(config="en")
    assert hub.pauses == []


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


def test_pairs_on_the_hub_are_numbered_across_its_stores(space, hub):
    def table(first):
        sink = io.BytesIO()
        pairs = [{"prompt": f"{n}?", "chosen": "yes", "rejected": "no"} for n in range(first, first + 2)]
        pq.write_table(pa.Table.from_pylist(pairs), sink)
        return sink.getvalue()

    hub.commit({f"data/de/train/{n:02}.parquet": table(2 * n) for n in range(6)})
    phases = [{"steps": 1, "seq_len": 16, "samples_per_step": 12}]
    space.write(sources={"web": SOURCE}, phases=phases, tokens_per_step=None, chat="bare", eval="off")
    job = space.trainer().job
    data = job.corpus.training["web"]
    assert len(data.stores) > 1
    numbers = job.batches().fetch(1).given["sample"][::2]
    assert sorted(numbers) == list(range(1, 13))
    prompts = {job.tokenizer.decode(data.training.sample(number, 16).prompt.tolist()) for number in numbers}
    assert prompts == {f"{n}?" for n in range(12)}


def test_samples_on_the_hub_are_recognised_and_stored_whole(space, hub):
    def table(seed):
        sink = io.BytesIO()
        pq.write_table(pa.Table.from_pylist(chats(10, seed)), sink)
        return sink.getvalue()

    hub.commit({f"data/de/train/{n:02}.parquet": table(n) for n in range(6)})
    space.write(sources={"web": SOURCE}, phases=[{"steps": 2, "seq_len": 128}], eval="off")
    space.train()
    assert space.json("plan", "run.yaml")["sources"]["web"]["samples"]["count"] == 60
