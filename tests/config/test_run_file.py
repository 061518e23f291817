import random
from pathlib import Path

import pytest
import yaml

from lehr import Refusal, load_run
from lehr.cli import arguments
from lehr.config import dump_run, run_from_mapping, run_to_mapping
from lehr.values import Duration, Span, whole_number

SOURCES = "sources: {a: a.txt}\n"


def load(text, *overrides, **keywords):
    Path("run.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_run("run.yaml", *overrides, **keywords)


def message(text, *overrides):
    with pytest.raises(Refusal) as refusal:
        load(text, *overrides)
    return str(refusal.value)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("15B", 15 * 10**9),
        ("2M", 2_000_000),
        ("131_072", 131_072),
        ("1e4", 10_000),
        ("1.5k", 1500),
        ("010", 10),
    ],
)
def test_counts(text, value):
    assert load(SOURCES + f"phases: [{{tokens: {text}}}]").phases[0].tokens == value


def test_a_count_parses_exactly_or_is_refused():
    rng, parse = random.Random(0), whole_number(0)
    for _ in range(300):
        number = rng.randrange(10**15)
        assert parse(f"{number:_}") == parse(f"{number // 1000}.{number % 1000:03}k") == number
    for text in ("1.5", "-1", "nan", "inf", "1e999", "", "1,000", "0x10", "2MB", "9" * 100):
        with pytest.raises(ValueError, match="whole number"):
            parse(text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("sed: 1", "run.yaml:2: sed: unknown key. Did you mean `seed`?"),
        ("Seed: 1", "Did you mean `seed`?"),
        (
            "model:\n  hiden_size: 64",
            "run.yaml:3: model.hiden_size: unknown key. Did you mean `hidden_size`?",
        ),
        (
            "phases:\n- {steps: 1, lr: {peek: 1}}",
            "run.yaml:3: phases.0.lr.peek: unknown key. Did you mean `peak`?",
        ),
        ("seq_len: 64", "It belongs at `phases.0.seq_len`"),
        ("batch_size: 8", "It belongs at `tokens_per_step`"),
        ("checkpoint: {every: 1.5m}", "or a time"),
        ("\nseed: many", "run.yaml:3: seed: expected a whole number"),
        ("phases:\n- steps: 0", "run.yaml:3: phases.0.steps: expected a whole number of 1 or more"),
        ("phases: {steps: 3}", "expected a list"),
        ("precision: fp4", "expected one of fp32, bf16, fp16, fp8, found `fp4`"),
        ("optimizer: {clip: [1]}", "optimizer.clip: expected a number of 0 or more, found a list"),
        ("checkpoint: {every: 30m}", "or a time (90s, 30min, 2h)"),
        ("checkpoint: 5", "expected a mapping"),
        ("seed: 1\nseed: 2", "run.yaml:3: `seed` is set twice"),
        ("model:\n\tlayers: 2", "run.yaml:3: not valid YAML"),
        ("model:\n  hidden_size: 64\n  layers: 1\n  heads: 4\n  kv_heads: 3", "run.yaml:6: model.kv_heads"),
        ("model: {layers: 2}", "`hidden_size` is missing"),
        (
            "tokens_per_step: 100\nphases: [{seq_len: 32}]",
            "run.yaml:2: tokens_per_step: a step is whole rows",
        ),
        ("phases: [{mix: {b: 1}}]", "phases.0.mix.b: no source has this name"),
        ("phases: [{mix: {a: 0}}]", "at least one weight"),
        ("phases: [{name: ../up}]", "can name a folder"),
        ("phases: [{name: a, steps: 1}, {name: A, steps: 1}]", "another phase has this name"),
        ("lr: {decay: none, final: 0.1}", "lr.final: has no effect"),
        ("optimizer: {name: adamw, momentum: 0.9}", "optimizer.momentum: has no effect"),
        ("eval: {holdout: 0.001%}", "multiple of 0.01%"),
        ("seed: !!python/object/apply:os.getpid []", "no YAML tags"),
        ("seed: " + "[" * 5000, "nested deeper"),
        ("seed: &a [*a]", "past the limit"),
    ],
)
def test_mistakes_are_named_with_key_and_line(text, expected):
    assert expected in message(SOURCES + text)


def test_an_alias_bomb_is_refused():
    lines = ["a0: &a0 [x, x]"] + [f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]" for n in range(1, 12)]
    assert "past the limit" in message("\n".join(lines))


def test_a_misspelt_sources_key_is_named():
    assert "Did you mean `sources`?" in message("source: {a: a.txt}")


@pytest.mark.slow
def test_damaged_files_load_or_are_refused():
    rng = random.Random(0)
    text = dump_run(load(SOURCES + "model: 5m\nlr: {peak: 1e-3, warmup: 1%}\nskip_steps: [3-4]"))
    refused = 0
    for _ in range(400):
        start = rng.randrange(len(text))
        junk = rng.choice(["", "[", "}", ": ", "- ", "null", "&a ", "*a", "-1", "\n", "'", "<<", "{}", "\0"])
        try:
            load(text[:start] + junk + text[start + rng.randrange(8) :])
        except Refusal:
            refused += 1
    assert 100 < refused < 400


def test_files_as_people_save_them():
    text = SOURCES + "\nprecision: FP32\noutput: größe\n"
    assert load(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode()) == load(text)
    assert "run.yaml:1: this is not UTF-8" in message(text.encode("utf-16"))
    assert "run.yaml:4: this is not UTF-8" in message(text.encode("cp1252"))


def test_overrides():
    run = load(
        SOURCES + "lr: 1e-3\nmodel: 5m\nphases: [{steps: 5}]",
        *("phases.0.steps=20", "lr.warmup=1%", "model.layers=2", "sources.a.field=body", "eval=off"),
        *("phases.1={name: more, tokens: 1M}", "checkpoint.every=30min"),
    )
    assert [(phase.steps, phase.tokens) for phase in run.phases] == [(20, None), (None, 10**6)]
    assert (run.lr.peak, run.lr.warmup, run.checkpoint.every) == (1e-3, Span(share=0.01), Duration(1800))
    assert (run.model.spec().layers, run.model.spec().hidden_size) == (2, 256)
    assert (run.sources["a"].field, run.eval.enabled) == ("body", False)
    assert message(SOURCES, "sead=1") == "command line: sead: unknown key. Did you mean `seed`?"
    assert "is a list of 1" in message(SOURCES + "phases: [{}]", "phases.5.steps=1")
    assert "is not an override" in message(SOURCES, "seed")


def test_paths_start_from_where_they_are_written(tmp_path):
    (tmp_path / "deep").mkdir()
    (tmp_path / "deep/my-run.yaml").write_text("sources: {a: a.txt, b: b.txt}\ntokenizer: t.json")
    run = load_run("deep/my-run.yaml", "sources.b=b.txt")
    assert run.sources["a"].path == (str(tmp_path / "deep/a.txt"),)
    assert run.sources["b"].path == (str(tmp_path / "b.txt"),)
    assert run.tokenizer.path == str(tmp_path / "deep/t.json")
    assert run.output == str(tmp_path / "runs/my-run")
    assert load_run(data=["x/books.jsonl.zst"]).output == str(tmp_path / "runs/books")
    assert list(load_run(data=["x/books/*.txt", "y/books"]).sources) == ["books", "books-2"]


def test_a_run_survives_being_written_out():
    run = load(
        "sources: {'no': {hub: a/b, revision: 1234567e8}, ü: [a, b]}\nmicro_batch: 4096 tokens\n"
        "time_limit: 1.5h\nskip_steps: [5, 7-9]\nlr: {peak: 3e-5, warmup: 0.07%, decay_span: 100}"
    )
    assert load(dump_run(run)) == run == run_from_mapping(run_to_mapping(run))
    assert yaml.safe_load(dump_run(run))["sources"]["no"]["revision"] == "1234567e8"


def test_help_and_mistakes_import_nothing_heavy(space):
    prelude = (
        "import atexit\n"
        "heavy = {'torch', 'numpy', 'rich', 'tokenizers', 'pyarrow', 'huggingface_hub'}\n"
        "atexit.register(lambda: print('imported', heavy & set(sys.modules)))"
    )
    assert "imported set()" in space.process("--help", prelude=prelude).out
    for mistake in (
        "sead=1",
        "model.heads=5",
        "sources.data=absent.txt",
        "tokenizer=absent.json",
        "model=6m",
    ):
        result = space.process("train", "run.yaml", mistake, prelude=prelude, expect=2)
        assert "imported set()" in result.out
        assert result.err.count("\n") == 1


def test_the_single_device_layout_is_accepted():
    layout = "parallel: {replicate: 1, shard: auto, tensor: 1, pipeline: 1, context: 1}"
    assert load(SOURCES + layout).parallel.tensor == 1


def test_every_word_after_data_finds_its_place(space):
    names = ["ch-2.txt", "ch.md", "ch.txt", *(f"{n}.txt" for n in range(9))]
    for name in names:
        Path(name).write_text("text " * 99)
    plan = space.json("plan", "--data", *names[:3], "run.yaml", "seed=1")
    assert (len(plan["sources"]), plan["steps"]) == (3, 8)
    (source,) = space.json("plan", "run.yaml", "--data", *names)["sources"].values()
    assert source["documents"] == 12
    assert list(load_run(data="books.jsonl").sources) == ["books"]
    for mistake in ("data.jsonl", "cache"):
        assert f"use --data {mistake}" in space.lehr("train", mistake, expect=2).err


def test_a_folder_does_not_shadow_a_preset():
    Path("5m").mkdir()
    assert load(SOURCES, model="5m").model.pretrained is None
    assert load(SOURCES, model="./5m").model.pretrained == str(Path("5m").absolute())


@pytest.mark.parametrize(
    ("setting", "notice"),
    [
        ("lr.warmup=2000", "outlasts"),
        ("lr.decay_start=100", "would start after"),
        ("lr={decay_start: 1, decay_span: 2}", "have rate 0"),
        ("skip_steps=100-200", "beyond the last step"),
        ("sources.data={path: run.yaml, field: body}", "no effect on plain text"),
        ("sources.data=run.yaml", "read as one plain text"),
        ("output=.", "is not a lehr run"),
    ],
)
def test_settings_that_would_not_do_what_they_say_get_a_notice(space, setting, notice):
    assert "Note" not in space.lehr("plan", "run.yaml").err
    assert notice in space.lehr("plan", "run.yaml", setting).err


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("```yaml\nseed: 1\n```", "Markdown fence in line 1"),
        ("seed:\xa01\noutput: a", "Line 1 has a no-break space"),
    ],
)
def test_what_pasting_brings_along_is_named(space, text, cause):
    Path("run.yaml").write_text(text, encoding="utf-8")
    assert cause in space.refusal()


def test_overrides_apply_in_the_order_typed_wherever_they_stand():
    words = ["train", "run.yaml", "a=1", "--data", "x", "lora=16", "--output", "o", "lora.base=nf4"]
    assert arguments.parse(words).overrides == ["a=1", "lora=16", "lora.base=nf4"]
