"""Checkpoints in bitsandbytes' 4-bit form, as transformers writes them."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.adapters import (
    TUNING,
    assert_computes,
    assert_exports,
    load_base,
    load_in_four_bits,
    save_base,
    save_wide,
)
from tests.support.inputs import BYTES
from tests.support.transformers_oracle import edit_json, stored

slow = partial(pytest.param, marks=pytest.mark.slow)
DOWN = "model.layers.1.mlp.down_proj.weight"
SKIPPED = ["lm_head", "model.layers.0.mlp"]  # as in Unsloth's "dynamic" checkpoints


def save_in_four_bits(dtype=torch.float32, **settings):
    """From `hf` to `four`, in files so small that a matrix and its scales come apart."""
    load_in_four_bits(dtype=dtype, **settings).save_pretrained("four", max_shard_size="6KB")
    BYTES.save(Path("four"))


def codes_of(space, *overrides):
    trainer = space.trainer(*overrides)
    weights = trainer.engine.weights()
    return trainer.run.lora, {name: x.flatten() for name, x in weights.items() if name.endswith("_codes")}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        slow("Llama", {"bnb_4bit_use_double_quant": True, "llm_int8_skip_modules": SKIPPED}),
        slow("Llama", {"bnb_4bit_quant_type": "fp4"}),
        slow("Phi3", {"bnb_4bit_quant_storage": torch.bfloat16}),
        slow("GPT2", {}),
        slow("GPTNeoX", {"bnb_4bit_use_double_quant": True}),
    ],
)
def test_it_computes_and_adapts_as_in_transformers(space, family, settings):
    save_wide(family)
    save_in_four_bits(**settings)
    assert_computes("four", load_base("four"))
    space.write(**TUNING | {"model": "four"})
    space.train()
    assert "BitsAndBytesConfig" not in assert_exports(space, base=load_base("four"))
    is_nf4 = "bnb_4bit_quant_type" not in settings
    assert space.json("plan", "run.yaml")["lora"]["base"] == ("nf4" if is_nf4 else "fp32")


def test_a_run_holds_the_stored_codes_and_leaves_skipped_modules_as_they_are(space):
    save_wide("Llama")
    save_in_four_bits(torch.bfloat16, bnb_4bit_use_double_quant=True, llm_int8_skip_modules=SKIPPED)
    space.write(**TUNING | {"model": "four"})
    lora, codes = codes_of(space)
    assert (lora.base, lora.tables) == ("nf4", "bf16")
    assert lora.unquantized == tuple(f"blocks.0.ffn.{name}.weight" for name in ("gate", "up", "down"))
    theirs = [x.flatten() for x in stored("four").values() if x.dtype == torch.uint8 and x.ndim == 2]
    assert sorted(x.tolist() for x in codes.values()) == sorted(x.tolist() for x in theirs)

    _, codes = codes_of(space, "output=other", "lora.unquantized=[blocks.1]")
    assert {name.split(".")[1] for name in codes} == {"0"}
    assert "no effect" in space.lehr("plan", "run.yaml", "lora.unquantized=[blocks.1]", "lora.base=bf16").err

    space.train("output=unbroken")
    space.train("--stop-after", 1)
    space.train()
    space.assert_same_run("out", "unbroken")
    assert all(
        "lora_" in key for key in stored("out/checkpoints/" + space.checkpoints()[-1]) if "weight" in key
    )
    assert "quantization_config" not in json.loads(Path("out/final/config.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "openai-gpt", "Mixtral"])
def test_no_matrix_is_rounded_again_however_its_blocks_lie(space, name):
    save_base(name)
    save_in_four_bits()
    space.write(**TUNING | {"model": "four"})
    space.train("lr={warmup: 1, start_at_zero: true}", "phases.0.steps=1")
    assert_computes("out", load_base("four"))


@pytest.mark.slow
def test_damage_and_other_quantizations_are_refused_by_name(space):
    save_wide("Llama")
    load_in_four_bits().save_pretrained("four")
    BYTES.save(Path("four"))
    whole = load_file("four/model.safetensors")
    whole = {key: x.clone() for key, x in whole.items()}
    scales = f"{DOWN}.absmax"
    for damaged in (whole | {scales: whole[scales][:-1]}, {k: x for k, x in whole.items() if k != scales}):
        save_file(damaged, "four/model.safetensors")
        assert f"`{DOWN}` is not whole" in space.lehr("generate", "four", expect=2).err
    for settings, name in (({"quant_method": "awq"}, "awq"), ({"load_in_8bit": True}, "in 8 bits")):
        edit_json("four/config.json", quantization_config=settings)
        assert name in space.lehr("generate", "four", expect=2).err
