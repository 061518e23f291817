"""Every key that the run file accepts has an effect."""

import re
from pathlib import Path

import pytest

from lehr.config import Run
from lehr.config.mesh import AXES
from lehr.config.run import Chat, Lora
from lehr.config.schema import _dotted_keys
from tests.support.files import REPOSITORY
from tests.support.inputs import sentences, write_jsonl
from tests.support.models import TINY

BLOCK_CHANGES = [
    *(
        "pattern.0.mixer=attention",
        "positions=none",
        "rope_scaling.factor=9",
        "attention_out_bias=true",
        "position_table=32",
        "window=2",
        "causal=false",
    ),
    *("attention_bias=true", "attention_dropout=0.1", "state_size=3", "conv_size=2", "expand=1", "dt_rank=1"),
    *("mamba_norms=true", "activation=relu", "gated=false", "ffn_bias=true", "ffn_dropout=0.1", "norm=layer"),
    *("norm_position=post", "residual=false", "dropout=0.1", "attention_gate=true", "rope_share=0.5"),
]
# Each of these changes the losses or the rates.
CHANGES = [
    "seed=1",
    "tokenizer.train=290",
    "tokenizer.eos=<|unk|>",
    "tokenizer.bos=<|unk|>",
    "model.vocab_size=400",
    "model.hidden_size=64",
    "model.layers=3",
    "model.heads=2",
    "model.kv_heads=1",
    "model.head_dim=16",
    "model.ffn_size=32",
    "model.tie_embeddings=false",
    "model.qk_norm=true",
    "model.rope_base=10",
    "model.norm_eps=0.1",
    *(f"model.{change}" for change in BLOCK_CHANGES),
    "model.embedding_scale=3",
    "model.embedding_dropout=0.1",
    "model.final_norm=none",
    "model.final_norm_eps=0.1",
    "model.head_bias=true",
    "sources.b.shuffle_window=3",
    "sources.b.tokens_per_pass=64",
    "optimizer.rules.0.transpose=true",
    "optimizer.rules.0.join=true",
    "sources.b.path=data.jsonl",
    "sources.b.field=other",
    "sources.b.encoding=cp1252",
    "sources.b.format=text",
    "sources.b.strip=true",
    "sources.b.shuffle=false",
    "sources.b.seed=1",
    "sources.b.first=50%",
    "init.std=0.1",
    "z_loss.weight=0.1",
    "padding_id=1",
    "freeze_hf=down_proj",
    "optimizer.no_decay=[]",
    "separators=eos",
    "isolate_documents=true",
    "chunk_length=64",
    "tokens_per_step=64",
    "optimizer.name=adamw",
    "optimizer.weight_decay=0.5",
    "optimizer.clip=0",
    "optimizer.betas=[0.1, 0.5]",
    "optimizer.eps=0.1",
    "optimizer.momentum=0.5",
    "optimizer.momentum_warmup=0",
    "optimizer.multiples.output=9",
    "optimizer.muon_scaling=none",
    "optimizer.multiples.norm=0",
    "optimizer.rules.0.match=*down*",
    "optimizer.rules.0.name=adamw",
    "optimizer.rules.0.multiple=0",
    "optimizer.rules.0.weight_decay=0.7",
    "phases.0.name=other",
    "phases.0.tokens=384",
    "phases.0.steps=3",
    "phases.0.epochs=0.02",
    "phases.0.seq_len=16",
    "phases.0.tokens_per_step=64",
    "phases.0.mix.b=9",
    "phases.1.reset_optimizer=true",
    *(
        f"{place}lr.{change}"
        for place in ("", "phases.1.")
        for change in (
            *("peak=0.1", "warmup=3", "decay=cosine", "decay_span=1", "decay_start=3", "final=0.5"),
            *("start_at_zero=true", "length=20", "offset=1", "overlap=true", "floor=0.005", "hold=7"),
        )
    ),
    "skip_steps=2",
    "eval.enabled=false",
    "eval.every=2",
    "eval.tokens=64",
    "eval.holdout=20%",
    "eval.mix={b: 1}",
]
TOKEN_KEYS = ("random", "dtype", "max_tokens", "eos_id", "ignore_id", "predict_starts")
# Their effect is not on the metrics of a healthy run on local files; the named file shows it.
ELSEWHERE = {
    "test_run_file.py": ["output", "tokenizer.path"],
    "test_layouts.py": [f"parallel.{key}" for key in (*AXES, "schedule", "stages_per_device")],
    "test_teamwork.py": ["parallel.timeout", "parallel.heartbeat"],
    "test_mesh.py": ["recompute"],
    "test_export.py": ["model.base"],
    "test_hub.py": [f"sources.NAME.{key}" for key in ("hub", "config", "split", "revision")],
    "test_readers.py": ["sources.NAME.bad_records"],
    "test_batches.py": ["sources.NAME.repeat"],
    "test_faults.py": ["guard.skip_spikes", "guard.patience", "time_limit"],
    "test_training.py": ["checkpoint.every", "checkpoint.keep", "report.wandb", "precision", "eval.sources"],
    "test_native.py": ["kernels.cpu"],
    "test_report.py": ["report.prompts", "report.sample_tokens"],
    "test_machines.py": ["compile", "device", "micro_batch", "deterministic", "report.tensorboard"],
    "test_blocks.py": ["model.pattern"],
    "test_mal.py": ["model.context_length"],
    "test_hermes.py": ["model.name", "model.description", "checkpoint.background"],
    "test_mamba.py": ["kernels.scan"],
    "test_gpu.py": ["kernels.attention", "kernels.masked_attention"],
    "test_store.py": ["cache"],
    "test_families.py": [
        "model.family",
        "model.rope_scaling.kind",
        "model.rope_scaling.original_context",
        "model.rope_scaling.low_freq_factor",
        "model.rope_scaling.high_freq_factor",
    ],
    "test_samples.py": ["sources.NAME.kind", "sources.NAME.fields", *(f"chat.{key}" for key in vars(Chat()))],
    "test_fine_tuning.py": [
        "tokenizer.add",
        "freeze",
        *(f"lora.{key}" for key in vars(Lora())),
        "export.dtype",
        "export.shard_bytes",
    ],
    "test_deltanet.py": [
        "init.surplus_layers",
        *(f"model.{key}" for key in ("key_heads", "value_heads", "key_dim", "value_dim")),
    ],
    "test_token_files.py": [f"sources.NAME.{key}" for key in TOKEN_KEYS] + ["z_loss.shifted"],
    "test_sample_steps.py": ["samples_per_step", "sources.NAME.python"]
    + [f"phases.0.{key}" for key in ("samples_per_step", "sources", "round_epochs")],
    "test_take_over.py": ["take_over.path", "take_over.phase"],
    "test_nanotron.py": ["init.output_std", "sources.NAME.dataset", "parallel.adapt"],
    "test_hyper_parallel.py": ["lr.warmup_ratio", "phases.0.lr.warmup_ratio"],
    "test_choices.py": ["eval.choices"],
}


def test_the_lists_cover_every_key():
    def general(key):
        key = key.replace("model.pattern.0.", "model.")  # one class has the keys of both
        return key.replace("phases.1", "phases.0").replace("sources.b", "sources.NAME")

    covered = [general(change.partition("=")[0]) for change in CHANGES]
    covered += [key for keys in ELSEWHERE.values() for key in keys]
    keys = {general(re.sub(r"eval\.\w+\.NAME", "sources.NAME", key)) for key in _dotted_keys(Run)}
    assert [key for key in keys if not any(f"{other}.".startswith(f"{key}.") for other in covered)] == []
    for name, listed in ELSEWHERE.items():
        text = next(REPOSITORY.glob(f"tests/**/{name}")).read_text(encoding="utf-8")
        assert [key for key in listed if key.rpartition(".")[2] not in text] == []


@pytest.mark.slow
def test_every_key_has_an_effect(space, subtests):
    texts = zip(sentences(200, 1), sentences(200, 2), strict=True)
    write_jsonl("b.jsonl", [{"text": f" {text} ", "other": other} for text, other in texts])
    Path("b.jsonl").write_text(Path("b.jsonl").read_text().replace("kiln", "Kühlofen"), encoding="utf-8")
    lr = {"peak": 0.01, "warmup": 2, "decay": "linear", "decay_start": 1}
    space.write(
        tokenizer={"train": 300},
        separators="bos_eos",
        model=TINY | {"pattern": [{"mixer": "mamba"}, {"mixer": "attention"}]},
        sources={"a": "data.jsonl", "b": "b.jsonl"},
        optimizer={"rules": [{"match": "*up*|*gate*", "multiple": 5}]},
        lr=lr | {"decay_span": "90%"},
        phases=[
            {"steps": 4, "seq_len": 32, "mix": {"a": 1, "b": 1}},
            {"steps": 5, "seq_len": 32, "lr": dict(lr)},
        ],
    )
    space.train()
    for number, change in enumerate(CHANGES):
        with subtests.test(change):
            space.train(change, f"output=changed-{number}")
            assert space.metrics(f"changed-{number}") != space.metrics()
