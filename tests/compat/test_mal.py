"""MAL and its JSON form: what is read, what is refused, and where."""

import json
import random
import re
from pathlib import Path

import pytest

from lehr import Refusal
from lehr.compat.hermes.config import to_config
from lehr.compat.hermes.definition import read_definition, to_model
from lehr.config import run_from_mapping
from lehr.config.model import Model
from lehr.config.schema import to_plain
from tests.support.files import REPOSITORY
from tests.support.mal_samples import ALL, CLASSIC, HYBRID, ODD, write_mal

FIXTURES = REPOSITORY.parent / "shared/fixtures/mal"


def spec_of(text, name="model.mal"):
    return to_model(read_definition(write_mal(text, name))).spec()


def refusal_of(text, name="model.mal"):
    with pytest.raises(Refusal) as refusal:
        spec_of(text, name)
    return str(refusal.value)


@pytest.mark.skipif(not FIXTURES.exists(), reason="needs the shared MAL samples")
def test_the_shared_samples(space):
    for name, expected in json.loads((FIXTURES / "expected.json").read_text()).items():
        if "line" in expected:
            assert (
                f"{Path(name).name}:{expected['line']}:" in space.lehr("model", FIXTURES / name, expect=2).err
            )
        else:
            assert space.json("model", FIXTURES / name).items() >= expected.items()


def test_hermess_presets_have_their_sizes(space):
    sizes = {"nano": 4_227_392, "tiny": 9_241_728, "hybrid-tiny": 9_970_304, "retriever-100m": 115_798_016}
    sizes |= {"gpt2-small": 162_556_416, "gpt2_medium": 468_609_024, "GPT2-large": 1_026_424_320}
    sizes |= {"llama-small": 334_005_248, "llama-7b": 6_738_415_616, "mistral-7b": 7_241_732_096}
    assert {name: space.json("model", f"hermes/{name}")["parameters"] for name in sizes} == sizes
    assert space.json("model", "hermes/hybrid-tiny")["layers"] == ["mamba", "mamba", "attention"] * 2
    assert to_config(Model("hermes/mistral-7b").spec(), 1)["block"]["attention"]["window_size"] == 4096
    assert "Choose from: hermes/nano" in space.lehr("model", "hermes/huge", expect=2).err


def test_the_json_form_has_hermess_fields_in_its_order():
    definition = read_definition(write_mal('model m { description: "a \\"b\\"\n# c" output { norm: none } }'))
    assert json.dumps(definition, separators=(",", ":")) == (
        '{"name":"m","description":"a \\\\\\"b\\\\\\"\\n# c","vocab_size":32000,'
        '"max_seq_len":2048,"hidden_size":768,'
        '"num_layers":12,"block":{"name":"default","attention":{"name":"default","num_heads":null,'
        '"num_kv_heads":null,"head_dim":null,"dropout":0.0,"bias":false,"position_encoding":{"Rope":'
        '{"theta":10000.0,"scaling":null}},"window_size":null,"causal":true,"qk_norm":false},"ssm":null,'
        '"ffn":{"name":"default","hidden_dim":null,"activation":"SwiGLU","bias":false,"dropout":0.0,'
        '"gate":true},"norm":{"norm_type":"RmsNorm","eps":1e-05},"norm_position":"Pre","residual":true,'
        '"dropout":0.0},"pattern":null,"embeddings":{"tie_weights":false,"dropout":0.0,"scale":null},'
        '"output":{"bias":false,"norm":{"norm_type":"None","eps":0.0}}}'
    )


@pytest.mark.parametrize("name", ALL)
def test_json_and_the_run_file_can_say_what_mal_says(name):
    spec = spec_of(ALL[name])
    assert spec_of(json.dumps(read_definition(Path("model.mal"))), "model.json") == spec
    assert spec_of(json.dumps(to_config(spec, 1)), "model.json") == spec
    assert run_from_mapping({"sources": {"a": "a"}, "model": to_plain(Model.of(spec))}).model.spec() == spec


def test_a_reference_takes_the_definition_as_it_stands():
    spec = spec_of("""
        ffn f { hidden_dim: 5 }  block f { ffn: f }  ffn f { hidden_dim: 6 hidden_dim: 7 }  block g { ffn: f }
        attention unused { position_encoding: alibi { slopes: learned } num_heads: 0 }
        model m { depth: 1 }  model m { depth: 3 pattern: [f, g]
        embeddings { scale: 2 } embeddings { dropout: 0.5 } }
    """)
    assert [block.ffn.size for block in spec.blocks] == [5, 7, 5]
    assert (spec.embedding_scale, spec.embedding_dropout) == (2, 0.5)


def test_spacing_marks_and_line_ends_change_nothing():
    spec = spec_of(CLASSIC)
    assert spec_of(re.sub(r"\s", "", CLASSIC)) == spec
    assert spec_of("\ufeff# größe\r\n\r\n" + CLASSIC.replace("\n", " # }\r\n"), "Model.MAL") == spec


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", "1:1: expected a definition like `model NAME { }`, found the end of the file"),
        ("model m {\n  depth: 2,\n}", "2:11: expected a property of `model` or `}`, found `,`"),
        ("model m { depth = 2 }", "1:17: expected `:`, found `=`"),
        ("model m { dpeth: 2 }", "Did you mean `depth`?"),
        ("model m { num_heads: 2 }", "It belongs in `attention`"),
        ("Model m { }", "found `Model`. MAL's words are in lower case"),
        ("model m { depth: 1e1 }", "1:18: expected a whole number"),
        ("model m { depth: ٣ }", "1:18: expected a whole number"),
        ("model m { embeddings { scale: .5 } }", "1:31: expected a number"),
        ("model m { embeddings { scale: 1e999 } }", "1:31: expected a finite number"),
        ("model m { embeddings: { } }", "1:21: expected `{`"),
        ('model m { description: "open }', "1:24: expected text between two double quotes"),
        ("model m { block: { norm: rmsnorm } }", "1:34: expected `{`"),
        ("model m { block: { ffn: { activation: gelux } } }", "1:39: expected `swiglu` or"),
        ("model m { pattern: [] }", "1:21: expected the name of a `block`"),
        ("block a { } model m { pattern: [a a] }", "1:35: expected `,` or `]`"),
        ("model m { block: m }", "1:18: no block named `m` is defined above"),
        ("block a { ffn: a } ffn a { } model m { }", "1:16: no ffn named `a`"),
        ("model m { }\nmodel n { }", "2:1: a second model"),
        ("model m {\x1b[2J }", "found '\\x1b'"),
        ("model m " + "{" * 100_000, "1:10: expected a property"),
        ("model m { depth: " + "9" * 5000 + " }", "1:18: expected a whole number"),
        ("block a { } model m { pattern: [" + "a," * 5000 + "] }", "at most 4,096 blocks"),
        ("model m { depth: 1000000 }", "1:11: expected `num_layers` from 1 to 4,096"),
        ("model m { d_model: 1200000 depth: 4000 }", "parameters are past the limit"),
        ("model m { d_model: 50 }", "1:1: 12 heads of size 4.16667 do not make up hidden_size 50"),
        ("model m { d_model: 36 }", "RoPE needs an even head size, not 3"),
        ("model m { block: { attention: { head_dim: 32 } } }", "1:33: 12 heads of size 32"),
        ("model m { block: { attention: { kv_heads: 5 } } }", "1:33: num_kv_heads 5 does not divide"),
        ("model m { block: { attention: { position_encoding: learned { } } } }", "1:33: expected `rope` or"),
        (
            "model m { block: { attention: { position_encoding: rope { base: -1 } } } }",
            "1:59: expected a theta",
        ),
        (
            "block a { } block b { attention: { n_heads: 6 } } model m { pattern: [a, b] }",
            "1:36: hermes needs",
        ),
        ("model m { block: { dropout: 1 } }", "1:20: expected a dropout from 0 to below 1"),
        ("model m { block: { ssm: { dt_rank: 0 } } }", "1:27: expected `dt_rank` from 1"),
    ],
    ids=lambda text: ascii(text[:40]),
)
def test_a_fault_is_refused_with_its_place(text, expected):
    assert expected in refusal_of(text)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ('"hidden_size": 24', '"hidden_size": 24.5', "6:3: expected a whole number for `hidden_size`"),
        ('"hidden_size": 24', '"hidden_size": true', "6:3: expected a whole number for `hidden_size`"),
        ('"hidden_size": 24', '"d_model": 24', "1:1: expected `hidden_size` in this object"),
        ('"hidden_size": 24,', '"hidden_size": 24', "7:3: not valid JSON"),
        ('"GELU"', '"gelu"', "31:7: expected one of SiLU"),
        ('"scale": 3.0', '"scale": NaN', "expected a number for `scale`"),
        ('"scale": 3.0', '"scale": 1' + "0" * 400, "embedding_scale: expected a number"),
        ('"pattern": null', '"pattern": [1]', "expected a list of blocks"),
        ('"pattern": null', '"pattern": ' + "[" * 100_000, "nested too deeply"),
    ],
    ids=lambda text: text[:30],
)
def test_a_fault_in_json_is_refused_with_its_place(old, new, expected):
    text = json.dumps(read_definition(write_mal(CLASSIC)), indent=2)
    assert expected in refusal_of(text.replace(old, new), "model.json")


def mutated(text, rng):
    words = re.findall(r'[\w."+-]+|\S', text)
    strangers = [
        *words,
        "0",
        "-1",
        "1e308",
        "1e-320",
        "9" * 19,
        "null",
        "[]",
        "{}",
        '""',
        "#",
        "\0",
        "é",
        "\\",
    ]
    for _ in range(rng.randint(1, 3)):
        place = rng.randrange(len(words))
        words[place : place + rng.randint(0, 2)] = rng.choices(strangers, k=rng.randint(0, 2))
    return " ".join(words)


@pytest.mark.parametrize("suffix", ["mal", "json"])
def test_a_damaged_file_is_read_or_refused_with_its_place(suffix):
    rng, name, outcomes = random.Random(0), f"model.{suffix}", set()
    texts = [
        text if suffix == "mal" else json.dumps(read_definition(write_mal(text))) for text in ALL.values()
    ]
    for _ in range(1500):
        try:
            spec = spec_of(mutated(rng.choice(texts), rng), name)
        except Refusal as refusal:
            assert re.match(rf"{name}:\d+:\d+: ", str(refusal))
            outcomes.add("refused")
        else:
            assert spec_of(json.dumps(to_config(spec, 1)), "again.json") == spec
            outcomes.add("read")
    assert outcomes == {"read", "refused"}


def test_what_hermes_would_ignore_gets_a_notice(space):
    assert "model.mal:5:34: lehr follows `norm_position: post`" in space.lehr("model", write_mal(ODD)).err
    write_mal("block a { attention: { } ssm: { } } model m { depth: 1 block: a pattern: [a, a] }")
    notices = space.lehr("model", "model.mal").err
    assert all(text in notices for text in ("beside `ssm`", "beside `pattern`", "only the first 1 blocks"))


def test_keys_go_over_a_files_blocks(space):
    def blocks(*overrides):
        return space.json("plan", "run.yaml", *overrides)["model"]

    space.write(model=str(write_mal(HYBRID)))
    assert blocks("model.positions=none")["pattern"][1]["positions"] == "none"
    assert (blocks("model.mixer=mamba", "model.ffn_size=0")["pattern"][1]["state_size"]) == 16
    attention, mamba = blocks("model.pattern=[attention, mamba]")["pattern"]
    assert (attention["kv_heads"], mamba["dt_rank"], mamba["ffn_size"]) == (2, 3, 24)


def test_a_mal_file_is_a_runs_model_and_its_edits_are_seen(space):
    space.write(model=str(write_mal(HYBRID)))
    wider = space.json("plan", "run.yaml", "model.hidden_size=32", "model.heads=8")["model"]
    assert (wider["vocab_size"], wider["pattern"][1]["head_dim"]) == (257, 4)
    assert "more than the model's context_length, 64" in space.refusal("phases.0.seq_len=128")
    space.train("output=unbroken")
    space.train("--stop-after", 3)
    write_mal(HYBRID.replace("qk_norm: true", "qk_norm: true window_size: 3"))
    assert "model.pattern.1.window: 0 → 4" in space.refusal()
    Path("model.mal").unlink()
    space.lehr("train", "out")
    space.assert_same_run("out", "unbroken")
    assert "has no weights" in space.lehr("generate", write_mal(HYBRID), expect=2).err
