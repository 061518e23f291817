"""Every layout trains what one process trains, on sizes that divide as badly as they may."""

import hashlib
from functools import partial
from pathlib import Path

import pytest

import lehr
from tests.support import ranks
from tests.support.inputs import sentences, write_jsonl
from tests.support.matrix import IS_FULL, in_full_matrix
from tests.support.ranks import assert_agree, needs_ranks
from tests.support.tensors import assert_same_tensors

pytestmark = needs_ranks
slow = partial(pytest.param, marks=pytest.mark.slow)

# An odd vocabulary, odd inner widths, and rows whose number and length nothing divides.
AWKWARD = {"hidden_size": 24, "layers": 5, "heads": 12, "kv_heads": 3, "head_dim": 4, "ffn_size": 37}
AWKWARD |= {"vocab_size": 263, "qk_norm": True}
HYBRID = AWKWARD | {"pattern": ["mamba", "attention"], "state_size": 3, "mamba_norms": True}
QWEN3_5 = AWKWARD | {"pattern": ["deltanet", "attention"], "norm": "rms_offset", "attention_gate": True}
QWEN3_5 |= {"rope_share": 0.5, "key_heads": 3, "value_heads": 12, "key_dim": 4, "value_dim": 3}
# A head of three values is often near 0, where its norm doubles rounding at each step, on one process too.
QWEN3_5 |= {"norm_eps": 1e-2}
# GPT-2's parts and a bigram table, with every kind of dropout.
CLASSIC = AWKWARD | {
    "kv_heads": 6,
    "norm": "layer",
    "gated": False,
    "position_table": 23,
    "bigram_table": 53,
    "positions": "none",
}
CLASSIC |= dict.fromkeys(("attention_bias", "ffn_bias", "head_bias"), True) | {"tie_embeddings": False}
CLASSIC |= dict.fromkeys(("embedding_dropout", "attention_dropout", "ffn_dropout", "dropout"), 0.1)
PHASES = [
    {"name": "short", "steps": 6, "seq_len": 17, "tokens_per_step": 7 * 17},
    {"name": "long", "steps": 4, "seq_len": 23, "tokens_per_step": 5 * 23},
]
USUAL = {"phases": PHASES, "tokens_per_step": None, "micro_batch": 3, "lr": {"peak": 2e-3, "warmup": 2}}
USUAL |= {"eval": {"tokens": 7 * 17, "holdout": "5%", "every": 5}, "report": {"tensorboard": False}}
ADAMW = {"name": "adamw", "clip": 0.5, "eps": 1e-6}
WORK = {
    "muon": {"model": AWKWARD, "optimizer": {"clip": 0.5}},
    "hybrid": {"model": HYBRID, "optimizer": {"clip": 0.5}, "isolate_documents": True},
    "deltanet": {"model": QWEN3_5, "optimizer": {"clip": 0.5}, "isolate_documents": True, "z_loss": 1e-3},
    "classic": {"model": CLASSIC, "optimizer": ADAMW, "recompute": "selective"},
    "tuning": {
        "model": HYBRID,
        "optimizer": ADAMW,
        "sources": {"chats": "chats.jsonl"},
        "chat": "bare",
        "freeze": ["embedding", "blocks.[012]", "blocks.4.ffn.up"],
        "recompute": "full",
        "eval": USUAL["eval"] | {"choices": {"quiz": "quiz.jsonl"}},
    },
}
WORK["untrained"] = WORK["hybrid"] | {"skip_steps": "1-10", "eval": "off"}

SINGLE_AXES = ["replicate=2", "shard=3", "tensor=2", "tensor=3", "context=2", "context=4", "pipeline=2"]
SINGLE_AXES += ["pipeline=3 schedule=afab", "pipeline=2 schedule=interleaved"]
SINGLE_AXES += ["pipeline=2 schedule=interleaved stages_per_device=1"]
FOUR_AXES = "shard=2 tensor=2 pipeline=2 context=2"
COMBINATIONS = [
    "replicate=2 shard=3",
    "shard=2 tensor=3",
    "tensor=2 context=3",
    "replicate=2 context=2",
    "shard=2 pipeline=2 schedule=interleaved",
    "replicate=2 tensor=2 pipeline=2",
    "shard=2 context=2 pipeline=2 schedule=afab",
    "shard=8",
    FOUR_AXES,
]
QUICK = [
    ("muon", "replicate=2"),
    ("classic", "tensor=2"),
]
LAYOUTS = SINGLE_AXES + COMBINATIONS
# Their axes also meet in FOUR_AXES or in the tests of resuming.
COSTLY = ["tensor=2 context=3", "replicate=2 tensor=2 pipeline=2", "shard=8", "context=4"]
COSTLY += ["shard=2 context=2 pipeline=2 schedule=afab"]


def write(space, work, **settings):
    texts = sentences(300, words=(1, 3))
    answers = sentences(300, 1, words=(1, 1))
    write_jsonl("data.jsonl", sentences(400, words=(1, 6)))
    write_jsonl(
        "chats.jsonl",
        [
            {"prompt": a[:9], "completion": b[: 1 + n % 9]}
            for n, (a, b) in enumerate(zip(texts, answers, strict=True))
        ],
    )
    write_jsonl(
        "quiz.jsonl",
        [
            {"context": text[:9], "choices": ["a", "kiln", "the"], "answer": n % 3}
            for n, text in enumerate(texts[:7])
        ],
    )
    space.write(**USUAL | WORK[work] | settings)


def brief(work, layout):
    """Settings for the full matrix, whose cost goes with layers and steps. The other tests keep five and ten.

    Each kind of block is still there, a pipeline's stages are uneven, and both phases are trained.
    """
    axes = dict(word.split("=") for word in layout.split())
    stages = int(axes.get("pipeline", 1))
    if axes.get("schedule") == "interleaved":
        stages *= int(axes.get("stages_per_device", 2))
    layers = max(stages + 1, 3 if work == "tuning" else 2)
    settings = {
        "model": WORK[work]["model"] | {"layers": layers},
        "phases": [PHASES[0] | {"steps": 3}, PHASES[1] | {"steps": 2}],
    }
    if work == "tuning":
        settings["freeze"] = ["embedding", f"blocks.[0-{layers - 3}]", f"blocks.{layers - 1}.ffn.up"]
    return settings


@pytest.fixture
def reference(space, tmp_path_factory):
    """Gives the folder in which one process has trained a work. That is done once in a session."""

    def trained(work, **settings):
        digest = hashlib.sha256(repr(settings).encode()).hexdigest()[:8]
        folder = tmp_path_factory.getbasetemp() / f"reference-{work}-{digest}"
        if not folder.exists():
            write(space, work, **settings)
            space.train("output=reference", "recompute=none")
            Path("reference").rename(folder)
        return folder

    return trained


def assert_trained_alike(space, output, reference, layout):
    assert_agree(space, output, reference)
    assert max(space.column("grad_norm", output)) > 0.5, "clipping was never at work"
    assert space.status(output)["world_size"] == ranks.size_of(layout)


@pytest.mark.parametrize(
    ("work", "layout"), [*QUICK, slow("hybrid", "tensor=2 context=2"), slow("tuning", "shard=2 pipeline=2")]
)
def test_a_layout_trains_what_one_process_trains(space, reference, work, layout):
    write(space, work)
    ranks.train(layout)
    assert_trained_alike(space, "out", reference(work), layout)


@pytest.mark.parametrize("layout", [in_full_matrix("tensor=2 context=2"), in_full_matrix("shard=2 tensor=2")])
def test_native_deltanet_trains_what_one_portable_process_trains(space, reference, layout):
    settings = brief("deltanet", layout)
    write(space, "deltanet", **settings, kernels={"cpu": "native"}, recompute="selective")
    ranks.train(layout)
    assert_trained_alike(space, "out", reference("deltanet", **settings), layout)


@pytest.mark.slow
def test_initial_weights_are_those_of_one_process(space, reference):
    write(space, "untrained")
    ranks.train("shard=2 tensor=2")
    assert_same_tensors(space.weights(), space.weights(reference("untrained")))


def train_each(works, layout, rank):
    """Through the Python interface, as a command takes its process to end with it."""
    for work in works:
        Path(f"begun-{work}").touch()
        run = lehr.load_run(f"{work}.yaml", f"output={work}", *ranks.overrides_of(layout))
        assert lehr.Trainer(run).train().state == "finished"


def train_in_few_launches(works, layout):
    """Returns the errors by work. A rank's first run costs it twice what a later one does."""
    errors = {}
    while works:
        launch = ranks.Launch(ranks.size_of(layout), plant=partial(train_each, works, layout))
        result = launch.finish(expect=None, seconds=1200)
        if set(launch.statuses) == {0}:
            break
        begun = [work for work in works if Path(f"begun-{work}").exists()] or works
        errors[begun[-1]] = f"{launch.statuses}\n{result.err[-5000:]}"
        works = works[len(begun) :]
    return errors


@pytest.mark.slow
@pytest.mark.parametrize("layout", [in_full_matrix(each) if each in COSTLY else each for each in LAYOUTS])
def test_every_work_on_every_layout(space, reference, subtests, layout):
    works = [work for work in WORK if (work, layout) not in QUICK]
    if ranks.size_of(layout) >= 4 and not IS_FULL:  # they take turns, to fit into CI
        turns = 3 if layout == FOUR_AXES else 2
        works = works[LAYOUTS.index(layout) % turns :: turns]
    for work in works:
        write(space, work, **brief(work, layout))
        Path("run.yaml").rename(f"{work}.yaml")
    errors = train_in_few_launches(works, layout)
    for work in works:
        with subtests.test(work):
            assert work not in errors, errors[work]
            alone = reference(work, **brief(work, layout))
            if work == "untrained":
                assert_same_tensors(space.weights(work), space.weights(alone))
            else:
                assert_trained_alike(space, work, alone, layout)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["context=2 pipeline=2", "shard=2 tensor=3"])
def test_unusual_blocks_split_too(space, layout):
    pattern = [
        {"causal": False},
        {"window": 5},
        {"norm_position": "post"},
        {"residual": False},
        {"ffn_size": 0},
    ]
    write(space, "classic", model=AWKWARD | {"pattern": pattern})
    space.train("output=one")
    ranks.train(layout)
    assert_agree(space, "out", "one")


RESUMES = [
    ("muon", ["shard=2", "tensor=3", ""]),
    slow("classic", ["", "shard=2 pipeline=2", "replicate=3"]),
    slow("muon", ["shard=8", "shard=3", "replicate=2 shard=2"]),
    slow("classic", ["shard=2", "shard=4", "tensor=2"]),
    slow("hybrid", [FOUR_AXES, "pipeline=2 schedule=interleaved", "context=3"]),
    slow("tuning", ["replicate=2", "tensor=2 pipeline=3", "shard=3 context=2"]),
]


@pytest.mark.parametrize(("work", "layouts"), RESUMES)
def test_a_run_carries_on_in_another_layout(space, reference, work, layouts):
    write(space, work)
    for layout, last in zip(layouts, (3, 7, 10), strict=True):
        (partial(ranks.train, layout) if layout else space.train)("--stop-after", last)
        assert space.status().items() >= {"step": last, "world_size": ranks.size_of(layout)}.items()
    assert_agree(space, "out", reference(work))


@pytest.mark.parametrize(
    "layout", [slow("shard=2"), slow("replicate=2"), in_full_matrix("replicate=2 tensor=2 pipeline=2")]
)
def test_on_the_same_layout_a_resumed_run_is_the_unbroken_one(space, layout):
    write(space, "hybrid")
    ranks.train(layout, "output=unbroken")
    ranks.train(layout, "--stop-after", 4)
    ranks.train(layout, "eval.every=5")
    space.assert_same_run("out", "unbroken")
