"""A folder that peft wrote, in the place of a model."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import save_file

from lehr import Refusal
from lehr.formats import holding
from lehr.formats.hf_config import NOTES
from lehr.formats.peft.tensors import read_adapter_file
from lehr.saved import SavedModel
from tests.support.adapters import (
    TUNING,
    assert_computes,
    assert_exports,
    load_base,
    load_with_peft,
    save_base,
    save_wide,
    save_with_peft,
)
from tests.support.chats import write_base
from tests.support.fake_model_hub import TOKEN, serving_model_hub
from tests.support.transformers_oracle import edit_json, load_strictly, stored

slow = partial(pytest.param, marks=pytest.mark.slow)

CONFIG = Path("adapter/adapter_config.json")
ALL = {"target_modules": "all-linear"}
PATTERNS = {"rank_pattern": {"q_proj": 3}, "alpha_pattern": {"layers.1.mlp.up_proj": 7}, "use_rslora": True}
TABLES = {"target_modules": ["embed_tokens", "lm_head", "v_proj"]}
EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
STILL = ("phases.0.steps=1", "lr={warmup: 1, start_at_zero: true}")
FROM_ADAPTER = TUNING | {"model": "adapter", "lora": None}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama3", ALL | PATTERNS),
        slow("qwen2", {"layers_to_transform": [1], "bias": "all", "modules_to_save": ["norm", "lm_head"]}),
        slow("llama3", {"modules_to_save": ["embed_tokens"]}),  # which unties the tables
        slow("llama2", TABLES),
        slow("llama3", {"trainable_token_indices": [5, 200]}),
        slow("phi-4", ALL),
        slow("Mixtral", EXPERTS),
        slow("gpt_neox", ALL),
    ],
)
def test_it_computes_what_peft_does_and_training_starts_from_there(space, name, settings):
    save_base(name)
    theirs = save_with_peft(**settings)
    assert_computes("adapter", theirs)
    space.write(**FROM_ADAPTER)
    space.train(*STILL)
    assert_computes("out", theirs)
    space.lehr("export", "out", "again", "--format", "peft")
    assert_computes("adapter", load_with_peft("again", load_base()))


@pytest.mark.slow
@pytest.mark.parametrize(("lora", "rank"), [(None, 2), (4, 4), (1, 1)])
def test_training_goes_on_resumes_exactly_and_gives_an_adapter_for_the_same_base(space, lora, rank):
    save_base("llama3")
    theirs = save_with_peft(lora_dropout=0.1)
    space.write(**FROM_ADAPTER | {"lora": lora})
    notices = space.train("output=still", *STILL).err
    assert "without dropout" in notices
    assert ("merged into the frozen weights" in notices) == (rank == 1)
    assert_computes("still", theirs)
    assert "only for a whole model" in space.refusal("take_over=adapter", "lora=")

    space.train("output=unbroken")
    space.train("--stop-after", 1)
    assert "Edits" not in space.train().err
    space.assert_same_run("out", "unbroken")
    weights = stored(Path("out/checkpoints", space.checkpoints()[-1]))
    assert weights["blocks.0.mixer.q.lora_a"].shape[0] == rank
    assert ("embedding.weight" in weights) == (rank == 1)
    assert_exports(space, folder="again")
    assert json.loads(Path("again", CONFIG.name).read_text())["base_model_name_or_path"] == str(
        space.path / "hf"
    )


@pytest.mark.slow
def test_a_table_that_was_resized_for_it():
    save_base("llama3")
    assert_computes("adapter", save_with_peft(base=load_base(rows=264)))


@pytest.mark.slow
def test_experts_as_the_separate_layers_of_transformers_4():
    save_base("Mixtral")
    targets = ["w1", "w2", "w3", "gate"]
    merged = stored("hf")
    tensors = {}
    for key, weight in merged.items():
        module = key.removesuffix(".weight")
        if module.rpartition(".")[2] in targets:
            a = tensors[f"base_model.model.{module}.lora_A.weight"] = 0.2 * torch.randn(2, weight.shape[1])
            b = tensors[f"base_model.model.{module}.lora_B.weight"] = 0.2 * torch.randn(weight.shape[0], 2)
            merged[key] = weight + 1.5 * b @ a
    CONFIG.parent.mkdir()
    CONFIG.write_text("{}")
    edit_json(
        CONFIG, peft_type="LORA", r=2, lora_alpha=3, base_model_name_or_path="hf", target_modules=targets
    )
    save_file(tensors, "adapter/adapter_model.safetensors")
    shutil.copytree("hf", "merged", ignore=shutil.ignore_patterns("model*"))
    save_file(merged, "merged/model.safetensors")
    assert_computes("adapter", load_base("merged"))


@pytest.mark.slow
def test_an_adapter_from_nf4_is_held_on_nf4_again(space, monkeypatch):
    save_wide("Llama")
    space.write(**TUNING)
    space.train("lora.base=nf4", "lora.tables=bf16", "output=first")
    space.lehr("export", "first", "adapter", "--format", "peft")
    space.write(**FROM_ADAPTER)
    space.train(*STILL)
    assert space.json("plan", "--model", "adapter", "--devices", 1)["lora"]["base"] == "nf4"

    space.train(*STILL, "lora=1", "output=merged")
    assert "in NF4" in space.lehr("export", "merged", "again", "--format", "peft", expect=2).err

    ids = torch.arange(12)[None]
    first, continued, merged = (SavedModel.open(name).load("cpu") for name in ("first", "out", "merged"))
    monkeypatch.setattr(holding, "WEIGHTS_SHARE", 0)
    small = SavedModel.open("adapter").load("cpu")
    assert "blocks.0.ffn.up.weight_codes" in small.weights()
    for model in (continued, merged, small):
        torch.testing.assert_close(model.logits(model(ids)), first.logits(first(ids)), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_the_commands_take_it_from_the_hub_and_with_a_base_that_has_moved(space, monkeypatch, tmp_path):
    write_base("hf", template="chatml")
    theirs = save_with_peft(base=load_base(tmp_path / "hf"), **ALL)
    space.lehr("export", "adapter", "merged")
    assert_computes("adapter", load_strictly("merged"))
    assert_computes("merged", theirs)
    assert "library_name: transformers" in Path("merged/README.md").read_text()
    space.lehr("export", "adapter", "gguf", "--format", "gguf")

    def results(*model):
        answer = space.json("generate", *model, "--chat", "--prompt", "Hi", "--max-tokens", 6, "--seed", 1)
        return answer["text"], space.json("eval", *model, "--data", "data.jsonl", "--tokens", 256)["loss"]

    expected = results("merged")
    with serving_model_hub(monkeypatch, tmp_path / "hub") as hub:
        hub.push("adapter")
        assert results("org/model") == expected
        space.write(**FROM_ADAPTER | {"model": "org/model"})
        space.train(*STILL)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert_computes("out/checkpoints/step-1", theirs)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    Path("hf").rename("moved")
    assert "--base" in space.lehr("generate", "adapter", expect=2).err
    assert results("adapter", "--base", "moved") == expected
    with serving_model_hub(monkeypatch, tmp_path / "other hub") as hub:
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        space.lehr("push", "adapter", "org/model", "--base", "moved")
    assert json.loads(hub.files[CONFIG.name])["base_model_name_or_path"].endswith("moved")


def test_notes_of_a_later_format_are_refused(tmp_path):
    path = tmp_path / "adapter_model.safetensors"
    save_file({"weight": torch.zeros(1)}, path, {NOTES: '{"format": 2}'})
    with pytest.raises(Refusal, match="has format 2"):
        read_adapter_file(tmp_path)


def test_what_lehr_would_compute_otherwise_is_refused_by_name():
    save_base("llama3")
    save_with_peft()
    written = CONFIG.read_text()
    for key, value in {
        "use_dora": True,
        "lora_bias": True,
        "layer_replication": [[0, 2], [1, 2]],
        "alora_invocation_tokens": [3],
        "init_lora_weights": "pissa",
        "peft_type": "IA3",
        "task_type": "SEQ_CLS",
        "a_later_option": 1,
        "lora_alpha": "big",
    }.items():
        edit_json(CONFIG, **{key: value})
        with pytest.raises(Refusal, match=f"adapter_config.json.*`{key}"):
            SavedModel.open("adapter")
        CONFIG.write_text(written)
    edit_json(CONFIG, r=4)
    with pytest.raises(Refusal, match=r"q_proj.lora_A` is \(2, 32\)"):
        SavedModel.open("adapter")
    CONFIG.write_text("\ufeff" + written.replace("\n", "\r\n"), encoding="utf-8", newline="")
    SavedModel.open("adapter")

    tensors = {key: x.clone() for key, x in stored("adapter").items()}
    file = Path("adapter/adapter_model.safetensors")
    for damaged, message in (
        ({key: x for key, x in tensors.items() if "layers.1" not in key}, r"lacks `model.layers.1"),
        ({key.replace("layers.1", "layers.2"): x for key, x in tensors.items()}, "has no place for"),
    ):
        save_file(damaged, file)
        with pytest.raises(Refusal, match=message):
            SavedModel.open("adapter")
    shutil.move(file, file.with_suffix(".bin"))
    with pytest.raises(Refusal, match="is a pickle"):
        SavedModel.open("adapter")
