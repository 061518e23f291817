"""A mixture of experts, and the newer dense layers, train on every layout what one process trains."""

import pickle
import re
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

import lehr
from lehr import hardware
from lehr.config.mesh import Mesh, Parallel
from lehr.config.model import Model
from lehr.distributed import expert_muon
from tests.support import ranks
from tests.support.inputs import sentences, write_jsonl
from tests.support.ranks import Launch, assert_agree, needs_ranks
from tests.support.tensors import assert_same_tensors

pytestmark = needs_ranks
slow = partial(pytest.param, marks=pytest.mark.slow)

DENSE = {"hidden_size": 24, "layers": 2, "heads": 12, "kv_heads": 3, "head_dim": 4, "vocab_size": 263}
SPARSE = DENSE | {"experts": 4, "active_experts": 2, "expert_size": 16}
USUAL = {
    "phases": [{"steps": 10, "seq_len": 17}],
    "tokens_per_step": 7 * 17,  # rows whose number and length nothing divides
    "micro_batch": 2,
    "lr": {"peak": 2e-3, "warmup": 2},
    "optimizer": {"clip": 0.5},
    "eval": {"tokens": 7 * 17, "holdout": "5%", "every": 5},
    "report": {"tensorboard": False, "sample_tokens": 0},
}
ADAMW = {"name": "adamw", "clip": 0.5, "eps": 1e-6}
WORK = {
    "bias": {"model": SPARSE | {"shared_expert_size": 13, "shared_expert_gate": True}},
    # Few experts, so that FSDP cuts within them, and matrices that Muon takes as one.
    "few": {
        "model": SPARSE | {"experts": 2, "active_experts": 1, "router_norm": False},
        "optimizer": {"clip": 0.5, "rules": [{"match": "*.experts.gate.*|*.experts.up.*", "join": True}]},
        "recompute": "full",
    },
    "loss": {
        "model": DENSE
        | {"pattern": [{"ffn_size": 37}, {"mixer": "mamba", "experts": 12, "router": "softmax"}]},
        "optimizer": ADAMW,
        "recompute": "selective",
    },
    "dense": {
        "model": DENSE
        | {"ffn_size": 37, "qk_norm_across_heads": True, "norm": "rms_offset", "residual_scale": 0.7}
        | {"logit_scale": 3.0, "logit_cap": 2.0, "attention_cap": 1.5, "attention_scale": 0.9}
        | {"pattern": [{"norm_position": "sandwich"}, {"norm_position": "output", "kv_heads": 6}]},
        "z_loss": 1e-3,
    },
}


def write(space, work, **settings):
    write_jsonl("data.jsonl", sentences(400, words=(1, 6)))
    space.write(**USUAL | WORK[work] | settings)


def name_of(layout):
    return layout.replace("=", "").replace(" ", "-")


def train_each(layouts, rank):
    """In one launch, as a rank's first run costs it twice what a later one does."""
    for layout in layouts:
        run = lehr.load_run("run.yaml", f"output={name_of(layout)}", *ranks.overrides_of(layout))
        assert lehr.Trainer(run).train().state == "finished"


def assert_layouts_agree(space, layouts):
    space.train("output=one", "recompute=none")
    Launch(ranks.size_of(layouts[0]), plant=partial(train_each, layouts)).finish()
    for layout in layouts:
        assert_agree(space, name_of(layout), "one")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("work", "layouts"),
    [
        ("bias", ["expert=4", "expert=2 tensor=2", "replicate=4 expert=2"]),
        ("bias", ["tensor=3"]),
        ("few", ["expert=2 context=2", "replicate=2 tensor=2 expert=2"]),
        ("loss", ["expert=2 pipeline=2", "tensor=2 context=2"]),
        ("loss", ["replicate=3 shard=2 expert=3"]),
        ("dense", ["tensor=2 context=2"]),
    ],
    ids=lambda value: value if isinstance(value, str) else ",".join(map(name_of, value)),
)
def test_a_layout_trains_what_one_process_trains(space, work, layouts):
    write(space, work)
    assert_layouts_agree(space, layouts)


def save_first_gradients(name, sends_all_to_one, rank=0):
    """Each with its place in the whole parameter. Routers of zeros tie, and the first expert wins."""
    trainer = lehr.Trainer(lehr.load_run("run.yaml", f"output={name}"))
    for key, weight in trainer.engine.weights().items():
        if sends_all_to_one and ".router." in key:
            weight.zero_()
    optimizer = trainer.engine.optimizer
    shards = trainer.engine.placement.shards
    step = optimizer.step

    def save_and_step(*arguments):
        found = {key: (shards.get(key, ()), x.grad) for key, x in optimizer.parameters.items()}
        Path(f"{name}-{rank}.gradients").write_bytes(pickle.dumps(found))
        return step(*arguments)

    with mock.patch.object(optimizer, "step", save_and_step):
        trainer.train_step()
    assert trainer.train().state == "finished"


@pytest.mark.parametrize(
    ("parallel", "sends_all_to_one"),
    [
        ({"expert": 2}, True),
        slow({"expert": 4}, False),
        slow({"replicate": 2, "shard": 2, "expert": 2}, False),
        slow({"shard": 4, "expert": 2}, True),
    ],
    ids=str,
)
def test_gradients_are_those_of_one_process(space, parallel, sends_all_to_one):
    """Adam and Muon would hide a factor on them. A rank that gets no token must hold nobody up."""
    settings = {"init": {"std": 0.2}, "phases": [{"steps": 2, "seq_len": 17}], "eval": "off", "lr": 1e-3}
    settings["model"] = SPARSE | {"active_experts": 1, "router_norm": False}
    write(space, "bias", **settings)
    save_first_gradients("one", sends_all_to_one)
    write(space, "bias", **settings, parallel=parallel)
    devices = Mesh.of(Parallel(**parallel)).size
    Launch(devices, plant=partial(save_first_gradients, "many", sends_all_to_one)).finish()

    expected = pickle.loads(Path("one-0.gradients").read_bytes())
    used = expected["blocks.0.ffn.experts.up.weight"][1].flatten(1).any(1)
    assert used.tolist() == [True, *[not sends_all_to_one] * 3]
    for rank in range(devices):
        found = pickle.loads(Path(f"many-{rank}.gradients").read_bytes())
        assert len(found["blocks.0.ffn.experts.up.weight"][1]) < 4
        for key, (shard, gradient) in found.items():
            assert_close(gradient, expected[key][1][shard], rtol=1e-4, atol=1e-6, msg=key)


def count_experts(rank):
    counts = []
    orthogonalise = expert_muon.orthogonalise_in_place

    def counting(stack, dtype):
        counts.append(len(stack))
        ranks.note(rank, matrices=sum(counts), shape=sorted(stack.shape[1:]))
        return orthogonalise(stack, dtype)

    expert_muon.orthogonalise_in_place = counting
    expert_muon.MAX_STACK_ELEMENTS = 2000  # so that it takes several rounds


@pytest.mark.slow
def test_muon_takes_each_expert_whole_and_once(space):
    write(space, "bias", model=SPARSE | {"experts": 3}, phases=[{"steps": 3, "seq_len": 17}], eval="off")
    space.train("output=one")
    ranks.train("replicate=2 shard=2", plant=count_experts)
    assert_agree(space, "out", "one")
    notes = ranks.notes()
    assert [facts["shape"] for facts in notes] == [[16, 24]] * 4
    assert sum(facts["matrices"] for facts in notes) == 3 * 2 * 3 * 3  # steps, layers, experts, matrices


@pytest.mark.slow
def test_a_resume_is_exact_and_may_have_other_expert_ranks(space):
    write(space, "bias", model=SPARSE | {"pattern": [{"balance": "bias"}, {"balance": "loss"}]})
    ranks.train("expert=2", "output=unbroken")
    ranks.train("expert=2", "--stop-after", 3)
    shutil.copytree("out", "moved")
    ranks.train("expert=2")
    space.assert_same_run("out", "unbroken")

    ranks.train("expert=4", "output=moved", "--stop-after", 7)
    space.train("output=moved")
    assert_agree(space, "moved", "unbroken")


@pytest.mark.slow
def test_a_mixture_is_imported_in_parts_adapted_and_exported(space):
    """On samples, whose rows have padding."""
    write(space, "bias", model=SPARSE, phases=[{"steps": 3, "seq_len": 17}], init={"std": 0.1})
    space.train("output=base")
    chats = [
        {"prompt": text[:9], "completion": text[9 : 10 + n % 5]} for n, text in enumerate(sentences(300))
    ]
    write_jsonl("chats.jsonl", chats)
    tuning = {"model": "base/final", "sources": {"chats": "chats.jsonl"}, "chat": "bare", "tokenizer": None}
    write(space, "bias", **tuning, lora=3, optimizer=ADAMW, phases=[{"steps": 3, "seq_len": 17}])
    assert_layouts_agree(space, ["shard=4 expert=2", "expert=2 tensor=2"])
    space.lehr("export", "shard4-expert2/checkpoints/step-3", "exported")
    assert_same_tensors(load_file("exported/model.safetensors"), space.weights("shard4-expert2"))


def take_bf16(rank):
    hardware.cpu_has_bf16 = lambda: True


@pytest.mark.slow
def test_bf16_agrees_to_its_own_rounding(space, bf16_cpu):
    write(space, "bias", precision="bf16", compile=False, phases=[{"steps": 4, "seq_len": 17}])
    space.train("output=one")
    ranks.train("shard=4 expert=2", plant=take_bf16)
    assert space.column("loss") == pytest.approx(space.column("loss", "one"), rel=3e-3)


@pytest.mark.slow
def test_compiled_blocks_agree(space):
    write(space, "bias", model=SPARSE, tokens_per_step=8 * 17, phases=[{"steps": 3, "seq_len": 17}])
    space.train("output=one")
    assert "does not work" not in ranks.train("expert=2", "compile=true", "recompute=selective").err
    assert_agree(space, "out", "one")


@pytest.mark.slow
def test_one_of_64_ranks_of_a_30b_mixture_traces_a_step():
    """With fake tensors, in a process of its own, as it joins a fake process group."""
    code = "import many_devices; many_devices.trace('moe-30b', 64, '{shard: 64, expert: 8}')"
    benchmarks = Path(__file__).parents[2] / "benchmarks"
    result = subprocess.run([sys.executable, "-c", code], cwd=benchmarks, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    held, flops = re.search(r"([\d,]+) of .* (\d+) TFLOP", result.stdout).groups()
    spec = Model("moe-30b").spec()
    assert int(held.replace(",", "")) == pytest.approx(spec.parameter_count / 64, rel=0.05)
    assert int(flops) * 1e12 == pytest.approx(6 * spec.active_parameter_count * 4096, rel=0.15)
