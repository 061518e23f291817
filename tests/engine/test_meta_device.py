"""Whole steps and evaluations by a GPU's branches, on a device that has no values."""

import json

import pytest
import torch

from lehr.config.sources import Source
from lehr.data.choices import read_questions
from lehr.multiple_choice import Quiz
from tests.support.inputs import write_jsonl
from tests.support.meta_gpu import meta_gpu, planned
from tests.support.models import HYBRID, QWEN3_5, TINY

ONE_LAYER = TINY | {"layers": 1}
CAPPED = {"attention_cap": 50, "logit_cap": 30, "norm_position": "sandwich"}
ISOLATED = "isolate_documents=true"


def sized(model, seq_len, rows, micro_batch):
    return (
        f"model={json.dumps({'vocab_size': 320} | model)}",
        f"phases.0={{steps: 10, seq_len: {seq_len}}}",
        f"tokens_per_step={rows * seq_len}",
        f"micro_batch={micro_batch}",
    )


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        (ONE_LAYER, []),
        (ONE_LAYER | {"window": 8, "head_bias": True}, ["precision=fp32", "optimizer=adamw", "z_loss=1e-4"]),
        (ONE_LAYER | {"dropout": 0.1, "attention_dropout": 0.1}, [ISOLATED, "guard.skip_spikes=true"]),
        (HYBRID, [ISOLATED, "recompute=selective", "optimizer=adamw"]),
        (QWEN3_5, [ISOLATED, "optimizer=sgd"]),
        (ONE_LAYER, ["lora={rank: 2}", "recompute=full", "optimizer=adamw"]),
    ],
    ids=["attention", "window", "isolated", "mamba", "deltanet", "lora"],
)
def test_a_step_and_an_evaluation_stay_on_the_device_and_read_no_value(model, settings):
    with meta_gpu() as gpu:
        job = planned(*sized(model, 80, rows=2, micro_batch=1), *settings)
        held = gpu.live
        job.step()
        assert gpu.copies_to_host == 1  # the step's figures, which the loop reads later
        assert job.evaluate().is_meta
        assert (gpu.copies_to_host, gpu.live) == (1, held)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda x: x * torch.ones(32), "mixes devices"),
        (lambda x: x[torch.tensor([0])], "mixes devices"),
        (lambda x: x if x.sum() > 0 else -x, "reads a value"),
        (lambda x: x.double().float(), "float64"),
        (lambda x: x.to("cpu", torch.float64), "also casts"),
    ],
)
def test_the_stand_in_fails_where_a_gpu_would(fault, message):
    with meta_gpu():
        job = planned(*sized(ONE_LAYER, 8, rows=1, micro_batch=1))
        job.engine.model.embedding.register_forward_hook(lambda module, inputs, x: fault(x))
        with pytest.raises(AssertionError, match=message):
            job.step()


def test_choices_are_scored_without_float64_on_the_device(space):
    write_jsonl("quiz.jsonl", [{"context": "Glass is", "choices": ["hot", "cold"], "answer": 0}])
    quiz = Quiz(read_questions(Source(path=("quiz.jsonl",))), space.trainer().job.tokenizer, 32)
    with meta_gpu() as gpu:
        scores = quiz.score(planned(*sized(ONE_LAYER, 32, rows=2, micro_batch=2)).engine.scorer)
    assert (scores["questions"], gpu.copies_to_host) == (1, 1)


@pytest.mark.parametrize(
    ("model", "settings"), [({}, [ISOLATED]), ({"window": 4096}, []), ({"causal": False}, [])]
)
def test_a_long_row_is_evaluated_without_a_whole_mask(model, settings):
    length = 2**15
    with meta_gpu() as gpu:
        job = planned(*sized(ONE_LAYER | model, length, rows=1, micro_batch=1), *settings)
        assert gpu.peak_of(job.evaluate) < length**2 / 4


def test_a_long_prompt_enters_a_cache_without_a_whole_mask():
    length = 2**15
    with meta_gpu() as gpu, torch.no_grad():
        model = planned(*sized(ONE_LAYER, 8, rows=1, micro_batch=1)).engine.model
        cache = model.new_cache()
        for count in (3, length, 1):
            ids = torch.zeros(1, count, dtype=torch.long, device="meta")
            assert gpu.peak_of(lambda ids=ids: model(ids, cache=cache)) < length**2 / 4


def test_without_an_attention_kernel_a_step_never_holds_all_scores():
    length = 2048
    with meta_gpu(has_attention_kernel=False) as gpu:
        job = planned(*sized(ONE_LAYER, length, rows=1, micro_batch=1), "precision=fp32", "optimizer=sgd")
        assert gpu.peak_of(job.step) < 4 * TINY["heads"] * length**2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "seq_len", "rows", "settings", "kind"),
    [
        ({"base": "100m"}, 2048, 8, [], "cuda"),
        ({"base": "100m"}, 2048, 8, [ISOLATED, "precision=fp32", "optimizer=adamw"], "cuda"),
        ({"base": "100m", "pattern": ["mamba", "deltanet"]}, 2048, 8, ["optimizer=adamw"], "cuda"),
        ({"base": "100m"}, 1024, 8, ["precision=fp32", "optimizer=adamw"], "mps"),
        ({"base": "8b", "vocab_size": 128_256}, 4096, 1, ["lora={rank: 8}", "recompute=full"], "cuda"),
        ({"base": "100m", "layers": 4} | CAPPED, 2048, 8, ["optimizer=adamw"], "cuda"),
        ({"base": "moe-500m", "layers": 4}, 2048, 8, [], "cuda"),
        ({"base": "1b", "layers": 1, "vocab_size": 128_257}, 2048, 4, ["optimizer=adamw"], "cuda"),
    ],
    ids=["100m", "isolated", "recurrent", "apple", "8b-lora", "capped", "mixture", "odd-table"],
)
def test_the_memory_estimate_holds_at_full_size(model, seq_len, rows, settings, kind):
    sizes = sized({"vocab_size": 32_000} | model, seq_len, 2 * rows, micro_batch=rows)
    with meta_gpu(has_attention_kernel=kind == "cuda") as gpu:
        job = planned(*sizes, *settings, kind=kind)
        peak = gpu.peak_of(job.step)
        assert job.estimate == pytest.approx(peak, rel=0.15)
        assert gpu.peak_of(job.evaluate) < peak
