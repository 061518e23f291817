"""GRPO in whole runs: its gradient against a plain one, what it keeps and tells, and that it learns."""

import gzip
import itertools
import json
import random
import statistics
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import lehr
from lehr.engine.engine import Engine
from lehr.objectives.advantages import advantages_of
from lehr.report.answers import Group, Scored
from lehr.training import rollouts
from lehr.training.feeds import grpo
from lehr.training.no_signal import SignalWatch
from tests.support import ranks
from tests.support.files import contents
from tests.support.matrix import IS_FULL
from tests.support.models import HYBRID, QWEN3_5, TINY
from tests.support.rollouts import (
    GRPO,
    PLUGIN,
    VOCABULARY,
    kept,
    sampled_ids,
    write_digits,
    write_run,
    write_tasks,
)

SGD = {"name": "sgd", "clip": 0, "weight_decay": 0}
RATE = 0.5
STEADY = {"peak": RATE, "warmup": 0, "decay": "none"}


def trainer(*overrides, **rewards):
    rewards = rewards or {"places": lambda prompt, answer, record: len(set(answer)) // 2}
    return lehr.Trainer(lehr.load_run("run.yaml", *overrides), plugins=rewards)


def log_probabilities(model, group, answer, temperature):
    ids = torch.tensor([group.prompt_ids + answer.ids])
    logits = model.logits(model(ids[:, :-1]))[0, len(group.prompt_ids) - 1 :] / temperature
    return logits.log_softmax(1)[range(len(answer.ids)), answer.ids]


@pytest.mark.parametrize(
    ("objective", "micro_batch"),
    [({}, 1), ({"temperature": 0.6, "scale_advantages": True, "drop_cut_off": True}, 5)],
)
def test_the_gradient_is_the_token_mean_of_the_advantages_on_the_sampled_ids(
    space, monkeypatch, objective, micro_batch
):
    """With a capped head, dropout and tokens that no tokenizing of the text would give."""
    model = TINY | {"logit_cap": 3, "dropout": 0.5}
    write_run(space, objective, optimizer=SGD, lr=STEADY, micro_batch=micro_batch, model=model)
    write_digits([*VOCABULARY, "12", "345"])
    seen = []
    accumulate = Engine.accumulate
    monkeypatch.setattr(Engine, "accumulate", lambda *given: seen.append(given[1]) or accumulate(*given))
    run = trainer("samples_per_step=6")
    before = {name: weight.detach().clone() for name, weight in run.model.named_parameters()}
    line = run.train_step()
    steps = {name: (before[name] - weight.detach()) / RATE for name, weight in run.model.named_parameters()}
    run.close()

    run.model.load_state_dict(before)
    groups = kept()[1]
    total = 0
    counted = []
    for group in groups:
        rewards = [answer.reward for answer in group.answers]
        scale = statistics.stdev(rewards) + 1e-4 if objective else 1
        for answer in group.answers:
            if answer.stopped or not objective:
                advantage = (answer.reward - statistics.mean(rewards)) / scale
                total -= (
                    advantage
                    * log_probabilities(run.model, group, answer, objective.get("temperature", 1)).sum()
                )
                counted.append((advantage, len(answer.ids)))
    tokens = sum(length for _, length in counted)
    (total / tokens).backward()
    assert_close(steps, {name: x.grad for name, x in run.model.named_parameters()}, rtol=1e-3, atol=2e-6)

    answers = [answer for group in groups for answer in group.answers]
    assert any(token >= len(VOCABULARY) for answer in answers if answer.advantage for token in answer.ids)
    assert len({length for _, length in counted}) > 1
    assert (len(answers), max(len(answer.ids) for answer in answers)) == (
        6 * GRPO["group"],
        GRPO["max_tokens"],
    )
    assert len(seen[0].labels) == sum(advantage != 0 for advantage, _ in counted) < len(answers)
    assert line["loss"] == pytest.approx(-sum(a * length for a, length in counted) / tokens, abs=1e-6)
    assert line["reward"] == pytest.approx(statistics.mean(answer.reward for answer in answers))
    assert line["answer_length"] == pytest.approx(statistics.mean(len(answer.ids) for answer in answers))
    assert line["cut_off"] == pytest.approx(statistics.mean(answer.ids[-1] != 0 for answer in answers))
    assert line["uniform_groups"] == statistics.mean(not group.has_signal for group in groups)
    assert 1 < line["entropy"] < torch.tensor(len(VOCABULARY) + 2).log()


def test_equal_rewards_have_no_advantage_however_their_mean_rounds():
    assert sum([0.1] * 3) / 3 != 0.1
    assert advantages_of([0.1] * 3) == advantages_of([0.1] * 3, scaled=True) == [0, 0, 0]


def test_ratios_are_1_until_the_weights_move_and_the_sampler_has_the_policys_probabilities(
    space, monkeypatch
):
    """With no room at all, a ratio that differed from 1 in its last bit would count as clipped."""
    objective = {"temperature": 0.5, "updates": 2, "clip_low": 0, "clip_high": 0}
    write_run(
        space, objective, optimizer=SGD | {"multiples": {}}, lr=STEADY | {"warmup": 1, "start_at_zero": True}
    )
    sampled = []
    sample_step = rollouts.sample_step
    monkeypatch.setattr(
        rollouts,
        "sample_step",
        lambda *given, **keys: sampled.append(sample_step(*given, **keys)) or sampled[-1],
    )
    run = trainer()
    unmoved = run.train_step()
    for group, answers in zip(kept()[1], sampled[0], strict=True):
        for answer in answers:
            found = log_probabilities(run.model, group, answer, 0.5)
            assert_close(found, torch.tensor(answer.log_probabilities), rtol=0, atol=1e-4)
    moved = run.train_step()
    run.close()
    assert (unmoved["lr"], unmoved["clipped"]) == (0, 0)
    assert unmoved["grad_norm"] > 0
    assert moved["clipped"] > 0.2


@pytest.mark.slow
def test_shared_prompts_change_no_step(space):
    write_run(space, {"updates": 2, "kl": 0.1}, model=TINY | {"head_dim": 32}, optimizer=SGD, lr=STEADY)
    trainer("output=plain").train()
    run = trainer("kernels.cpu=native")
    if run.run.kernels.prefixes != "shared":
        pytest.skip("the native kernels do not work here")
    run.train()
    assert sampled_ids() == sampled_ids("plain")
    ranks.assert_agree(space, "out", "plain")


@pytest.mark.slow
def test_a_run_resumes_bit_for_bit_and_shows_its_answers(space):
    """In a later phase with a KL term, after a kill that left the answers of a step that was not saved."""
    objective = GRPO | {"updates": 2, "kl": 0.1}
    phases = [{"name": "first", "steps": 1}, {"name": "second", "steps": 3, "objective": objective}]
    write_run(space, phases=phases, model=HYBRID, checkpoint={"keep": 1})
    space.train(*PLUGIN, "output=whole")
    space.train(*PLUGIN, "--stop-after", 2)
    assert space.column("kl")[1] > 0

    shown = space.json("batch", "out", "--step", 2)
    answers = [answer for group in shown["groups"] for answer in group["answers"]]
    assert statistics.mean(answer["reward"] for answer in answers) == pytest.approx(space.column("reward")[1])
    assert [[label for label in row["labels"] if label >= 0] for row in shown["rows"]] == [
        answer["ids"] for answer in answers
    ]
    text = space.lehr("batch", "out", "--step", 2).out
    assert text.count("  reward ") == len(answers) == 12
    assert all(group["prompt"] in text and group["origin"] in text for group in shown["groups"])
    ahead = space.json("batch", "out", "--step", 3)["groups"]
    assert [(group["prompt"], group["answers"]) for group in ahead] == [
        (g.prompt, []) for g in kept("whole")[3]
    ]
    assert "No answers are kept" in space.lehr("batch", "out", "--step", 3).out

    Path("out/answers/step-4.json.gz").write_bytes(gzip.compress(b"{}")[:-3])
    assert "step-4.json.gz is damaged" in space.lehr("batch", "out", "--step", 4, expect=2).err
    space.train(*PLUGIN, "--stop-after", 3)
    assert list(kept()) == [1, 2, 3]
    space.train(*PLUGIN)
    space.assert_same_run("whole", "out")
    assert contents(Path("out/answers")) == contents(Path("whole/answers"))


def base_of(space, kind):
    """A saved model that reads bytes."""
    if kind not in KINDS:
        pytest.importorskip("transformers")
        from tests.support.general_models import save_general

        save_general(kind)
        return "hf"
    space.write(model=KINDS[kind], output="base", phases=[{"steps": 1, "seq_len": 32}], eval="off")
    space.train()
    return "base/final"


KINDS = {"attention": TINY, "hybrid": HYBRID, "deltanet": QWEN3_5}
KINDS["mixture"] = TINY | {"experts": 4, "active_experts": 2, "expert_size": 16}
ON_BASES = [("mixture", "nf4"), ("gpt_neox", "fp32")]
if IS_FULL:
    ON_BASES = list(itertools.product([*KINDS, "gpt_neox", "mamba2", "ernie4_5_moe"], [None, "fp32", "nf4"]))


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "frozen"), ON_BASES)
def test_any_model_starts_at_its_own_reference_and_resumes_bit_for_bit(space, kind, frozen):
    lora = frozen and {"rank": 2, "base": frozen}
    write_run(space, {"kl": 0.1}, model=base_of(space, kind), tokenizer=None, lora=lora)
    trainer("output=whole").train()
    trainer().train(stop_after=1)
    trainer().train()
    space.assert_same_run("whole", "out")
    assert all(space.column("grad_norm"))
    first, *later = space.column("kl")
    assert first == pytest.approx(0, abs=1e-9)
    assert min(later) > 1e-7


def test_steps_without_signal_are_told_of_and_change_nothing(space, caplog):
    write_run(
        space, {"max_tokens": 1}, guard={"patience": 2}, optimizer={"name": "adamw", "weight_decay": 0.5}
    )
    run = trainer(places=lambda prompt, answer, record: 0)
    before = {name: weight.detach().clone() for name, weight in run.model.named_parameters()}
    assert run.train().state == "finished"
    assert_close(dict(run.model.named_parameters()), before, rtol=0, atol=0)
    assert space.column("skipped") == ["no signal"] * 3
    assert space.column("uniform_groups") == [1] * 3
    assert "Step 1 has no signal" in caplog.text
    assert "cut off. Raise `objective.max_tokens`" in caplog.text


@pytest.mark.parametrize(
    ("answers", "cause"),
    [
        ([([1, 2], False, 0), ([2, 2], False, 0)], "every answer is cut off. Raise `objective.max_tokens`"),
        ([([1], False, 0), ([2], False, 0)], "Raise `seq_len`"),
        ([([1, 0], True, 0), ([2, 0], True, 0)], "no answer earns a reward"),
        ([([1, 0], True, 1), ([1, 0], True, 1)], "are all the same"),
        ([([1, 0], True, 1), ([2, 0], True, 1)], "all get the same reward"),
    ],
)
def test_the_notice_names_the_likely_cause_once_and_again_if_it_lasts(caplog, answers, cause):
    group = Group("tasks", "tasks.jsonl:1", "1=", [3, 1], [Scored("", *answer, 0.0) for answer in answers])
    watch = SignalWatch(Path("out"), max_tokens=2)
    for step in range(5, 25):
        watch.see(step, [group])
    assert [message.partition(" no signal")[0] for message in caplog.messages] == [
        "Step 5 has",
        "Steps 5 to 14 have",
    ]
    assert all(cause in message for message in caplog.messages)


@pytest.mark.slow
def test_a_leap_of_the_rewards_is_neither_a_spike_nor_a_divergence(space):
    """Shorter answers are better, so the loss is above 0, and it grows with the rewards."""
    write_run(space, {"max_tokens": 3}, model=TINY | {"layers": 1}, guard={"skip_spikes": True}, lr=1e-6)
    run = trainer(
        "phases.0.steps=28",
        "samples_per_step=1",
        "objective.group=32",
        places=lambda prompt, answer, record: -len(answer) * (1 if run.step < 24 else 1e4),
    )
    assert run.train().diverged is None
    assert min(space.column("loss")[24:]) > 100 > max(space.column("loss")[:24])
    assert not any(space.column("spike") + space.column("skipped"))


def test_a_failing_reward_saves_the_run_and_a_mended_one_carries_it_on(space):
    write_run(space)

    def failing(prompt, answer, record):
        return len(set(answer)) // 2 if run.step < 2 else float("nan")

    run = trainer(places=failing)
    with pytest.raises(lehr.Refusal, match=r"(?s)Step 3: .*tasks.jsonl:\d+.*record"):
        run.train()
    assert space.checkpoints() == ["step-2"]
    trainer().train()
    trainer("output=whole").train()
    space.assert_same_run("whole", "out")
    assert len({json.dumps(ids) for ids in sampled_ids().values()}) == 3


def test_settings_without_effect_are_refused(space):
    write_run(space)
    assert "needs at least 2" in space.refusal(*PLUGIN, "objective.group=1")
    assert "Raise `updates`" in space.refusal(*PLUGIN, "objective.clip_high=0.5")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12) if IS_FULL else [0])
@pytest.mark.parametrize("is_shuffled", [False, True])
def test_random_weights_learn_to_reverse_digits_unless_the_rewards_are_shuffled(
    space, monkeypatch, is_shuffled, seed
):
    """An answer is rewarded for each digit in its place. A guess has all four right once in 10,000."""
    model = {"hidden_size": 64, "layers": 1, "heads": 4, "kv_heads": 4, "ffn_size": 128}
    write_run(
        space,
        {"group": 8, "max_tokens": 4},
        seed=seed,
        model=model | {"positions": "none", "position_table": 16},
        samples_per_step=16,
        phases=[{"steps": 120}],
        lr={"peak": 0.002, "warmup": 0, "decay": "none"},
        eval={"answers": {"held_out": "held_out.jsonl"}, "every": 120},
    )
    generator = random.Random(seed)
    numbers = generator.sample(range(10_000), 1000)
    write_tasks("held_out.jsonl", 4, numbers[:200])
    write_tasks("tasks.jsonl", 4, numbers[200:])
    if is_shuffled:
        monkeypatch.setattr(
            grpo, "advantages_of", lambda rewards, _: advantages_of(generator.sample(rewards, 8))
        )
    space.train(*PLUGIN)
    assert space.column("reward")[0] < 0.2
    exact = space.column("eval_exact_match")[-1]
    assert exact <= 0.02 if is_shuffled else exact >= 0.9
