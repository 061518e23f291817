"""Published shapes on small cards: the live bytes of a whole step, and what `lehr plan` says of them.

Offloaded state is real memory, so its models are small.
"""

import weakref
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import lehr
from lehr.data.batch import Batch
from lehr.kernels import frozen_products
from lehr.objectives.next_token import NextToken
from lehr.planning import estimates
from tests.support import ranks
from tests.support.large_models import write_config
from tests.support.meta_gpu import meta_gpu, planned

pytestmark = pytest.mark.slow

GB = 10**9
ROWS = ("phases.0={steps: 10, seq_len: 2048}", "tokens_per_step=4096")
ADAMW = "optimizer.name=adamw"  # as for any published model that has data to train on
LORA = (*ROWS, ADAMW, "lora.rank=16")
SMALL = {"num_hidden_layers": 6, "hidden_size": 1024, "head_dim": 32, "intermediate_size": 4096}


@pytest.mark.parametrize(("card", "base", "limit"), [("rtx3060", "nf4", 10), ("rtx4090", "bf16", 21)])
def test_8b_fits_a_small_card_by_lehrs_own_choices(space, card, base, limit):
    model = write_config("llama-8b")
    with meta_gpu() as gpu:
        job = planned(f"model={model}", *LORA, "isolate_documents=true", card=card)
        peak = gpu.peak_of(job.step)
    assert job.run.lora.base == base
    assert peak <= limit * GB
    for compiled in ("false", "true"):
        plan = space.json("plan", "--model", model, "--device-type", card, *LORA, f"compile={compiled}")
        assert plan["parameters"] == 8_030_261_248
        assert plan["estimates"]["memory_bytes"] == pytest.approx(peak, rel=0.15)
        assert plan["warnings"] == []


@pytest.mark.parametrize(
    ("name", "changes", "card", "settings"),
    [
        ("llama-8b", {"num_hidden_layers": 4}, "t4", [*LORA, "lora.base=nf4", "recompute=full"]),
        ("llama-8b", {"num_hidden_layers": 4}, "h100", [*LORA, "lora.base=nf4", "recompute=selective"]),
        ("llama-8b", {"num_hidden_layers": 4}, "h100", [*LORA, "recompute=none"]),
        ("llama-8b", SMALL | {"vocab_size": 32_000}, "rtx3060", [*ROWS, "optimizer.state=8bit"]),
        ("llama-8b", SMALL | {"vocab_size": 8192}, "rtx3060", [*ROWS, ADAMW, "optimizer.offload=true"]),
        ("olmoe-7b", {"num_hidden_layers": 4}, "rtx3060", [*LORA, "lora.base=nf4", "recompute=full"]),
        ("olmoe-7b", {"num_hidden_layers": 4}, "rtx4090", [*LORA, "recompute=selective"]),
    ],
    ids=["fp16", "selective", "no recomputation", "8-bit", "offload", "mixture on NF4", "mixture on bf16"],
)
def test_the_plan_has_what_stays_on_the_device_and_a_steps_peak(space, name, changes, card, settings):
    with meta_gpu() as gpu:
        job = planned(f"model={write_config(name, **changes)}", "micro_batch=1", *settings, card=card)
        assert job.memory.state == pytest.approx(gpu.live, rel=0.01)
        assert job.estimate == pytest.approx(gpu.peak_of(job.step), rel=0.15)


def test_stacked_experts_are_held_in_nf4(space):
    model = write_config("olmoe-7b", num_hidden_layers=2)
    plan = space.json("plan", "--model", model, "--device-type", "rtx3060", *LORA, "lora.base=nf4")
    with meta_gpu():
        weights = planned(f"model={model}", *LORA, "lora.base=nf4").engine.weights()
    frozen = {name: x.nbytes for name, x in weights.items() if "lora_" not in name}
    assert sum(frozen.values()) == plan["estimates"]["frozen_bytes"]
    tables = 2 * 50_304 * 2048
    assert sum(frozen.values()) - 2 * tables < 0.57 * (plan["parameters"] - tables)


def test_the_plan_holds_for_a_model_of_transformers(space):
    masks = pytest.importorskip("transformers.masking_utils")
    model = write_config("pythia-7b", num_hidden_layers=4)
    with meta_gpu() as gpu:
        job = planned(f"model={model}", *LORA, "lora.base=nf4", "recompute=full", "micro_batch=1")
        assert job.memory.state == pytest.approx(gpu.live, rel=0.01)
        with mock.patch.object(masks, "find_packed_sequence_indices", return_value=None):  # it reads a value
            assert job.estimate == pytest.approx(gpu.peak_of(job.step), rel=0.15)


class LiveBytes(TorchDispatchMode):
    """Of real tensors. FSDP resizes storages, so all are measured anew after each call with a large one."""

    def __init__(self, held):
        super().__init__()
        self._storages = weakref.WeakSet(x.untyped_storage() for x in held)
        self.peak = self.live()

    def live(self):
        return sum(storage.nbytes() for storage in self._storages)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented  # a DTensor comes back with its own shard
        result = function(*args, **(kwargs or {}))
        storages = [x.untyped_storage() for x in tree_leaves(result) if torch.is_tensor(x)]
        self._storages.update(storages)
        if not function.is_view and any(storage.nbytes() >= 2**19 for storage in storages):
            self.peak = max(self.peak, self.live())
        return result


def _count_a_step(rank):
    frozen_products.CPU_SLICE = 2**18  # the room for a slice would be larger than this model
    trainer = lehr.Trainer(lehr.load_run("run.yaml"))
    job = trainer.job
    engine = trainer.engine
    counter = LiveBytes([*engine.weights().values(), *engine.optimizer.state().values()])
    held = counter.live()
    batch = job.batches()[1]
    ids = batch.input_ids[rank::2]
    with counter:
        engine.update(engine.accumulate(Batch(ids, ids, None), 2 * ids.size, NextToken(), number=1), 1e-3, 1)
    memory = estimates.peak_memory(job.run, job.spec, job.plan, job.hardware)
    ranks.note(rank, held=held, peak=counter.peak, state=memory.state, estimate=memory.tensors)
    trainer.close()


@ranks.needs_ranks
def test_the_plan_holds_for_sharded_nf4(space):
    model = {"hidden_size": 256, "ffn_size": 1024, "heads": 4, "layers": 6}
    space.write(model=model, output="base", phases=[{"steps": 1, "seq_len": 32}], eval="off")
    space.train("optimizer=sgd")
    space.write(
        model="base",
        tokenizer=None,
        lora={"rank": 4, "base": "nf4"},
        parallel={"shard": 2},
        micro_batch=1,
        recompute="full",
        eval="off",
        tokens_per_step=512,
        phases=[{"steps": 2, "seq_len": 128}],
    )
    ranks.Launch(2, plant=_count_a_step).finish()
    notes = ranks.notes()
    assert len(notes) == 2
    for note in notes:
        assert note["state"] == pytest.approx(note["held"], rel=0.02)
        assert note["estimate"] == pytest.approx(note["peak"], rel=0.15)
