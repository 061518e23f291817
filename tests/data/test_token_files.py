"""Other trainers' token files read back exactly, and a damaged one is refused by name."""

import hashlib
import json
import os
import random
import struct
from pathlib import Path

import numpy as np
import pytest
import torch

from lehr import Refusal
from lehr.config.sources import Source
from lehr.corpus.recognise import list_source
from lehr.data.cache import Cache
from lehr.data.source import Lookup, Opening
from lehr.data.tokens import sets
from lehr.formats.preset_batches import read_preset
from tests.support import ranks
from tests.support.models import TINY
from tests.support.ranks import assert_agree, needs_ranks
from tests.support.token_files import (
    CODES,
    FIXTURES,
    documents,
    flat,
    needs_fixtures,
    rows_of,
    starts_of,
    write_bare,
    write_datatrove,
    write_hanse,
    write_llmc,
    write_megatron,
)
from tests.support.transformers_oracle import load_strictly

DOCS = documents()
SHARD = "set/00000_unshuffled.ds"
WRITERS = [write_megatron, write_datatrove, write_hanse, write_llmc, write_bare]


def read_back(path, vocab_size=2**17, **keys):
    """All ids, and where documents open."""
    listing = list_source("data", Source((str(Path(path).absolute()),), **keys), Lookup(Cache()))
    selection = listing.open(Opening(vocab_size, None, isolate_documents=False)).split.training
    parts = [selection.read(at, min(97, selection.tokens - at)) for at in range(0, selection.tokens, 97)]
    ids, opens = map(np.concatenate, zip(*parts, strict=True))
    return ids.tolist(), np.flatnonzero(opens).tolist()


def use(space, source, **settings):
    usual = {
        "sources": {"data": source},
        "tokenizer": None,
        "model": TINY | {"vocab_size": 120},
        "eval": "off",
    }
    space.write(**usual | settings)


@pytest.mark.parametrize(
    ("write", "dtype"),
    [(write_megatron, dtype) for dtype in CODES]
    + [(write, dtype) for write in (write_datatrove, write_llmc) for dtype in ("uint16", "uint32")]
    + [(write_hanse, "uint16"), (write_bare, "uint16")],
)
def test_each_format_is_recognised_and_reads_back(write, dtype):
    docs = documents(high={"int32": 99_999, "uint32": 99_999, "uint16": 65_536}.get(dtype, 100))
    ids, starts = read_back(write("set", docs, dtype))
    assert ids == flat(docs)
    assert starts == ([0] if write in (write_llmc, write_bare) else starts_of(docs))


@needs_fixtures
@pytest.mark.parametrize("name", ["megatron_uint16", "megatron_int32", "datatrove_2byte", "datatrove_4byte"])
def test_the_samples_of_the_real_writers_read_back(name):
    expected = json.loads((FIXTURES / "tokens/expected.json").read_text())[name]
    ids, starts = read_back(FIXTURES / "tokens" / name)
    assert hashlib.sha256(np.array(ids, "<i8").tobytes()).hexdigest() == expected["sha256"]
    assert len(starts) == expected["documents"]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.uint16, np.int32])
def test_what_megatron_core_writes_reads_back(dtype):
    builder = pytest.importorskip("megatron.core.datasets.indexed_dataset").IndexedDatasetBuilder(
        "set.bin", dtype
    )
    for doc in DOCS:
        builder.add_document(torch.tensor(doc), [1, 0, len(doc) - 1])
    builder.finalize("set.idx")
    assert read_back("set") == (flat(DOCS), starts_of(DOCS))


@pytest.mark.slow
@pytest.mark.parametrize("width", [2, 4])
def test_what_datatrove_writes_reads_back(width):
    shard = pytest.importorskip("datatrove.pipeline.tokens.tokenizer").TokenizedFile
    folder = str(Path("set").absolute())  # fsspec remembers where a relative one lay
    shard = shard(folder, "000_a.ds", save_loss_metadata=True, save_final_metadata=True, token_size=width)
    for doc in DOCS:
        shard.write(doc, np.ones(len(doc)))
    shard.close()
    shard.write_final_metadata(filename="a.ds")
    assert read_back("set") == (flat(DOCS), starts_of(DOCS))


@pytest.mark.parametrize("sidecars", [("index",), ("metadata",), ()])
def test_a_shards_width_is_found_without_its_optional_files(sidecars):
    keys = {} if sidecars else {"dtype": "uint32"}
    assert read_back(write_datatrove("set", DOCS, "uint32", sidecars), **keys)[0] == flat(DOCS)


@pytest.mark.parametrize("name", ["set", "set.bin", "set.idx", "se*", "."])
def test_a_pair_goes_by_its_prefix_either_file_or_its_folder(name):
    write_megatron("set", DOCS)
    Path("README.md").write_text("A set.")
    Path("stats.json").write_text("{}")
    assert read_back(name) == (flat(DOCS), starts_of(DOCS))


def test_a_folder_of_text_stays_text_and_a_validation_file_stays_out(space):
    Path("both").mkdir()
    write_bare("both/train", DOCS)
    write_bare("both/val", [[7] * 99])
    use(space, "both")
    result = space.lehr("plan", "run.yaml", "--json")
    assert json.loads(result.out)["sources"]["data"]["tokens"] == len(flat(DOCS)) and "val.bin" in result.err
    held_out = space.json("plan", "run.yaml", "eval={sources: {held: both}}")["eval_sources"]["held"]
    assert held_out["tokens"] == 99
    Path("both/input.txt").write_text("glass " * 100)
    space.write(sources={"data": "both"})
    assert space.json("plan", "run.yaml")["sources"]["data"]["tokens"] == 600


@pytest.mark.parametrize(
    ("name", "content", "is_text"),
    [
        ("LICENSE.txt", "Free.", False),
        ("logs/task.txt", "Done.", False),
        ("stats.json", '{"count": 1}', False),
        ("a.json", '[{"text": "glass"}]', True),
        ("readme_1.md", "glass", True),
    ],
)
def test_text_beside_token_files_wins_unless_it_only_tells_of_them(space, name, content, is_text):
    Path("set/logs").mkdir(parents=True)
    write_llmc("set/a_1", DOCS)
    write_llmc("set/logs/draft", DOCS)
    Path("set", name).write_text(content)
    space.write(sources={"data": "set"}, eval="off")
    result = space.lehr("plan", "run.yaml", "--json")
    assert json.loads(result.out)["sources"]["data"]["tokens"] == (5 if is_text else len(flat(DOCS)))
    assert "draft.bin" in result.err and ("`kind: tokens`" in result.err) == is_text


def test_a_bin_of_text_is_text(space):
    Path("enwik.bin").write_text("glass " * 100)
    assert space.json("plan", "run.yaml", "--data", "enwik.bin")["sources"]["enwik"]["separator_tokens"] == 1


@pytest.mark.parametrize("sidecar", ["index", "loss"])
def test_changed_boundaries_or_masks_are_noticed_on_resume(space, sidecar):
    use(space, write_datatrove("set", DOCS, sidecars=(sidecar,)))
    space.train("--stop-after", 2)
    overwrite(f"{SHARD}.{sidecar}", 0, b"\0")
    assert "have changed" in space.refusal()


def overwrite(name, offset, content):
    with Path(name).open("rb+") as file:
        file.seek(offset)
        file.write(content)


def shorten(name, count):
    os.truncate(name, Path(name).stat().st_size - count)


def widen(name):
    np.fromfile(name, "<u2").astype("<u4").tofile(name)


DAMAGE = [
    (write_megatron, lambda: shorten("set.bin", 2), "set.bin is truncated"),
    (write_megatron, lambda: shorten("set.idx", 8), "set.idx is truncated"),
    (write_megatron, lambda: os.truncate("set.idx", 0), "set.idx is truncated"),
    (write_megatron, lambda: Path("set.bin").unlink(), "set.bin"),
    (write_megatron, lambda: overwrite("set.idx", 17, b"\4"), "width of 4 bytes"),
    (write_megatron, lambda: overwrite("set.idx", 18, b"\xff" * 8), "set.idx is truncated"),
    (write_megatron, lambda: overwrite("set.idx", 34 + 40, b"\x63"), "set.idx disagrees with its data"),
    (write_megatron, lambda: overwrite("set.idx", 34 + 12 * 54 + 80, b"\0"), "document 10 is misplaced"),
    (write_megatron, lambda: overwrite("set.idx", 34 + 12 * 54 + 8 * 41, b"\1" * 54), "multimodal"),
    (write_datatrove, lambda: shorten(SHARD, 2), "unshuffled.ds is truncated"),
    (write_datatrove, lambda: shorten(SHARD + ".index", 8), "ds.index disagrees with its data"),
    (write_datatrove, lambda: shorten(SHARD + ".index", 3), "ds.index is truncated"),
    (write_datatrove, lambda: overwrite(SHARD + ".index", 47, b"\xff"), "document 5 is misplaced"),
    (write_datatrove, lambda: overwrite(SHARD + ".metadata", 20, b"4"), "another width"),
    (write_datatrove, lambda: Path(SHARD + ".metadata").write_text("x"), "does not give a token width"),
    (write_datatrove, lambda: Path(SHARD + ".loss").write_text("x"), "ds.loss has 1 entries"),
    (write_datatrove, lambda: Path(SHARD).unlink(), "unshuffled.ds is missing"),
    (write_datatrove, lambda: [Path(SHARD + end).unlink() for end in ("", ".index")], "ds is missing"),
    (write_datatrove, lambda: [Path(SHARD).unlink(), Path(SHARD).symlink_to("gone")], "ds is missing"),
    (write_datatrove, lambda: Path("set/more.ds").touch(), "more.ds holds no tokens"),
    (write_datatrove, lambda: [Path(SHARD + ".metadata").unlink(), widen(SHARD)], "another token width than"),
    (write_hanse, lambda: os.truncate("set.json", 0), "set.json:1: not valid JSON"),
    (write_llmc, lambda: shorten("set.bin", 2), "set.bin is a truncated llm.c shard"),
    (write_llmc, lambda: os.truncate("set.bin", 100), "truncated within its header"),
    (write_hanse, lambda: shorten("set.bin", 2), "set.bin is truncated"),
    (write_bare, lambda: shorten("set.bin", 1), "set.bin is truncated"),
    (write_bare, lambda: os.truncate("set.bin", 0), "set.bin holds no tokens"),
    (write_bare, lambda: write_bare("set", DOCS, "uint32"), "look wider than 2 bytes"),
    (
        write_bare,
        lambda: overwrite("set.bin", 2 * 321, b"\x78"),
        "set.bin holds the token id 120 at offset 321",
    ),
    (write_megatron, lambda: write_megatron("set", [[1, -5]], "int32"), "the token id -5 at offset 1"),
    (write_megatron, lambda: write_megatron("set", [[1, 2.5]], "float32"), "the token id 2.5 at offset 1"),
]


@pytest.mark.parametrize(("write", "damage", "message"), DAMAGE)
def test_damage_is_refused_by_name(space, write, damage, message):
    use(space, write("set", DOCS))
    damage()
    assert message in space.refusal()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["sources.data.dtype=uint32"], "token width of uint16"),
        (["sources.data.field=body"], "sources.data.field: is for text"),
        (["sources.text=data.jsonl"], "would not fit the ids of sources.data"),
        (["sources.text={path: data.jsonl, eos_id: 2}"], "sources.text.eos_id: is for token files"),
        (["sources.data.path=[set.bin, data.jsonl]"], "data.jsonl holds no token file"),
        (["model.vocab_size="], "model.vocab_size: is not known"),
        (["isolate_documents=true"], "does not record where documents end"),
        (["chat=bare"], "chat: has no effect"),
    ],
)
def test_settings_that_do_not_fit_are_refused(space, keys, message):
    use(space, write_llmc("set", DOCS))
    assert message in space.refusal(*keys)


@pytest.mark.parametrize("write", [*WRITERS, None], ids=lambda write: getattr(write, "__name__", "preset"))
def test_random_damage_is_refused_or_harmless(write):
    rng, batch = random.Random(1), torch.tensor(flat(DOCS)[:24]).view(2, -1)
    Path("in").mkdir()
    path = (
        write("in/set", DOCS[:8]) if write else torch.save([{"input_ids": batch, "labels": batch}], "in/a.pt")
    )
    files = {file: file.read_bytes() for file in Path("in").rglob("*") if file.is_file()}
    refused = 0
    for _ in range(int(os.environ.get("FUZZ_CASES", "150"))):
        file = rng.choice(list(files))
        content = bytearray(files[file])
        at = rng.randrange(min(len(content), rng.choice([40, len(content)])))
        extreme = struct.pack("<Q", rng.choice([0, 2**31, 2**63 - 1, 2**63, 2**64 - 1]))
        span, new = rng.choice([(1, rng.randbytes(1)), (8, extreme), (10**6, b""), (0, b"\0\0")])
        content[at : at + span] = new
        file.unlink()  # a new file, as the old one may still be mapped
        file.write_bytes(content)
        try:
            read_back(path, 100) if write else read_preset(Path("in/a.pt"))
        except Refusal as refusal:
            assert "in" + os.sep in str(refusal)
            refused += 1
        file.unlink()
        file.write_bytes(files[file])
    assert refused


def test_a_run_on_ids_alone_resumes_exports_and_is_scored(space):
    use(space, write_megatron("set", DOCS), isolate_documents=True, eval={"tokens": 64, "holdout": "10%"})
    space.train("output=unbroken")
    space.train("--stop-after", 3)
    assert json.loads(Path("out/checkpoints/step-3/checkpoint.json").read_text())["format"] == 3
    space.lehr("anneal", "out", "--tokens", 256)
    space.lehr("train", "out")
    space.assert_same_run("out", "unbroken")
    assert not Path("cache/stores").exists() and load_strictly("out/final").config.vocab_size == 120
    assert space.json("eval", "out", "--data", "set")["documents"] == len(DOCS)
    assert "--tokenizer" in space.lehr("generate", "out", expect=2).err
    assert "257 tokens" in space.lehr("generate", "out", "--tokenizer", "bytes", expect=2).err
    space.lehr("export", "out/checkpoints/step-8", "again")
    assert "set.bin:" in space.lehr("batch", "out").out
    overwrite("set.bin", 500, b"\0\0")
    assert "sources.data: its files" in space.refusal("phases.0.steps=9")


def test_all_formats_mix_with_text_by_weight(space):
    sources = {f"s{n}": write(f"s{n}", documents(low=10 + n, high=11 + n)) for n, write in enumerate(WRITERS)}
    sources |= {"text": "data.jsonl", "noise": {"random": 1000}}
    mix = dict.fromkeys(sources, 1) | {"s0": 2}
    space.write(sources=sources, tokens_per_step=256, phases=[{"steps": 2, "seq_len": 32, "mix": mix}])
    rows = rows_of(space)
    assert sorted(row["source"] for row in rows) == sorted([*sources, "s0"])
    for row in (row for row in rows if row["source"][0] == "s"):
        assert set(row["input_ids"]) - {1, 2} == {10 + int(row["source"][1])}
    space.train()
    assert space.metrics()[-1]["eval_losses"].keys() == sources.keys()


@pytest.mark.parametrize("blend", [["30 a 10 b"], ["30", "a", "10", "b.bin"]])
def test_a_blend_on_the_command_line_is_a_mix(space, blend):
    use(space, write_megatron("a", DOCS))
    write_megatron("b", DOCS[:9])
    assert space.json("plan", "run.yaml", "--data", *blend)["phases"][0]["mix"] == {"a": 0.75, "b": 0.25}


def test_boundaries_and_masks_decide_the_targets(space):
    def labels(source, **settings):
        use(space, {"shuffle": False} | source, **settings)
        return flat(row["labels"] for row in rows_of(space))

    following, pair = flat(DOCS)[1:129], {"path": write_megatron("pair", DOCS)}
    without_starts = [-100 if token == 1 else token for token in following]
    assert labels(pair) == following
    assert labels(pair, isolate_documents=True) == labels(pair | {"predict_starts": False}) == without_starts
    assert labels({"path": write_bare("bare", DOCS), "eos_id": 2}, isolate_documents=True) == without_starts
    assert labels(pair | {"ignore_id": 2}) == [-100 if token == 2 else token for token in following]
    masked = {"path": write_datatrove("set", DOCS, sidecars=("index", "loss"))}
    assert labels(masked) == [token if token % 2 else -100 for token in following]
    assert labels(pair | {"max_tokens": 64}) == [*following[:63], 1] * 2


def test_the_holdout_takes_whole_documents_that_training_never_sees(space):
    docs = [[1, 3 + n % 100, 3 + n // 100, 0, 0, 0, 2] for n in range(4000)]
    use(space, write_datatrove("set", docs), eval={"holdout": "10%"})
    split = space.trainer().job.corpus.training["data"].split
    parts = [
        part.read(0, part.tokens)[0].reshape(-1, 7).tolist() for part in (split.training, split.held_out)
    ]
    assert sorted(parts[0] + parts[1]) == sorted(docs) and len(parts[1]) == pytest.approx(400, abs=8)


def test_a_large_set_is_checked_as_it_is_read_and_nothing_is_lost(space, monkeypatch):
    monkeypatch.setattr(sets, "CHECKED_TOKENS", 100)
    use(space, {"path": write_bare("set", DOCS), "shuffle": False})
    overwrite("set.bin", 2 * 300, b"\xff\xff")
    message = space.train(expect=2).err
    assert "Step 3: " in message and "set.bin holds the token id 65535 at offset 300" in message
    assert space.checkpoints() == ["step-2"]
    space.train("skip_steps=3", "phases.0.steps=5")
    assert space.column("skipped") == [None, None, "skip_steps", None, None]


def test_random_ids_are_uniform_and_follow_their_seed(space):
    use(space, {"random": "1T"}, tokens_per_step=12_000, phases=[{"steps": 2, "seq_len": 12_000}])
    ids = rows_of(space)[0]["input_ids"]
    assert np.bincount(ids).tolist() == pytest.approx([100] * 120, abs=40)
    assert ids == rows_of(space)[0]["input_ids"] != rows_of(space, step=2)[0]["input_ids"]
    assert ids != rows_of(space, "run.yaml", "sources.data.seed=1")[0]["input_ids"]


@needs_ranks
@pytest.mark.slow
def test_ranks_train_on_ids_with_z_loss_padding_and_sgd_as_one_process_does(space):
    settings = {"z_loss": {"weight": 0.1, "shifted": True}, "padding_id": 77, "optimizer": "sgd", "lr": 0.3}
    use(space, write_datatrove("set", documents(low=70, high=80)), isolate_documents=True, **settings)
    space.train("output=one")
    ranks.train("shard=2 tensor=2", "--stop-after", 4)
    ranks.train("pipeline=2")
    assert_agree(space, "out", "one")
