"""A nanotron config means in lehr what it means in nanotron, or is refused by name."""

import json
import math
import random
import shutil
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import yaml

import lehr
from lehr.config import Plan
from lehr.resolve.recipe import fill_recipe
from lehr.spec.experts import ExpertsSpec
from tests.support.inputs import BYTES, EOS, sentences, write_jsonl
from tests.support.nanotron_samples import CONFIG
from tests.support.processes import TORCHRUN, finish, start
from tests.support.ranks import Launch, assert_agree, needs_ranks
from tests.support.token_files import (
    assert_sample_trains,
    documents,
    flat,
    needs_fixtures,
    rows_of,
    write_datatrove,
)
from tests.support.transformers_oracle import load_strictly

MODEL = "model.model_config"


@pytest.fixture(autouse=True)
def config(space):
    Path("run.yaml").write_text(CONFIG)


def stages(*datasets):
    listed = [
        {"name": "a/b", "start_training_step": step, "data": {"dataset": data}} for step, data in datasets
    ]
    return "data_stages=" + json.dumps(listed)


@needs_fixtures
@pytest.mark.parametrize("name", ["nanotron_llama_dummy.yaml", "nanotron_qwen2_stages.yaml"])
def test_a_sample_trains_as_expected(space, name):
    assert_sample_trains(space, name)
    assert load_strictly("out/final")


def their_rate(s, steps, peak, floor, warmup, rising, start, span, style):
    floor, start = peak if floor is None else floor, warmup if start is None else start
    span = steps - warmup if span is None else span
    if warmup == span == 0:
        return peak
    if s <= warmup:
        return peak * s / max(warmup, 1) if rising == "linear" else peak
    if s < start or s >= start + span:
        return peak if s < start else floor
    x = (s - start) / span
    return floor + (peak - floor) * {"linear": 1 - x, "cosine": (1 + math.cos(math.pi * x)) / 2}.get(
        style, 1 - x**0.5
    )


@pytest.mark.slow
def test_every_step_has_nanotrons_rate():
    rng = random.Random(0)
    names = "learning_rate", "min_decay_lr", "lr_warmup_steps", "lr_warmup_style"
    names += "lr_decay_starting_step", "lr_decay_steps", "lr_decay_style"
    choices = [0.5], [None, 0, 0.1, 0.7], [0, 1, 4, 12, 15], ["linear", "constant"]
    choices += [None, 0, 2, 4, 9], [None, 0, 1, 5, 30], ["linear", "cosine", "1-sqrt"]
    for _ in range(150):
        values = list(map(rng.choice, choices))
        scheduler = json.dumps(dict(zip(names, values, strict=True)))
        run = lehr.load_run(
            "run.yaml", f"optimizer.learning_rate_scheduler={scheduler}", "tokens.train_steps=12"
        )
        plan = Plan(fill_recipe(run, run.model.spec()))
        expected = [their_rate(s, 12, *values) for s in range(12)]
        assert [plan.rate(s + 1) for s in range(12)] == pytest.approx(expected, abs=1e-15), scheduler


@pytest.mark.parametrize("factory", ["adamW", "sgd"])
def test_training_equals_a_plain_loop_over_transformerss_model(space, factory):
    """With z-loss, a padding id, clipping, and decay on all but what the patterns spare."""
    changes = [
        f"{MODEL}.{key}" for key in ("z_loss_enabled=true", "z_loss_coefficient=0.1", "pad_token_id=5")
    ]
    changes += ["optimizer.weight_decay_exclude_named_params=['model.decoder.1.*qkv', '.*final_layer_norm']"]
    changes += [stages((1, {"dataset_folder": write_datatrove("set", documents(high=9))}))]
    changes += ["optimizer.optimizer_factory={name: sgd}", "lr.peak=0.5"] * (factory == "sgd")
    space.train(*changes, "--stop-after", 1)  # at rate 0
    space.lehr("export", "out", "start")
    space.train(*changes)
    model = load_strictly("start")
    model.model.embed_tokens.padding_idx = 5
    spared = ("model.norm.", *(f"model.layers.1.self_attn.{x}_proj" for x in "qkv"))
    groups = [
        {"params": w, "weight_decay": 0.1 * (not n.startswith(spared))} for n, w in model.named_parameters()
    ]
    optimizer = torch.optim.SGD(groups) if factory == "sgd" else torch.optim.AdamW(groups, betas=(0.9, 0.95))
    for line in space.metrics():
        rows = rows_of(space, "out", step=line["step"])
        ids, labels = (torch.tensor([row[key] for row in rows]) for key in ("input_ids", "labels"))
        assert ids.shape == (4, 16) and 1 not in labels  # a Llama drops each document's first token
        logits = model(ids).logits[labels != -100]
        z = logits.logsumexp(1) - logits.amax(1).detach()
        loss = F.cross_entropy(logits, labels[labels != -100]) + 0.1 * z.square().mean()
        assert line["loss"] == pytest.approx(loss.item(), rel=1e-5)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for group in optimizer.param_groups:
            group["lr"] = line["lr"]
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(space.weights(), model.state_dict(), rtol=0, atol=1e-4)


def test_the_model_and_its_initial_weights(space):
    keys = (
        "attention_bias=true",
        "sliding_window_size=5",
        "no_rope_layer=2",
        "rope_seq_len_interpolation_factor=2",
    )
    padded = "model.make_vocab_size_divisible_by=32", "parallelism.tp=2"
    trainer = space.trainer(*(f"{MODEL}.{key}" for key in keys), *padded)
    first, second = trainer.job.spec.attentions
    assert (first.bias, first.out_bias, first.window, first.rope_scaling.factor) == (True, False, 5, 2)
    assert (second.window, second.rope_base, trainer.job.spec.vocab_size) == (None, None, 320)
    for name, weight in trainer.model.state_dict().items():
        expected = 0.0 if weight.ndim == 1 else 0.05 if name.endswith(("out.weight", "down.weight")) else 0.1
        assert weight.std().item() == pytest.approx(expected, rel=0.1), name
    assert lehr.load_run("run.yaml", "model.init_method.scaling_method=NONE").init.output_std is None


def test_stages_are_phases_and_a_folder_carries_on(space):
    a, b = (write_datatrove(name, [list(range(low, low + 50))] * 2) for name, low in (("a", 0), ("b", 100)))
    write_datatrove(a, [list(range(n, n + 16)) for n in range(0, 256, 16)])
    changes = stages((3, {"dataset_folder": {a: 1, b: 1}}), (1, {"dataset_folder": a}), (5, None), (9, None))
    steps = [rows_of(space, "run.yaml", changes, step=step) for step in range(1, 7)]
    assert [[row["source"][0] for row in rows] for rows in steps] == [
        *[list("aaaa")] * 2,
        *[list("aabb")] * 2,
        *[list("rrrr")] * 2,
    ]
    from_a = flat(row["input_ids"] for row in flat(steps) if row["source"] == "a")
    assert len(from_a) == len(set(from_a)) == 12 * 16


def test_document_masking_isolates(space):
    data = stages((1, {"dataset_folder": write_datatrove("set", documents())}))
    for masks in (True, False):
        run = lehr.load_run("run.yaml", data, f"{MODEL}._use_doc_masking={masks}")
        assert run.isolate_documents == masks and run.sources["set"].predict_starts


def test_text_and_fine_tuning_stages(space):
    for folder in ("texts", "pairs", "tokenizer"):
        Path(folder).mkdir()
    BYTES.save(Path("tokenizer"))
    write_jsonl("texts/train.jsonl", [{"body": text} for text in sentences(40)])
    write_jsonl("texts/test.jsonl", [{"body": "never"}])
    write_jsonl("pairs/data.jsonl", [{"prompt": "q" * n, "completion": "yes"} for n in (20, 15, 2, 3, 4, 5)])
    text = {"hf_dataset_or_datasets": {"texts": 0.25}, "text_column_name": "body"}
    changes = stages((1, text), (4, {"hf_dataset_or_datasets": "pairs", "debug_max_samples": 5}))
    assert "`tokenizer_name_or_path` is missing" in space.refusal(changes)
    changes = changes, "tokenizer.tokenizer_name_or_path=tokenizer"
    result = space.train(*changes, "--sanity-check-dataloader-interval", 3)
    assert [line[:6] for line in result.out.splitlines() if ", phase " in line] == ["step 1", "step 4"]
    assert "⟦qq⟧yes<|eos|>" in result.out and "(EOS)" in result.err
    assert space.json("plan", "out")["sources"]["texts"]["documents"] == 10
    labels = [label for row in rows_of(space, "out", step=4) for label in row["labels"] if label != -100]
    assert sorted(labels) == sorted([*b"ye", *[*b"yes", EOS] * 3])
    assert "one epoch has" in space.refusal(
        stages((1, text)), changes[1], "output=o", "tokens.train_steps=99"
    )


@pytest.mark.parametrize(
    ("named", "splits", "expected"),
    [
        ("org/set", ["test", "train", "train_more"], ["train"]),
        ({"org/set": 1}, ["train_sft", "test_sft", "train_gen"], ["train_sft", "train_gen"]),
    ],
)
def test_only_the_splits_that_nanotron_trains_on_are_trained_on(space, named, splits, expected):
    data = stages((1, {"hf_dataset_or_datasets": named, "hf_dataset_splits": splits}))
    tokenizer = "tokenizer.tokenizer_name_or_path=org/tok", "tokenizer.tokenizer_revision=v2"
    run = lehr.load_run("run.yaml", data, *tokenizer)
    assert [source.split for source in run.sources.values()] == expected
    assert any(f"only {', '.join(expected)} is trained on" in note for note in run.document.notes)
    assert run.tokenizer.path == "org/tok@v2"


@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_run_begun_on_all_listed_splits_keeps_them(space, is_damaged):
    data = stages((1, {"hf_dataset_or_datasets": "org/set", "hf_dataset_splits": ["train", "test"]}))
    shutil.copytree(Path(__file__).parents[1] / "stored/checkpoint-1/out", "begun")
    if is_damaged:
        Path("begun/record.json").write_text("")
    run = lehr.load_run("run.yaml", data, "tokenizer.tokenizer_name_or_path=org/tok", output="begun")
    assert [source.split for source in run.sources.values()] == ["train", "test"]


def test_a_mixture_is_in_the_layers_that_it_names_and_has_no_balance(space):
    mixture = {"num_experts": 4, "top_k": 1, "moe_intermediate_size": 8, "layers": [1, 2]}
    mixture |= {
        "enable_shared_expert": True,
        "shared_expert_intermediate_size": 16,
        "router_aux_loss_coef": 0.1,
    }
    run = lehr.load_run(
        "run.yaml",
        f"{MODEL}.moe_config={json.dumps(mixture)}",
        f"{MODEL}.num_hidden_layers=4",
        f"{MODEL}.no_rope_layer=2",
        "parallelism.expert_parallel_size=2",
        "optimizer.weight_decay_exclude_named_params=['.*mlp.router']",
    )
    spec = run.model.spec()
    expected = ExpertsSpec(8, 4, 1, shared_size=16, shared_gate=True, router="softmax", normalises=False)
    assert spec.mixtures == dict.fromkeys([1, 2], replace(expected, balance="loss", balance_weight=0))
    assert [bool(mixer.rope_base) for mixer in spec.attentions] == [True, False, True, False]
    assert run.parallel.expert == 2
    spared = {
        name for name in spec.parameters() if any(fnmatch(name, glob) for glob in run.optimizer.no_decay)
    }
    assert spared == {"blocks.1.ffn.router.weight", "blocks.2.ffn.router.weight"}


def test_notices_come_once_and_convert_needs_no_data(space):
    notices = space.train("--stop-after", 1).err
    assert notices.count("parallelism.pp_engine") == 1 and "trained by accumulating" in notices
    hub = stages((1, {"hf_dataset_or_datasets": "org/set"}), (2, {"dataset_folder": "/no/such/folder"}))
    printed = yaml.safe_load(
        space.lehr("convert", "run.yaml", hub, "tokenizer.tokenizer_name_or_path=org/tok").out
    )
    assert printed["sources"]["set"]["hub"] == "org/set" and printed["tokenizer"] == {"path": "org/tok"}
    Path("config.py").write_text("open('ran', 'w')")
    assert "save_as_yaml" in space.lehr("train", "--config-file", "config.py", expect=2).err
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (f"{MODEL}.moe_config={{layers: [9]}}", "moe_config.layers: expected"),
        ("parallelism.expert_parallel_size=2", "expert_parallel_size: the model has no experts"),
        (f"{MODEL}.is_starcoder2_config=true", "is_starcoder2_config: "),
        (f"{MODEL}.flex_attention_mask=document", "flex_attention_mask: "),
        (f"{MODEL}.num_key_value_heads=3", "(model.model_config.num_key_value_heads): model.kv_heads: "),
        (f"{MODEL}.vocab_size=-1", "vocab_size: -1 needs"),
        ("model.init_method={use_mup: true}", "use_mup: "),
        ("model.init_method={path: somewhere}", "nanotron's own format"),
        ("model.init_method.scaling_method=LAYER_INDEX", "scaling_method: "),
        ("model.dtype=float64", "model.dtype: "),
        ("checkpoints.resume_checkpoint_path=theirs", "nanotron's own format"),
        ("checkpoints.checkpoints_path=s3://bucket", "checkpoints_path: lehr reads nothing from s3://"),
        ("checkpoints.resume_checkpoint_path=.", "Name the run's folder in both"),
        (stages(*((n, {"dataset_folder": "a", "dataset_max_tokens": [n]}) for n in (1, 2))), "`max_tokens`"),
        ("checkpoints.load_optimizer=false", "load_optimizer: "),
        ("tokens.train_stepz=3", "Did you mean `train_steps`?"),
        ("tokens.train_steps=many", "tokens.train_steps: expected a whole number"),
        ("optimizer.weight_decay_exclude_named_params=['(']", "no regular expression"),
        ("data_stages.0.start_training_step=0", "start_training_step: "),
        ("data_stages.0.sequence_length=32", "may only repeat"),
        (stages((1, {"dataset_folder": ["a", "b"], "dataset_weights": [1]})), "has 1 entries for 2 folders"),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(space, change, message):
    Path("theirs").mkdir()
    Path("theirs/latest.txt").write_text("10")
    assert message in space.refusal(change)


@pytest.mark.parametrize("section", ["lighteval", "s3_upload", "doremi", "modell"])
def test_a_foreign_section_is_refused_with_its_line(space, section):
    Path("run.yaml").write_bytes(
        b"\xef\xbb\xbf" + f"{section}: {{a: 1}}{CONFIG}".replace("\n", "\r\n").encode()
    )
    assert f"run.yaml:1: {section}: " in space.refusal()


@pytest.mark.slow
@needs_ranks
@pytest.mark.parametrize(
    ("count", "layout"), [(2, "{tensor: 2}"), pytest.param(3, "{shard: 3}", marks=pytest.mark.slow)]
)
def test_on_other_devices_than_the_file_names_the_batch_stays(space, count, layout):
    assert "takes 4 devices" in space.refusal("parallelism.tp=2", "parallel.adapt=false")
    space.train("parallelism.tp=2", "output=one")
    assert f"accumulating, as {layout}" in Launch(count, "train", "run.yaml", "parallelism.tp=2").finish().err
    assert_agree(space, "out", "one")


@needs_ranks
@pytest.mark.slow
def test_torchrun_takes_nanotrons_command_line(space):
    space.train("output=one")
    command = "--standalone", "--nproc_per_node=2", "-m", "lehr", "train", "--config-file", "run.yaml"
    output, status = finish(start(*TORCHRUN, *command))
    assert status == 0 and output.count("departs from nanotron") == 1, output
    assert_agree(space, "out", "one")
