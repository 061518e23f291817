import csv
import gzip
import io
import json
import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lehr import Refusal
from lehr.config.run import Source
from lehr.data import json_records, readers
from lehr.data.discover import discover
from lehr.data.records import BadRecord
from tests.support.inputs import write_jsonl

TEXTS = ["plain", 'a "quote", a comma; and\na second line', "玻璃 🔥 größe", "x" * 200_000, "[{]"]
TABLE = pa.table({"extra": range(len(TEXTS)), "text": TEXTS})


def read(path, **settings):
    source = Source((str(Path(path).absolute()),), **settings)
    records = (record for file in discover(source)[0] for record in readers.read(file, source))
    return [record if isinstance(record, BadRecord) else "".join(record.blocks) for record in records]


def delimited(delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("extra", "text"), *enumerate(TEXTS)])
    return text.getvalue().encode()


def columnar(writer):
    sink = io.BytesIO()
    with writer(sink, TABLE.schema) as opened:
        opened.write_table(TABLE)
    return sink.getvalue()


LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in TABLE.to_pylist()).encode()
ARRAY = json.dumps(TABLE.to_pylist(), indent=1).encode()
FILES = {
    "lines.jsonl": LINES,
    "lines.json": LINES,
    "array.json": ARRAY,
    "array.jsonl": ARRAY,
    "strings.json": json.dumps(TEXTS).encode(),
    "commas.csv": delimited(","),
    "semicolons.csv": delimited(";"),
    "tabs.tsv": delimited("\t"),
    "table.parquet": columnar(pq.ParquetWriter),
    "file.arrow": columnar(pa.ipc.new_file),
    "stream.arrow": columnar(pa.ipc.new_stream),
}
PACKINGS = {"": bytes, ".gz": gzip.compress, ".zst": lambda data: pa.compress(data, "zstd", asbytes=True)}


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_documents(name, packing):
    path = Path(f"mein ordner é {name}{packing}".upper())
    path.write_bytes(PACKINGS[packing](FILES[name]))
    assert read(path) == TEXTS


@pytest.mark.parametrize("name", [name for name in FILES if not name.endswith(("parquet", "arrow"))])
def test_files_as_windows_saves_them(name):
    text = "\n" + FILES[name].decode().replace("\r\n", "\n").replace("text", "Text") + "\n\n"
    Path(name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert read(name) == TEXTS
    Path(name).write_text(text, encoding="utf-16")
    assert read(name, encoding="utf-16") == TEXTS
    try:
        problem = read(name)[0].problem
    except Refusal as refusal:
        problem = str(refusal)
    assert "Save the file as UTF-8" in problem


@pytest.mark.parametrize("packing", PACKINGS)
def test_plain_text_is_one_document(packing, monkeypatch):
    monkeypatch.setattr(readers, "BLOCK_CHARS", 3)
    Path(f"a.md{packing}").write_bytes(PACKINGS[packing]("\ufeff  \n one\r\n\r\n    two 玻  \r\n".encode()))
    assert read(f"a.md{packing}") == ["  \n one\n\n    two 玻  \n"]
    assert read(f"a.md{packing}", strip=True) == ["one\n\n    two 玻"]


@pytest.mark.parametrize("packing", [".gz", ".zst"])
def test_joined_archives_are_read_whole_and_cut_ones_refused(packing):
    packed, path = PACKINGS[packing](LINES), Path(f"a.jsonl{packing}")
    path.write_bytes(packed * 2)
    assert read(path) == TEXTS * 2
    path.write_bytes(packed[:-12])
    with pytest.raises(Refusal, match=r"Cannot read .*a\.jsonl"):
        read(path)


def test_an_array_reads_the_same_through_any_window(monkeypatch):
    rng = random.Random(0)
    for _ in range(150):
        monkeypatch.setattr(json_records, "READ_CHARS", rng.randint(1, 30))
        texts = [
            "".join(rng.choices('a"\\\n],{é🔥 ', k=rng.randint(0, 20))) for _ in range(rng.randint(0, 6))
        ]
        others = [None, True, -1.5e-10, [{"text": []}], "s", float("-inf")]
        rows = [{"other": rng.choice(others), "text": text} for text in texts]
        Path("a.json").write_text(json.dumps(rows, indent=rng.choice([None, 1])))
        assert read("a.json") == texts


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": 5}\n', "a.jsonl:3: the record field `text` is a number"),
        ("a.jsonl", b'{"text": "a"}\n{"text": null}\n', "a.jsonl:2: the record field `text` is null"),
        (
            "a.jsonl",
            b'{"text": "a"}\n{"body": "b"}\n',
            "a.jsonl:2: the record has no field `text` (its fields: body)",
        ),
        ("a.jsonl", b'{"text": "a"}\n{"text": "b\n', "a.jsonl:2: the record is not valid JSON"),
        ("a.jsonl", b'[1, 2]\n{"text": "a"}\n', "a.jsonl:1: the record is a list"),
        (
            "a.jsonl",
            b'{"text": "a"}\n{"text": "caf\xe9"}\n',
            "a.jsonl:2: the record field `text` holds bytes",
        ),
        (
            "a.jsonl",
            b'{"text": "a"}\n{"text": "\\ud83d"}\n',
            "field `text` holds '\\ud83d', which is half",
        ),
        ("a.jsonl", b'{"text": "a"}\n' + b"[" * 100_000, "a.jsonl:2: the record is nested too deeply"),
        ("a.json", b'[\n{"text": "a"},\n{"text": []}\n]', "a.json:3: the record field `text` is a list"),
        ("a.csv", b'id,text\n1,"a\nb"\n2,c,d\n', "a.csv:4: the record has 3 fields"),
        ("a.csv", b'id,text\n1,a\n2,"closed" early\n', "a.csv:3: the record is not valid CSV"),
    ],
)
def test_a_bad_record_is_named_or_skipped_and_counted(space, name, content, expected):
    Path(name).write_bytes(content)
    space.write(sources={"data": name}, eval="off")
    assert expected in space.refusal()
    source = space.json("plan", "run.yaml", "sources.data.bad_records=skip")["sources"]["data"]
    assert (source["documents"], source["skipped_records"]) == (1, 1)
    assert expected in space.refusal()  # also from the store that skipping has left in the cache


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", b"one\ntwo\ncaf\xe9", "a.txt:3: the record holds bytes that are not utf-8"),
        ("a.txt", "one".encode("utf-16-le"), "a.txt:1: the record holds bytes"),
        ("a.txt", b"", "holds no text"),
        ("a.json", b'[{"text": "a"},\n{"text": "b"} {"text": "c"}]', "a.json:2: expected `,`"),
        ("a.json", b'[{"text": "a"},\n\n{"text" 1}]', "a.json:3: is not valid JSON"),
        ("a.json", b'[{"text": "a"}', "found the end of the file"),
        ("a.json", b'{\n"text": "a"\n}', "spread over several lines"),
        ("a.csv", b"id;body\n1;a\n", "a.csv:1: the header has no field `text` (its fields: id, body)"),
        ("a.csv", b'id,text\n1,a\n2,"never closed\n3,c\n', "a.csv:3: a quote opens here"),
        ("a.jsonl.xz", b"packed", "an archive that lehr does not open"),
        ("a.parquet", b"not parquet", "Cannot read"),
        ("a.arrow", b"not arrow", "Cannot read"),
        ("a.jsonl.zst", b"not zstd", "Cannot read"),
    ],
)
def test_a_bad_file_is_refused_by_name(space, name, content, expected):
    Path(name).write_bytes(content)
    message = space.refusal(f"sources.data={name}")
    assert expected in message
    assert name in message


def test_a_null_in_a_table_is_named_by_row():
    pq.write_table(pa.table({"body": ["a", None]}), "a.parquet")
    assert read("a.parquet", field="body") == ["a", BadRecord(2, "field `body` is null, not text.")]
    with pytest.raises(Refusal, match=r"no field `text` \(its fields: body\)"):
        read("a.parquet")


def test_a_record_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(json_records, "MAX_RECORD_CHARS", 1000)
    monkeypatch.setattr(json_records, "READ_CHARS", 100)
    for name in ("lines.jsonl", "array.json", "commas.csv"):
        Path(name).write_bytes(FILES[name])
        with pytest.raises(Refusal, match="longer than the limit"):
            read(name)


def test_folders_and_globs(space):
    folder = Path("texts [old]")
    (folder / "sub").mkdir(parents=True)
    for name in ("b.txt", "sub/a.MD", "code.py", "photo.png", ".hidden.txt"):
        (folder / name).write_text(name)
    write_jsonl(folder / "c.jsonl", ["one", "two"])
    assert read(folder) == ["b.txt", "one", "two", "sub/a.MD"]
    assert read(folder / "**/*.txt") == ["b.txt"]
    assert read(folder / "*.py") == read(folder / "code.py") == ["code.py"]
    notices = space.lehr("plan", "run.yaml", "--data", folder).err
    assert all(name in notices for name in ("passed over", "code.py", "photo.png", ".hidden.txt"))
    assert "matches no file" in space.refusal("--data", folder / "*.csv")


@pytest.mark.parametrize("data", [".", "**/*.jsonl", "*"])
def test_a_run_inside_its_data_does_not_read_itself(space, data):
    space.train("--data", data, "--stop-after", 2)
    assert "Resuming after step 2" in space.train("--data", data).out


def test_tables_without_quoting_and_with_excels_first_line():
    Path("a.tsv").write_text('id\ttext\n1\t"Hello" she said\n')
    assert "format: tsv" in read("a.tsv")[0].problem
    assert read("a.tsv", format="tsv") == ['"Hello" she said']
    Path("a.csv").write_text("sep=;\nid;text\n1;a, b\n")
    assert read("a.csv") == ["a, b"]
