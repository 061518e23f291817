"""A hyper_parallel config means in lehr what it means there, or is refused by name."""

import json
import math
from pathlib import Path

import pytest
import torch

import lehr
from tests.support.inputs import BYTES, EOS, sentences, write_jsonl
from tests.support.ranks import Launch, assert_agree, needs_ranks
from tests.support.token_files import (
    FIXTURES,
    assert_sample_trains,
    documents,
    flat,
    needs_fixtures,
    rows_of,
    write_megatron,
)
from tests.support.transformers_oracle import load_strictly, save_theirs

CONFIG = """
model:
  tokenizer_path: tokenizer
  vocab_size: 257
  hidden_size: 32
  intermediate_size: 48
  num_hidden_layers: 2
  num_attention_heads: 2
  config_overrides:
    head_dim: 8
    full_attention_interval: 2
    linear_num_key_heads: 2
    linear_num_value_heads: 4
    linear_key_head_dim: 8
    linear_value_head_dim: 6
data: {max_seq_len: 32, shuffle: n}
train: {max_steps: 4, global_batch_size: 2, checkpoint: {output_dir: out}}
"""
OVERRIDES = "model.config_overrides"
ALPACA = [
    {"instruction": "Add.", "input": "1 2", "output": "3", "text": "unused"},
    {"instruction": "p" * 30, "input": "", "output": "r" * 20},
]


@pytest.fixture(autouse=True)
def config(space):
    Path("run.yaml").write_text(CONFIG)
    Path("tokenizer").mkdir()
    BYTES.save(Path("tokenizer"))


def targets(space, *changes):
    return [[x for x in row["labels"] if x != -100] for row in rows_of(space, "run.yaml", *changes)]


@needs_fixtures
def test_the_dummy_sample_trains_as_expected(space):
    assert_sample_trains(space, "hyper_parallel_dummy.yaml")
    assert type(load_strictly("out/final")).__name__ == "LlamaForCausalLM"


@pytest.mark.slow
@needs_fixtures
def test_the_alpaca_sample_has_the_expected_tokens_besides_its_end_tokens(space):
    expected = assert_sample_trains(space, "hyper_parallel_alpaca.yaml")
    job = lehr.Trainer(lehr.load_run("out")).job
    batches, end = job.corpus.batches(job.run, job.plan), job.tokenizer.eos_id
    for step, counts in enumerate(zip(expected["input_tokens"], expected["target_tokens"], strict=True), 1):
        batch = batches.fetch(step)
        assert ((batch.input_ids != end).sum(), batch.supervised - (batch.labels == end).sum()) == counts
    assert type(load_strictly("out/final")).__name__ == "Qwen3ForCausalLM"


@needs_fixtures
def test_the_upstream_examples_convert(space):
    paths = sorted(FIXTURES.glob("configs/upstream/*.yaml"))
    for path in paths:
        Path("converted.yaml").write_text(space.lehr("convert", path).out)
        assert lehr.load_run("converted.yaml") == lehr.load_run(path)
    assert len(paths) == 3


@needs_fixtures
@needs_ranks
@pytest.mark.slow
@pytest.mark.parametrize("name", [path.name for path in sorted(FIXTURES.glob("configs/*.yaml"))])
def test_each_sample_of_both_trainers_trains_alike_on_several_processes(space, name):
    command = "train", "--config-file", FIXTURES / "configs" / name, "precision=fp32", "--output"
    space.lehr(*command, "one")
    Launch(3, *command, "out").finish()
    assert_agree(space, "out", "one")


def test_the_default_family_is_transformerss_qwen3_5(space):
    space.train()
    assert load_strictly("out/final").config.layer_types == ["linear_attention", "full_attention"]
    Path("run.yaml").write_text("train: {}")
    spec = lehr.load_run("run.yaml").model.spec()
    assert spec.parameter_count == 752_393_024 and spec.layer_kinds == (["deltanet"] * 3 + ["attention"]) * 6


def test_alpaca_in_both_templates(space):
    Path("a.json").write_text(json.dumps(ALPACA))
    data = "data.type=json_file", "data.train_path=a.json"
    assert targets(space, *data) == [[*b"3", EOS], [*b"r" * 12]]
    assert bytes(rows_of(space, "run.yaml", *data)[0]["input_ids"][:9]) == b"Add.\n1 23"
    human = [[*b"uman: Add.\n1 2\n\nAssistant: 3", EOS], [*b"uman: " + b"p" * 25]]
    assert targets(space, *data, "data.template=default") == human
    space.train(*data, "train.num_train_epochs=2", "--stop-after", 1)
    space.train(*data, "train.num_train_epochs=2")


@pytest.mark.parametrize(("kind", "path"), [("json_file", "set"), ("hf_datasets", "set")])
def test_text_is_counted_in_documents_which_keep_their_tails(space, kind, path):
    Path("set").mkdir()
    texts = sentences(12, words=(9, 20))
    write_jsonl("set/train.jsonl", [{"body": text, "prompt": "a", "completion": "b"} for text in texts])
    write_jsonl("set/validation.jsonl", ["never"])
    data = f"data={{type: {kind}, train_path: {path}, text_key: body, train_size: 7, shuffle: no}}"
    data = data, "data.max_seq_len=32"
    assert flat(targets(space, *data)) == flat([*text.encode()[1:], EOS] for text in texts[:2])
    space.train(*data, "--stop-after", 1)
    space.train(*data)
    assert space.column("step") == [1, 2, 3]
    longer = "output=other", "train.max_steps=99", "train.num_train_epochs=3"
    assert space.json("plan", "run.yaml", *data, *longer)["steps"] == 9
    assert (
        space.json("plan", "run.yaml", *data, *longer, "data.streaming=true", "data.train_size=40")["steps"]
        == 60
    )


@pytest.mark.parametrize("blend", ["'30 a 10 b.idx'", "[30, a, 10, b]", "[[30, a], [10, b]]"])
def test_a_blend_in_each_form(space, blend):
    for name in "ab":
        write_megatron(name, documents())
    data = (
        "data.type=megatron",
        f"data.train_path={blend}",
        "data.eod_token_id=2",
        "train.global_batch_size=8",
    )
    assert [row["source"] for row in rows_of(space, "run.yaml", *data)] == list("aaaaaabb")
    assert 2 in flat(targets(space, *data)) and 2 not in flat(targets(space, *data, "data.eod_mask_loss=y"))


def test_a_path_with_spaces_is_no_blend_and_needs_its_index(space):
    data = "data.type=megatron", f"data.train_path={write_megatron('my 2 sets', documents())}"
    assert len(rows_of(space, "run.yaml", *data)) == 2
    Path("my 2 sets.idx").unlink()
    assert "my 2 sets.idx" in space.refusal(*data)


@pytest.mark.parametrize(("ratio", "warmup"), [(0.07, 8), (0, 0), (1, 100)])
def test_the_schedule_rounds_as_floating_point_does(space, ratio, warmup):
    changes = (
        "train.max_steps=100",
        f"train.optimizer={{lr: 5e-6, lr_warmup_ratio: {ratio}, lr_decay_style: linear}}",
    )
    cosine = (1e-5 - 5e-6 * (1 + math.cos(math.pi * s / (100 - warmup))) / 2 for s in range(100 - warmup))
    expected = [*(5e-6 * s / warmup for s in range(warmup)), *cosine]
    assert space.json("plan", "run.yaml", *changes, "--rates")["lr"] == pytest.approx(expected, rel=1e-12)


def test_preset_batches_end_the_run_within_a_longer_schedule(space):
    ids = torch.randint(257, (5, 40))
    torch.save([{"input_ids": ids, "labels": ids}], "b.pt")
    data = "data.type=preset_pt", "data.train_path=b.pt", "train.max_steps=40"
    space.train(*data)
    assert space.column("lr") == pytest.approx([0, 2.5e-5, 5e-5])
    assert [row["input_ids"] for row in rows_of(space, "out", step=3)] == ids[4:].tolist()


def test_weights_bring_their_config_and_freezing_goes_by_substrings(space):
    save_theirs("qwen3.5")
    model = "{weights_path: hf, freeze_modules: [q_proj.w, in_proj_a, lm_head], num_hidden_layers: 2}"
    Path("run.yaml").write_text(f"model: {model}\n" + CONFIG[CONFIG.index("data:") :])
    result = space.lehr("plan", "run.yaml", "--parameters", "--json")
    table = {
        row["parameter"].removeprefix("blocks."): row for row in json.loads(result.out)["parameter_settings"]
    }
    frozen = {name for name, row in table.items() if row["name"] == "frozen"}
    assert frozen == {"0.mixer.dt_in.weight", "1.mixer.q.weight", "1.mixer.gate.weight"}
    assert "contains `lm_head`" in result.err and "first 2 of the 3 layers" in result.err
    decayed = (
        "embedding.weight",
        "0.mixer.a_log",
        "0.mixer.q_conv",
        "0.mixer.dt_bias",
        "0.mixer.out_norm.weight",
    )
    assert [table[name]["weight_decay"] for name in decayed] == [0.01, 0.01, 0.01, 0, 0]
    space.train("--stop-after", 2)
    space.train()


def test_a_program_passes_its_own_source_and_hears_every_event(space):
    events = []

    class Listener:
        def __getattr__(self, event):
            return lambda trainer, *details: events.append(event.removeprefix("on_"))

    run = lehr.load_run("run.yaml", "train.checkpoint.save_steps=2", "eval={sources: {held: {python: true}}}")
    samples = [{"input_ids": doc[:32]} for doc in documents(6)]
    lehr.Trainer(run, [Listener()], sources={"data": samples, "held": samples[:2]}).train()
    assert " ".join(events) == "setup step step save step step evaluate save end"


def test_execution_keys_map_and_an_unknown_key_is_noted(space):
    Path("run.yaml").write_text(CONFIG.replace("max_steps: 4", "eval_batch_size: 4"))
    accelerator = "train.accelerator={dp: 4, dp_shard: -1, dp_replicate: 2, tp: 2, pp_vpp: 2}"
    others = (
        "train.mixed_precision.enabled=on",
        "train.gradient_checkpointing.activation_checkpoint=selective",
    )
    run = lehr.load_run("run.yaml", accelerator, *others, "train.debug={check_nan_inf: 1, deterministic: t}")
    assert str(run.parallel.over(8)) == "{replicate: 2, shard: 2, tensor: 2}"
    assert (run.precision, run.recompute, run.guard.patience, run.deterministic) == (
        "bf16",
        "selective",
        1,
        True,
    )
    assert (
        "eval_batch_size: unknown key" in run.document.notes[0]
        and "accelerator.pp_vpp" in run.document.notes[1]
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: {steps: 3}", "train: unknown key"),
        ("train: {max_steps: 3, global_batch_sise: 2}", "Did you mean `global_batch_size`?"),
        ("model: {name: glm5, num_attention_heads: 2}", "must be hidden_size / num_attention_heads"),
    ],
)
def test_a_file_is_told_from_lehrs_own(space, text, message):
    Path("run.yaml").write_text(text)
    assert message in space.refusal()


GLM5 = "model.name=glm5", f"{OVERRIDES}={{head_dim: 16}}"
SIZES = [
    f"{OVERRIDES}.{size}" for size in ("num_experts=4", "num_experts_per_tok=2", "moe_intermediate_size=8")
]
SIGMOID = *SIZES, f"{OVERRIDES}.num_dense_layers=1", f"{OVERRIDES}.moe_router_type=glm_moe_dsa"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        (
            ["model.name=qwen3_5_moe", *SIZES, "train.accelerator={dp_shard: 2, ep: 2}"],
            {
                "model_type": "qwen3_5_moe_text",
                "shared_expert_intermediate_size": 512,
                "router_aux_loss_coef": 0,
            },
        ),
        (
            [*GLM5, *SIZES, f"{OVERRIDES}.layer_types=[moe, dense]", f"{OVERRIDES}.n_shared_experts=2"],
            {"mlp_only_layers": [1], "norm_topk_prob": True, "shared_expert_intermediate_size": 0},
        ),
        (
            [*GLM5, *SIGMOID, f"{OVERRIDES}.n_shared_experts=2", f"{OVERRIDES}.routed_scaling_factor=2.5"],
            {"model_type": "glm4_moe", "n_shared_experts": 2, "routed_scaling_factor": 2.5},
        ),
    ],
)
def test_a_mixture_trains_without_a_balance_as_it_does_there(space, changes, expected):
    assert "nothing balances the experts" in space.train(*changes, "model.num_key_value_heads=2").err
    exported = load_strictly("out/final")
    assert {key: getattr(exported.config, key) for key in expected} == expected
    assert not any(x.any() for key, x in exported.state_dict().items() if key.endswith("correction_bias"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (["model.name=qwen3_vl_moe"], "does not have `qwen3_vl_moe`"),
        ([f"{OVERRIDES}.num_experts=4"], "num_experts: `qwen3_5` has no experts"),
        ([*GLM5, *SIGMOID, f"{OVERRIDES}.n_group=2"], "n_group: lehr's router does not choose among groups"),
        ([*GLM5, f"{OVERRIDES}.attention_type=mla"], "attention_type: "),
        ([*GLM5, f"{OVERRIDES}.use_dsa=true"], "use_dsa: "),
        ([*GLM5, f"{OVERRIDES}.head_dim=8"], "must be hidden_size / num_attention_heads"),
        ([f"{OVERRIDES}.layer_types=[full_attention]"], "has 1 entries for 2 layers"),
        ([f"{OVERRIDES}.sliding_window=4"], "sliding_window: unknown key"),
        (["train.accelerator.ep=2"], "accelerator.ep: the model has no experts"),
        (["train.moe_monitor.enabled=yes"], "moe_monitor.enabled: "),
        (["data.type=vl_dummy"], "`vl_dummy`: this is for vision data"),
        (["data.image_key=image"], "image_key: this is for vision data"),
        (["train.checkpoint.load_path=step_5"], "hyper_parallel's own format"),
        (["train.mixed_precision={enabled: true, param_dtype: float64}"], "param_dtype: "),
        (["train.optimizer.weight_decy=0.1"], "Did you mean `weight_decay`?"),
        (["train.steps=3"], "train.steps: unknown key"),
        (["model._target_=some.Class"], "a later hyper_parallel"),
        (["data.type=megatron", "data.train_path='30 a 70'"], "train_path: a blend has"),
        (["data.type=json_file", "data.train_path=data.jsonl", "model.tokenizer_path="], "needs a tokenizer"),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(space, changes, message):
    assert message in space.refusal(*changes)
