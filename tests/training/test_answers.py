"""A model's answers to tasks, in a run's evaluation and in `lehr eval`."""

import json
import signal
from pathlib import Path
from statistics import fmean

import pytest

import lehr
from lehr.training import examiner
from tests.support import ranks
from tests.support.inputs import write_jsonl
from tests.support.tasks import GRPO, sums, write_run

PLUGIN = """\
import os

def length(prompt, answer, record):
    if os.path.exists("broken") and prompt == "3+1=":
        raise ValueError("no")
    return len(answer) + len(prompt)
"""
WITH_PLUGIN = ("--plugin", "mine.py")


@pytest.fixture
def imitating(space):
    """A run that learns to answer "1", which is right for the first task."""
    Path("mine.py").write_text(PLUGIN)
    write_jsonl("ones.jsonl", [{"prompt": task["prompt"], "completion": "1"} for task in sums(12)])
    evaluation = {"every": 4, "answers": {"sums": "tasks.jsonl"}, "reward": "length", "max_tokens": 3}
    phases = [{"steps": 8, "seq_len": 32, "samples_per_step": 4}]
    write_run(space, sources={"data": "ones.jsonl"}, objective=None, phases=phases, eval=evaluation, lr=0.02)
    return space


def test_a_run_and_lehr_eval_give_the_answers_of_lehr_generate(imitating):
    space = imitating
    space.train(*WITH_PLUGIN, "eval.max_tasks=4")
    line = space.metrics()[-1]
    assert space.column("eval_reward")[2:4] == [None, pytest.approx(5, abs=3)]
    assert json.loads(Path("out/record.json").read_text())["plugins"].keys() == {"length"}

    arguments = ("eval", "out", "--answers", "tasks.jsonl", "--max-tokens", 3, "--save", "answers.jsonl")
    result = space.json(*arguments, "--reward", "length", *WITH_PLUGIN, "guard.isolate_rewards=false")
    saved = [json.loads(text) for text in Path("answers.jsonl").read_text().splitlines()]
    generated = space.json("generate", "out", "--chat", "--prompt", "0+1=", "--temperature", 0)
    assert saved[0]["answer"] == generated["text"] == "1"
    assert result["exact_match"] == 1 / 12
    assert result["reward"] == pytest.approx(fmean(len(each["prompt"] + each["answer"]) for each in saved))
    assert (line["eval_reward"], line["eval_exact_match"]) == (
        fmean(each["reward"] for each in saved[::3]),
        1 / 4,
    )
    assert line["eval_answers"]["sums"]["task_count"] == 4

    assert "exists, and is left alone" in space.lehr(*arguments, expect=2).err
    cut = space.lehr("eval", "out", "--answers", "tasks.jsonl", "--max-tokens", 1, "--show", 1).out
    assert "0+1=\n→ 1\n" in cut
    assert "100.0% cut off" in cut


@pytest.mark.slow
def test_a_reward_that_fails_in_an_evaluation_loses_no_step(imitating):
    space = imitating
    space.train(*WITH_PLUGIN, "output=whole")
    Path("broken").touch()
    message = space.train(*WITH_PLUGIN, expect=2).err
    assert "tasks.jsonl:4: the reward `length` raised ValueError" in message
    assert space.checkpoints() == ["step-4"]
    Path("broken").unlink()
    space.train(*WITH_PLUGIN, "guard.reward_timeout=1min")
    space.assert_same_run("out", "whole")


@pytest.mark.slow
def test_a_stop_abandons_the_answers_and_the_next_launch_makes_up_for_them(imitating, monkeypatch):
    monkeypatch.setattr(examiner, "TASKS_AT_ONCE", 4)
    calls = []

    def length(prompt, answer, record):
        calls.append(prompt)
        if len(calls) == 1:
            signal.raise_signal(signal.SIGTERM)
        return 1

    def train():
        return lehr.Trainer(lehr.load_run("run.yaml"), plugins={"length": length}).train(stop_after=4)

    if not hasattr(signal, "setitimer"):
        pytest.skip("the reward would run in another process")
    assert train().interrupted_by == "SIGTERM"
    assert (len(calls), imitating.column("eval_pending")[-1]) == (4, True)
    train()
    assert imitating.column("eval_reward")[-1] == 1


@pytest.mark.slow
@ranks.needs_ranks
def test_ranks_share_the_tasks_out_and_save_together_when_a_reward_fails_on_one(imitating):
    space = imitating
    space.train(*WITH_PLUGIN, "output=alone", "phases.0.steps=4", "guard.isolate_rewards=false")
    Path("broken").touch()
    assert "tasks.jsonl:4" in ranks.train("shard=2", *WITH_PLUGIN, "phases.0.steps=4", expect=None).err
    assert space.checkpoints() == ["step-4"]
    Path("broken").unlink()
    ranks.train("shard=2", *WITH_PLUGIN, "phases.0.steps=4")
    assert space.column("eval_answers") == space.column("eval_answers", "alone")


@pytest.mark.slow
def test_grpo_is_evaluated_on_held_out_tasks_and_its_exports_keep_the_form_of_its_answers(space):
    def size(prompt, answer, record):
        return len(answer) + int(record["answer"])

    def train(*overrides):
        return lehr.Trainer(lehr.load_run("run.yaml", *overrides), plugins={"size": size})

    space.train("phases.0.steps=1", "output=base")
    phases = [{"steps": 2, "samples_per_step": 2, "objective": GRPO | {"reward": "size"}}]
    settings = {"model": "base", "tokenizer": None, "lora": {"rank": 2}, "objective": None, "phases": phases}
    write_run(space, sums(60), eval={"holdout": "10%"}, **settings)
    trainer = train()
    trainer.train(stop_after=1)
    with pytest.raises(lehr.Refusal, match="another template"):
        train("chat=human")
    train().train()

    held_out = [task.record for task in trainer.job.corpus.training["data"].held_out]
    write_jsonl("held-out.jsonl", held_out)
    space.lehr("export", "out", "adapter", "--format", "peft")
    for number, model in enumerate(("out", "out/final", "adapter")):
        result = space.json("eval", model, "--answers", "held-out.jsonl", "--save", f"{number}.jsonl")
        assert (result["max_tokens"], result["chat_template"]) == (GRPO["max_tokens"], False)
    answers = [json.loads(line)["answer"] for line in Path("0.jsonl").read_text().splitlines()]
    assert space.column("eval_reward")[-1] == pytest.approx(fmean(map(size, answers, answers, held_out)))
