"""Optimizer state in 8 bits and in main memory, against fp32 state on the device."""

import copy
import json
from functools import partial
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import lehr
from lehr.config import run
from lehr.config.parameter_groups import ParameterGroup
from lehr.optim import Optimizer, sizes
from lehr.optim.moments import Place, Storage, assign
from lehr.optim.table import state_of
from tests.support.meta_gpu import meta_gpu, planned
from tests.support.models import TINY
from tests.support.optimizers import LOSS
from tests.support.real_gpu import assert_step_never_waits
from tests.support.tensors import assert_same_tensors

slow = partial(pytest.param, marks=pytest.mark.slow)

YES = torch.tensor(True)
# Rows that end within a block, a joined pair, a stack of experts, and rows too short for 8 bits.
MATRICES = {"wide": (70, 301), "upper": (5, 33), "lower": (9, 33), "experts": (3, 7, 130), "thin": (40, 3)}
SHAPES = {"muon": MATRICES, "adamw": MATRICES | {"vector": (2001,), "single": ()}, "sgd": MATRICES}


@pytest.fixture
def small_slices(monkeypatch):
    monkeypatch.setattr(sizes, "CPU_SLICE_ELEMENTS", 1900)


def build(name, shapes=None, **keys):
    own = {"adamw": {"betas": (0.9, 0.999)}, "muon": {"momentum": 0.9}, "sgd": {}}[name]
    generator = torch.Generator().manual_seed(0)
    weights = {
        key: torch.randn(shape, generator=generator) for key, shape in (shapes or SHAPES[name]).items()
    }
    joined = {"upper": "upper", "lower": "upper"} if name == "muon" else {}
    groups = {key: ParameterGroup(name, 1.0, 0.1, joined=joined.get(key)) for key in weights}
    return Optimizer(weights, groups, run.Optimizer(name, **own | keys))


def step(*optimizers, loss=LOSS, make=torch.randn_like):
    for name, weight in optimizers[0].parameters.items():
        gradient = make(weight)
        for optimizer in optimizers:
            optimizer.parameters[name].grad = gradient.clone()
    return [optimizer.step(0.01, loss) for optimizer in optimizers]


def decoded(optimizer):
    return {
        f"{name}/{key}": moment.read(slice(None))
        for _, update in optimizer.groups
        for name, moments in update.moments.items()
        for key, moment in moments.items()
    }


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("state", ["fp32", "8bit"])
def test_offloaded_state_gives_the_same_bits(small_slices, name, state):
    resident = build(name, state=state)
    offloaded = build(name, state=state, offload=True)
    for _ in range(3):
        step(resident, offloaded)
    assert_same_tensors(offloaded.parameters | offloaded.state(), resident.parameters | resident.state())


@pytest.mark.parametrize("name", ["muon", "adamw"])
def test_8bit_state_follows_fp32_state(small_slices, name):
    exact = build(name)
    small = build(name, state="8bit")
    start = copy.deepcopy(exact.parameters)
    for _ in range(6):
        step(exact, small)
    for key, weight in exact.parameters.items():
        error = (small.parameters[key] - weight).norm() / (weight - start[key]).norm()
        assert 0 < error < 0.03 if key in MATRICES.keys() - {"thin"} else error == 0, key
    for key, moment in decoded(exact).items():
        assert (decoded(small)[key] - moment).norm() <= 0.03 * moment.norm(), key


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("state", ["fp32", "8bit"])
def test_the_planned_bytes_are_those_held(name, state):
    held = sum(
        x.nbytes for key, x in build(name, state=state).state().items() if "mean" in key or "mom" in key
    )
    guards_mean = 4
    settings = run.Optimizer(name, state=state)
    assert (
        sum(state_of(name, shape, settings, "cpu").stored for shape in SHAPES[name].values())
        == held - guards_mean
    )


@pytest.mark.parametrize("name", ["muon", "adamw"])
@pytest.mark.parametrize("keys", [{"state": "8bit"}, {"offload": True}], ids=str)
def test_a_rejected_step_changes_nothing_and_a_reset_forgets_all(name, keys):
    optimizer = build(name, **keys)
    step(optimizer)
    before = copy.deepcopy(optimizer.parameters | optimizer.state())
    step(optimizer, loss=torch.tensor(torch.inf))
    step(optimizer, make=lambda weight: torch.full_like(weight, torch.nan))
    before["guard/rejected_in_a_row"] += 2
    assert_same_tensors(optimizer.parameters | optimizer.state(), before)

    optimizer.begin_phase(reset=True)
    fresh = build(name, **keys)
    step(optimizer, fresh)
    assert_same_tensors(optimizer.state(), fresh.state())


def test_changes_far_below_one_code_add_up():
    """The first column holds each block's scale still, and the others decay by a thousandth a step."""
    values = torch.rand(16, 64) / 2 + 0.25
    values[:, 0] = 1
    moment = Storage(is_8bit=True).moment(values, Place.whole(values), is_square=True)
    decay = torch.full((64,), 0.999).index_fill(0, torch.tensor(0), 1)
    assign(moment, values, torch.tensor(0.0), YES)
    for steps in torch.arange(1.0, 301):
        assign(moment, moment.read(slice(None)) * decay, steps, YES)
    ratios = moment.read(slice(None)) / (values * decay**300)
    assert ratios.mean().item() == pytest.approx(1, abs=0.01) and ratios.std() < 0.05


def test_gradients_of_any_size_in_one_block_give_ordinary_updates():
    sizes_by_column = torch.cat([torch.logspace(0, -12, 127), torch.zeros(1)])
    exact, small = (
        build("adamw", {"matrix": (64, 128)}, state=state, eps=1e-30, clip=0) for state in ("fp32", "8bit")
    )
    largest = {exact: 0.0, small: 0.0}
    for _ in range(20):
        for optimizer in largest:
            optimizer.parameters["matrix"].zero_()
        step(exact, small, make=lambda weight: torch.randn_like(weight) * sizes_by_column)
        largest = {each: max(x, each.parameters["matrix"].abs().max()) for each, x in largest.items()}
    assert largest[small] < 3 * largest[exact]
    assert not small.parameters["matrix"][:, -1].any()


@pytest.mark.parametrize("is_square", [False, True])
def test_the_codes_of_a_shard_are_those_of_the_whole(small_slices, is_square):
    whole = torch.randn(40, 301) ** (2 if is_square else 3)

    def stored(values, place):
        moment = Storage(is_8bit=True).moment(values, place, is_square)
        assign(moment, values, torch.tensor(7.0), YES)
        return moment.tensors("x")

    expected = stored(whole, Place.whole(whole))
    rows = slice(11, 16)
    for columns in map(slice, *zip(*pairwise((0, 5, 128, 130, 290, 301)), strict=True)):
        share_maxima = partial(torch.Tensor.clamp_, min=expected["x_scales"][rows])
        found = stored(whole[rows, columns], Place(whole.shape, (rows, columns), share_maxima))
        own = {"x_codes": expected["x_codes"][rows, columns], "x_scales": expected["x_scales"][rows]}
        assert_same_tensors(found, own)


@pytest.mark.parametrize("name", ["adamw", slow("muon")])
def test_a_run_with_8bit_state_resumes_exactly_with_or_without_offload(space, name):
    """With accumulation and clipping at work."""
    space.write(
        optimizer={"name": name, "state": "8bit", "clip": 0.1},
        micro_batch=1,
        eval="off",
        model=TINY | {"layers": 1},
        phases=[{"steps": 4, "seq_len": 64}],
    )
    space.train("output=unbroken")
    space.train("--stop-after", 2, "optimizer.offload=true")
    assert "optimizer.state: 8bit → fp32" in space.refusal("optimizer.state=fp32")
    space.train()
    space.assert_same_run("out", "unbroken")
    assert min(space.column("grad_norm")) > 0.1

    state = load_file("out/checkpoints/step-4/optimizer.safetensors")
    codes = sum(x.numel() for key, x in state.items() if key.endswith("_codes"))
    assert sum(x.nbytes for x in state.values()) < 0.3 * 4 * codes


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_a_run_may_begin_to_offload_at_any_launch(space, optimizer):
    space.write(optimizer={"name": optimizer, "clip": 0.1}, micro_batch=1)
    space.train("output=unbroken")
    space.train("--stop-after", 3)
    space.train("optimizer.offload=true", "optimizer.state=fp32")
    space.assert_same_run("out", "unbroken")
    assert min(space.column("grad_norm")) > 0.1


@pytest.mark.parametrize(("key", "value"), [("state", "8bit"), ("offload", True)])
def test_a_plugins_optimizer_is_refused_either_key(space, key, value):
    space.write(optimizer={"name": "mine", key: value})
    with pytest.raises(lehr.Refusal, match=f"optimizer.{key}.*`mine` is a plugin's optimizer"):
        lehr.Trainer(lehr.load_run("run.yaml", plugins={"mine": torch.optim.Adam}))
    assert not Path("out/checkpoints").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "experts"), [("adamw", {}), ("muon", {"experts": 4, "expert_size": 512})])
def test_a_gpu_holds_less_and_waits_for_nothing(name, experts):
    model = {"vocab_size": 16_384, "hidden_size": 1024, "layers": 1, "heads": 8} | experts
    usual = f"model={json.dumps(model)}", "phases.0={steps: 10, seq_len: 16}", "tokens_per_step=16"
    beside_state = set()
    peaks = []
    for keys in ({}, {"state": "8bit"}, {"offload": True}, {"state": "8bit", "offload": True}):
        with meta_gpu() as gpu:
            job = planned(*usual, f"optimizer={json.dumps({'name': name} | keys)}")
            peaks.append(gpu.peak_of(job.step))
            state = job.engine.optimizer.state().values()
            assert all(x.is_cpu == ("offload" in keys) for x in state if x.ndim)
            beside_state.add((gpu.live - sum(x.nbytes for x in state if x.is_meta), gpu.copies_to_host))
    assert len(beside_state) == 1
    assert peaks[0] > peaks[1] > peaks[2]


@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine that cannot pin memory")
def test_state_that_cannot_be_pinned_is_offloaded_all_the_same(caplog):
    weight = SimpleNamespace(shape=(3, 5), dtype=torch.float32, device=torch.device("cuda"))
    (stored,) = Storage(is_offloaded=True).moment(weight, Place.whole(weight)).tensors("x").values()
    assert stored.is_cpu and "pinned memory" in caplog.text


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", ["muon", "adamw"])
@pytest.mark.parametrize("state", ["fp32", "8bit"])
def test_offload_on_a_gpu_changes_nothing_and_never_waits(space, name, state):
    space.write(optimizer={"name": name, "state": state}, device="cuda", deterministic=True, compile=False)
    space.process("train", "run.yaml", "output=resident")
    for arguments in (["--stop-after", 3], []):
        space.process("train", "run.yaml", "optimizer.offload=true", *arguments)
    space.assert_same_run("out", "resident")

    trainer = space.trainer("output=other", "optimizer.offload=true", "deterministic=false")
    assert all(x.is_pinned() for x in trainer.engine.optimizer.state().values() if x.ndim)
    assert_step_never_waits(trainer)
