"""Writers of other trainers' token files, and what the tests of their configs share."""

import json
import random
import struct
from pathlib import Path

import numpy as np
import pytest

from tests.support.files import REPOSITORY

FIXTURES = REPOSITORY.parent / "shared/fixtures"
needs_fixtures = pytest.mark.skipif(not FIXTURES.exists(), reason="needs the sample files of other trainers")
CODES = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "float64": 6, "float32": 7, "uint16": 8}


def documents(count=40, low=3, high=100, seed=0):
    """Each opens with 1 and ends with 2."""
    rng = random.Random(seed)
    return [[1, *rng.choices(range(low, high), k=rng.randint(0, 40)), 2] for _ in range(count)]


def flat(parts):
    return [token for part in parts for token in part]


def write_megatron(prefix, docs, dtype="uint16"):
    """Every third document has two sequences."""
    split = [[doc[:1], doc[1:]] if n % 3 == 0 else [doc] for n, doc in enumerate(docs)]
    lengths = np.array([len(sequence) for sequence in flat(split)], "<i4")
    places = (lengths.cumsum(dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    edges = np.cumsum([0, *map(len, split)], dtype="<i8")
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, CODES[dtype], len(lengths), len(edges))
    Path(f"{prefix}.idx").write_bytes(header + lengths.tobytes() + places.tobytes() + edges.tobytes())
    np.array(flat(docs), dtype).tofile(f"{prefix}.bin")
    return str(prefix)


def write_datatrove(folder, docs, dtype="uint16", sidecars=("index", "metadata")):
    """In two shards."""
    Path(folder).mkdir(exist_ok=True)
    for number, part in enumerate((docs[: len(docs) // 2], docs[len(docs) // 2 :])):
        path, ids = f"{folder}/{number:05}_unshuffled.ds", np.array(flat(part), dtype)
        ids.tofile(path)
        if "index" in sidecars:
            np.cumsum(list(map(len, part)), dtype="<u8").tofile(f"{path}.index")
        if "metadata" in sidecars:
            Path(f"{path}.metadata").write_text(f"Unknown Tokenizer|2|{ids.itemsize}\n{len(ids)}\n1 kT")
        if "loss" in sidecars:
            (ids % 2).astype("u1").tofile(f"{path}.loss")
    return str(folder)


def write_llmc(name, docs, dtype="uint16"):
    header = np.zeros(256, "<i4")
    header[:3] = *{"uint16": (20240520, 1), "uint32": (20240801, 7)}[dtype], len(flat(docs))
    Path(f"{name}.bin").write_bytes(header.tobytes() + np.array(flat(docs), dtype).tobytes())
    return f"{name}.bin"


def write_bare(name, docs, dtype="uint16"):
    np.array(flat(docs), dtype).tofile(f"{name}.bin")
    return f"{name}.bin"


def write_hanse(name, docs, dtype="uint16"):
    counts = dict.fromkeys(("target_tokens", "written_tokens"), len(flat(docs)))
    manifest = {"cache_format_version": 1, "dtype": dtype, "vocab_size": 120, "bos_token_id": 1} | counts
    Path(f"{name}.json").write_text(json.dumps(manifest))
    return write_bare(name, docs)


def starts_of(docs):
    return np.cumsum([0, *map(len, docs[:-1])]).tolist()


def rows_of(space, *arguments, step=1):
    return space.json("batch", *(arguments or ["run.yaml"]), "--step", step)["rows"]


def assert_sample_trains(space, name):
    """As expected.json says, from the file and from what `lehr convert` makes of it."""
    path, expected = (
        FIXTURES / "configs" / name,
        json.loads((FIXTURES / "configs/expected.json").read_text())[name],
    )
    plan = space.json("plan", path, "--rates", "--output", "out")
    assert (plan["parameters"], plan["steps"]) == (expected["parameters"], expected["train_steps"])
    assert plan["trainable_parameters"] == expected.get("trainable_parameters", plan["parameters"])
    assert {phase["tokens_per_step"] for phase in plan["phases"]} == {expected["tokens_per_step"]}
    Path("converted.yaml").write_text(space.lehr("convert", path).out)
    assert space.json("plan", "converted.yaml", "--rates", "--output", "out") == plan
    space.lehr("train", "--config-file", path, "--output", "out")
    assert space.column("lr") == plan["lr"] == pytest.approx(expected["lr"], rel=1e-9, abs=1e-15)
    return expected
