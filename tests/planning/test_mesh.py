"""The arithmetic of layouts, and what `lehr plan` makes of it. None of it needs a second process."""

import itertools
import math
import random
from functools import partial

import pytest
import torch

from lehr.config.mesh import AXES, Mesh, meshes
from lehr.config.model import Model
from lehr.config.sharding import balanced_stages, misfit
from lehr.data.batch import DataRank
from lehr.distributed.optimizer import Matrix, deal
from lehr.kernels import trials
from lehr.kernels.attention import attention
from lehr.kernels.masks import BLOCK, block_mask
from lehr.spec.attention import AttentionSpec
from tests.support.models import HYBRID, TINY, random_model
from tests.support.shards import assert_shards_cover_once
from tests.support.tensors import largest_tensor


def test_the_holders_shards_cover_every_parameter_once():
    rng = random.Random(0)
    for _ in range(40):
        sizes = {"hidden_size": 24, "layers": 6, "heads": 12, "kv_heads": rng.choice([1, 3, 4, 12])}
        sizes |= {"vocab_size": rng.randint(13, 50), "ffn_size": rng.randint(13, 40), "attention_bias": True}
        spec = random_model(**HYBRID | sizes).spec
        mesh = rng.choice([mesh for mesh in meshes(rng.choice([6, 8, 12, 24])) if not misfit(mesh, spec)])
        assert_shards_cover_once(mesh, spec)


def test_groups_part_the_ranks_in_the_order_of_their_index():
    mesh = Mesh(2, 3, 1, 2, 2)
    for count in range(len(AXES) + 1):
        for axes in itertools.combinations(AXES, count):
            groups = mesh.groups(*axes)
            assert sorted(itertools.chain(*groups)) == list(range(24))
            for group in groups:
                assert [mesh.index(rank, *axes) for rank in group] == list(range(mesh.count(*axes)))


def test_every_row_has_one_device_and_one_micro_batch():
    for rows, devices, most in itertools.product(range(1, 12), range(1, 6), range(1, 5)):
        dealt = [DataRank(index, devices).rows(rows) for index in range(devices)]
        assert sorted(row for own in dealt for row in own) == list(range(rows))
        for pipeline, schedule in [(1, "1f1b"), (3, "1f1b"), (2, "interleaved")]:
            mesh = Mesh(pipeline, shard=devices, schedule=schedule)
            count, size = mesh.micro_batches(mesh.own_rows(rows), most)
            assert (
                count * size >= DataRank(0, devices).padded_size(rows) == mesh.own_rows(rows)
                and size <= most
                and count >= pipeline
            )


def test_no_other_cut_has_a_faster_slowest_stage():
    rng = random.Random(0)
    for _ in range(30):
        layers = rng.randint(2, 8)
        pattern = [{"ffn_size": rng.choice([8, 64, 500])} for _ in range(layers)]
        spec = random_model(
            layers=layers, ffn_size=None, pattern=pattern, vocab_size=rng.choice([9, 900])
        ).spec
        costs = [
            6 * sum(p.size for p in block.parameters(32).values()) + 12 * 32 * 16 for block in spec.blocks
        ]
        costs[-1] += 6 * 32 * spec.vocab_size
        count = rng.randint(1, layers)
        stages = balanced_stages(spec, 16, count)
        assert list(itertools.chain(*stages)) == list(range(layers)) and all(stages) and len(stages) == count
        cuts = ((0, *inner, layers) for inner in itertools.combinations(range(1, layers), count - 1))
        best = min(max(sum(costs[a:b]) for a, b in itertools.pairwise(cut)) for cut in cuts)
        assert max(sum(costs[layer] for layer in stage) for stage in stages) == best


def test_muons_work_is_spread_evenly():
    parameters = Model("8b").spec().parameters().items()
    matrices = [Matrix(part.shape, (name,), 0, 0) for name, part in parameters if part.role == "hidden"]
    for owners in (3, 8, 32):
        dealt = deal(matrices, owners)
        assert sorted(matrix.names for own in dealt for matrix in own) == sorted(m.names for m in matrices)
        loads = [sum(matrix.cost for matrix in own) for own in dealt]
        assert max(loads) < 1.05 * min(loads)


@pytest.mark.parametrize(
    ("layout", "devices", "message"),
    [
        ("tensor=3", 3, "parallel.tensor: 3 devices do not divide the model's 4 heads"),
        ("tensor=2 context=4", 8, "parallel.context: 8 devices (context times tensor) do not divide"),
        ("pipeline=4", 4, "parallel.pipeline: 4 stages are more than the model's 2 layers"),
        ("pipeline=2 schedule=interleaved", 2, "4 stages are more"),
        ("pipeline=2 schedule=interleaved stages_per_device=3", 2, "6 stages are more"),
        ("tensor=2", 3, "takes a multiple of 2 devices, and this launch has 3"),
        ("shard=2 replicate=2", 8, "takes 4 devices, and this launch has 8"),
    ],
)
def test_a_layout_that_does_not_divide_is_refused_with_some_that_do(space, layout, devices, message):
    overrides = [f"parallel.{word}" for word in layout.split()]
    refusal = space.lehr("plan", "run.yaml", "--devices", devices, *overrides, expect=2).err
    assert message in refusal and not list(space.path.glob("cache/**/tokens.bin"))
    offered = refusal.partition(f"works on {devices}: ")[2].strip(".\n").replace("}, ", "}|").split("|")
    assert len(offered) > 1
    for parallel in offered:
        assert (
            space.json("plan", "run.yaml", "--devices", devices, f"parallel={parallel}")["layout"] == parallel
        )


def test_a_layout_for_several_is_never_trained_on_one(space):
    assert "Use --nproc 2, or no `parallel` key" in space.refusal("parallel.tensor=2")
    assert space.json("plan", "run.yaml", "parallel.tensor=2")["devices"] == 2


@pytest.mark.parametrize(
    ("parallel", "expected"),
    [
        ("{shard: auto}", "{shard: 4}"),
        ("{tensor: 2}", "{shard: 2, tensor: 2}"),
        ("{shard: 2}", "{replicate: 2, shard: 2}"),
    ],
)
def test_an_open_axis_takes_the_rest(space, parallel, expected):
    assert space.json("plan", "run.yaml", "--devices", 4, f"parallel={parallel}")["layout"] == expected


def test_left_open_a_model_is_sharded_only_where_it_must_be(space):
    def planned(model, gpu):
        return space.json("plan", "--model", model, "--devices", 8, "--device-type", gpu)["parallel"]

    assert planned("100m", "h100")["replicate"] == 8
    assert planned("8b", "H100")["replicate"] < 8


@pytest.mark.slow
@pytest.mark.parametrize("model", ["8b", "70b"])
def test_a_plan_for_a_cluster_allocates_nothing_and_suggests_what_fits(space, model):
    arguments = "plan", "--model", model, "--devices", 512, "--device-type", "h100"
    with largest_tensor() as largest:
        plan = space.json(*arguments)
    assert largest.size == 0 and plan["devices"] == 512
    assert plan["suggestions"][0]["layout"] == plan["layout"]
    for suggestion in plan["suggestions"]:
        assert math.prod(suggestion["parallel"][axis] for axis in AXES) == 512
        assert suggestion["memory_bytes"] < 80e9 and suggestion["parallel"]["tensor"] <= 8
    assert "estimates" in space.lehr(*arguments).out
    assert "h100" in space.lehr(*arguments[:-1], "h101", expect=2).err


def test_estimates_follow_the_sizes(space):
    def estimates(parallel, *more):
        arguments = (
            "--model",
            "1b",
            "--devices",
            8,
            "--device-type",
            "h100",
            "optimizer=adamw",
            "micro_batch=1",
        )
        plan = space.json("plan", *arguments, f"parallel={parallel}", *more)
        return plan["parameters"], plan["layout_estimates"]

    count, replicated = estimates("{replicate: 8}")
    assert replicated["memory_bytes"]["state"] == 12 * count
    assert replicated["sent_bytes_per_step"]["replicate"] == pytest.approx(2 * 7 / 8 * 4 * count)
    assert estimates("{shard: 8}")[1]["memory_bytes"]["state"] == pytest.approx(12 * count / 8, rel=0.01)
    kept = [
        estimates("{shard: 8}", f"recompute={how}")[1]["memory_bytes"]["activations"]
        for how in ("none", "selective", "full")
    ]
    assert kept[0] > kept[1] > kept[2]


@pytest.mark.parametrize("model", [TINY, HYBRID | {"dropout": 0.1}])
def test_recomputation_changes_no_bit(space, model):
    space.write(model=model, isolate_documents=True)
    space.train()
    for how in ("selective", "full"):
        space.train(f"recompute={how}", f"output={how}")
        space.assert_same_run(how, "out")


def test_recomputation_keeps_less(space):
    def held(how):
        model, ids = (
            space.trainer(f"recompute={how}", "model.layers=4").model,
            torch.zeros(4, 64, dtype=torch.long),
        )
        with torch.profiler.profile(profile_memory=True) as profile:
            hidden = model(ids)
        assert hidden.requires_grad
        return sum(event.self_cpu_memory_usage for event in profile.key_averages())

    assert held("none") > 1.2 * held("selective") > 3 * held("full")


@pytest.mark.slow
@pytest.mark.gpu
def test_the_trial_of_flex_attention_passes_on_a_gpu_and_costs_a_notice_elsewhere(caplog, monkeypatch):
    """A CPU has no backward pass for it, which must be the only fault that is found."""

    def call(compiled, *arguments, **keywords):
        try:
            return compiled(*arguments, **keywords)
        except Exception as error:
            errors.append(str(error))
            raise

    errors = []
    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda *given, **options: partial(call, compile(*given, **options)))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    assert trials.flex_works(AttentionSpec(4, 2, 16), device, torch.float32) == (device == "cuda")
    assert caplog.text.count("FlexAttention does not work") == len(errors) == (device == "cpu")
    assert all("does not support backward on CPU" in error for error in errors), errors


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_flex_attention_gives_a_plain_softmax_within_windows_and_documents():
    """Forward and uncompiled, which any CPU can do."""
    length = 2 * BLOCK + 16
    places = torch.arange(length)
    window = (places - BLOCK + 1).clamp(min=0)
    documents = places // 100 * 100
    earliest = torch.stack([window, documents])
    q = torch.randn(2, 4, length, 16)
    k, v = torch.randn(2, 2, 2, length, 16)
    is_seen = (earliest[:, None, :, None] <= places) & (places <= places[:, None])
    scores = q @ k.repeat_interleave(2, 1).mT / 16**0.5
    expected = scores.masked_fill(~is_seen, -math.inf).softmax(-1) @ v.repeat_interleave(2, 1)
    torch.testing.assert_close(attention(q, k, v, block_mask(earliest)), expected)
