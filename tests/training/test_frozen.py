"""LoRA on frozen weights in bf16, fp16 and NF4, against a base that has the same values in fp32."""

import math
import os
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load, save_file
from torch.testing import assert_close

from lehr.config.document import Document
from lehr.config.frozen import BYTES_PER_WEIGHT
from lehr.config.model import Model
from lehr.config.schema import build
from lehr.formats import general_weights, hf_weights
from lehr.model.describe import described
from lehr.plugins import NO_PLUGINS
from lehr.saved import SavedModel
from tests.support.chats import write_base
from tests.support.frozen import rounded
from tests.support.general_models import save_general
from tests.support.inputs import BYTES
from tests.support.mixtures import save_mixture
from tests.support.models import HYBRID, QWEN3_5, TINY
from tests.support.processes import start_python
from tests.support.tensors import assert_close_weights, assert_same_tensors
from tests.support.transformers_oracle import assert_equal_logits, load_strictly, save_theirs, stored

slow = partial(pytest.param, marks=pytest.mark.slow)


def write_plain_layers():
    sizes = TINY | {"vocab_size": 257, "ffn": "squared_relu", "head_bias": True}
    spec = described(build(Model, sizes, (), Document()).spec(), NO_PLUGINS)
    weights = {name: 0.2 * torch.randn(part.shape) for name, part in spec.parameters().items()}
    hf_weights.export(Path("hf"), spec, weights, BYTES, 256, {})


BASES = {
    "llama": partial(write_base, "hf", ffn_size=50),
    "jamba": partial(write_base, "hf", **HYBRID),
    "qwen3.5": partial(write_base, "hf", **QWEN3_5),
    "squared_relu": write_plain_layers,
    "gpt2": partial(save_theirs, "gpt2"),
    "mixtral": partial(save_mixture, "Mixtral"),
    **{name: partial(save_general, name) for name in ("openai-gpt", "ernie4_5_moe", "vaultgemma", "mamba2")},
}


def write_run(space, frozen_type, **lora):
    tables = "bf16" if frozen_type == "nf4" else frozen_type
    space.write(
        model="hf",
        tokenizer=None,
        lora={"rank": 2, "base": frozen_type, "tables": tables} | lora,
        optimizer={"name": "sgd"},
        lr=0.1,
        phases=[{"steps": 2, "seq_len": 32}],
        eval="off",
    )


def write_twin(frozen):
    base = SavedModel.open("hf")
    weights = {name: rounded(weight, frozen.get(name)) for name, weight in base.tensors()}
    hf_weights.export(Path("twin"), base.spec, weights, base.tokenizer(), base.context_length, {})


@pytest.mark.parametrize(
    ("base", "frozen_type", "lora"),
    [
        ("llama", "nf4", {"train": ["blocks.0.mixer.q"], "targets": ["*.up", "*.v"]}),
        ("mixtral", "nf4", {}),
        slow("llama", "fp16", {}),
        slow("jamba", "nf4", {"targets": ["*.mixer.b", "*.mixer.x"]}),
        slow("qwen3.5", "nf4", {}),
        slow("squared_relu", "nf4", {"train": ["head_bias"]}),
        slow("gpt2", "bf16", {}),
        slow("openai-gpt", "nf4", {}),
        slow("ernie4_5_moe", "nf4", {}),
        slow("vaultgemma", "bf16", {}),  # it scales its embedding by a number in the table's type
        slow("mamba2", "bf16", {}),  # it casts the head's input to the head's type
    ],
)
def test_a_run_is_that_on_the_same_values_in_fp32_and_its_export_has_its_logits(
    space, base, frozen_type, lora
):
    BASES[base]()
    write_run(space, frozen_type, **lora)
    trainer = space.trainer()
    trainer.train()
    write_twin(trainer.job.setup.frozen)
    space.train("model=twin", "lora.base=fp32", "lora.tables=fp32", "output=plain")
    for key in ("loss", "grad_norm"):
        assert space.column(key) == pytest.approx(space.column(key, "plain"), rel=1e-5)
    assert_close_weights(space.weights(), space.weights("plain"))

    ours = trainer.engine.model
    exported = SavedModel.open("out/final").load("cpu")
    ids = torch.randint(256, (1, 20))
    assert_close(exported.logits(exported(ids)), ours.logits(ours(ids)), rtol=0, atol=1e-4)


@pytest.mark.parametrize("base", ["mixtral", slow("ernie4_5_moe")])
def test_experts_take_the_planned_bytes_and_no_wide_matrix_waits_for_the_backward_pass(space, base):
    BASES[base]()
    write_run(space, "nf4")
    trainer = space.trainer()
    setup = trainer.job.setup
    stacks = {
        name: part for name, part in setup.parameters.items() if part.is_stack and part.role == "hidden"
    }
    assert {setup.frozen[name] for name in stacks} == {"nf4"}
    planned = sum(
        x.size * BYTES_PER_WEIGHT[setup.frozen.get(name, "fp32")] for name, x in setup.parameters.items()
    )
    assert sum(x.nbytes for x in trainer.engine.weights().values()) == planned

    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        trainer.engine.model(torch.randint(256, (1, 7)))
    matrices = {tuple(sorted(setup.parameters[name].shape)) for name in setup.frozen}
    assert saved
    assert not [x.shape for x in saved if x.is_floating_point() and tuple(sorted(x.shape)) in matrices]


@pytest.mark.parametrize(
    "settings",
    [
        ["recompute=selective"],
        slow(["recompute=full", "checkpoint.self_contained=true"]),
        slow(["precision=bf16"]),
    ],
)
def test_a_resumed_run_has_the_same_bits_and_recomputation_changes_nothing(space, settings):
    BASES["llama"]()
    write_run(space, "nf4")
    space.train(*settings, "recompute=none", "output=unbroken")
    space.train(*settings, "--stop-after", 1)
    space.train(*settings)
    space.assert_same_run("out", "unbroken")


@pytest.mark.slow
@pytest.mark.parametrize("base", ["ernie4_5_moe", "openai-gpt"])
def test_a_model_of_transformers_is_read_and_written_a_layer_at_a_time(space, base, monkeypatch):
    monkeypatch.setattr(general_weights, "TURN_BYTES", 1)
    theirs = save_general(base)
    weights = SavedModel.open("hf").reader.weights()
    assert_same_tensors(
        {name: weights[name] for name in sorted(weights, reverse=True)}, dict(theirs.named_parameters())
    )
    space.lehr("export", "hf", "again")
    assert_same_tensors(stored("again"), stored("hf"))
    assert_equal_logits(SavedModel.open("again").load("cpu"), load_strictly("hf"), length=20)


@pytest.mark.parametrize("value", [math.nan, slow(-math.inf), slow(1e30)])
def test_a_damaged_base_is_refused_on_nf4_too(space, value):
    BASES["llama"]()
    tensors = load(Path("hf/model.safetensors").read_bytes())
    tensors["model.layers.1.mlp.up_proj.weight"][3, 5] = value
    save_file(tensors, "hf/model.safetensors")
    write_run(space, "nf4")
    assert "is damaged or has diverged: `blocks.1.ffn.up.weight` holds" in space.train(expect=2).err


PEAK_OF_LOADING = """
import re, pathlib, lehr
from lehr.formats import general_weights
from lehr.engine import placement
general_weights.TURN_BYTES = 1  # as for a model of several gigabytes
placement.keep_freed_memory = lambda: None

def kilobytes(key):
    return int(re.search(key + r":\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])

lehr.Trainer(lehr.load_run("run.yaml", "output=small"))  # so all libraries are loaded
pathlib.Path("/proc/self/clear_refs").write_text("5")  # forgets the peak
before = kilobytes("VmRSS")
lehr.Trainer(lehr.load_run("run.yaml", "model=large"))
print(1024 * (kilobytes("VmHWM") - before))
"""


@pytest.mark.slow
@pytest.mark.skipif(not os.access("/proc/self/clear_refs", os.W_OK), reason="reads Linux's peak of memory")
@pytest.mark.parametrize("model_type", ["llama", "gpt_neox"])  # lehr's own layers, and transformers'
def test_loading_into_nf4_never_holds_the_whole_model_in_16_bits(space, model_type):
    sizes = {"vocab_size": 257, "hidden_size": 384, "intermediate_size": 1024, "num_attention_heads": 4}
    for folder, layers in {"hf": 1, "large": 48}.items():
        config = transformers.AutoConfig.for_model(model_type, **sizes, num_hidden_layers=layers)
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        for weight in model.to_empty(device="cpu").parameters():
            weight.data.fill_(0.01)
        model.save_pretrained(folder)
        BYTES.save(Path(folder))
    write_run(space, "nf4")
    # Else freed tensors may stay in glibc's heap, more or less of them from run to run.
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "16384"}
    out, err = start_python(PEAK_OF_LOADING, [], environment).communicate(timeout=600)
    assert out, err
    assert int(out) < 0.7 * Path("large/model.safetensors").stat().st_size


@pytest.mark.slow
def test_only_nf4_needs_bitsandbytes(space):
    BASES["llama"]()
    write_run(space, "bf16")
    absent = "sys.modules['bitsandbytes'] = None"
    space.process("train", "run.yaml", "optimizer.state=8bit", prelude=absent)
    space.process("generate", "out/checkpoints/step-2", "--max-tokens", 1, prelude=absent)
    refusal = space.process("train", "run.yaml", "lora.base=nf4", "output=nf4", prelude=absent, expect=2)
    assert "pip install bitsandbytes" in refusal.err and not Path("nf4/checkpoints").exists()
