"""Each objective is shown by its own figures, and unlike losses never meet."""

import re
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lehr.report import answers, terminal
from lehr.report.history import History, Measured
from lehr.report.metrics import append
from lehr.report.views import PLAIN, View
from tests.support.inputs import write_jsonl
from tests.support.preferences import write_run

PHASES = {
    "sft": {"mix": {"chats": 1}},
    "student": {"mix": {"chats": 1}, "objective": {"name": "distill", "teacher": "sft"}},
    "dpo": {"mix": {"pairs": 1}, "objective": "dpo"},
    "rl": {
        "mix": {"tasks": 1},
        "objective": {"name": "grpo", "reward": "pattern", "group": 4, "max_tokens": 4},
    },
}


def charts_in(html):
    """By title, the steps that each has a dot for."""
    parts = (part.split("</figure>")[0] for part in html.split("<figure>")[1:])
    return {
        re.search("<figcaption>(.*?)<", part)[1]: [int(n) for n in re.findall(r"<title>(\d+): ", part)]
        for part in parts
    }


@pytest.mark.slow
def test_a_run_with_four_objectives_shows_each_by_itself(space):
    write_jsonl("tasks.jsonl", [{"prompt": f"<i>{n}", "pattern": "[a-z]"} for n in range(40)])
    phases = [
        {"name": name, "steps": 2, "seq_len": 48, "samples_per_step": 3} | p for name, p in PHASES.items()
    ]
    sources = {"chats": "chats.jsonl", "pairs": "pairs.jsonl", "tasks": "tasks.jsonl"}
    write_run(space, sources=sources, phases=phases, report={"sample_tokens": 0})
    printed = space.train().out
    lines = space.metrics()
    sft, student, dpo, rl = lines[1::2]

    assert f"step 2/8  loss {sft['loss']:.4f}  lr" in printed
    assert f"step 4/8  divergence {student['loss']:.4f}" in printed
    assert f"step 6/8  loss {dpo['loss']:.4f}  accuracy {dpo['accuracy']:.1%}  margin" in printed
    assert f"held-out loss {dpo['eval_loss']:.4f}  accuracy {dpo['eval_accuracy']:.1%}" in printed
    assert f"step 8/8  reward {rl['reward']:.4g}  answer_length {rl['answer_length']:.4g}  entropy" in printed
    assert f"step 8  held-out reward {rl['eval_reward']:.4g}" in printed
    tables = [part.splitlines() for part in printed.split("Objective: ")[1:]]
    assert [(table[0], table[2].split()[0], table[2].split()[2], table[3]) for table in tables] == [
        ("next_token", "sft", terminal.loss(sft["loss"]), ""),
        ("distill (forward KL)", "student", terminal.loss(student["loss"]), ""),
        ("dpo", "dpo", terminal.loss(dpo["loss"]), ""),
        ("grpo (pattern)", "rl", f"{rl['reward']:.4g}", ""),
    ]

    events = EventAccumulator("out/tensorboard").Reload()
    steps = {tag: [event.step for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}
    expected = {"loss": [1, 2], "dpo/loss": [5, 6], "dpo/eval_loss": [6], "margin": [5, 6], "reward": [7, 8]}
    assert steps.items() >= expected.items() and 6 not in steps["eval_loss"]
    assert steps["eval_loss/chats"] == [2, 4, 6, 8] and steps["dpo/eval_loss/pairs"] == [6]
    card = Path("out/phases/dpo/README.md").read_text()
    assert "`pairs` | Loss of `dpo`" in card and "`chats` | Loss, in nats a token" in card

    html = Path(space.json("report", "out")["output"]).read_text(encoding="utf-8")
    expected = {
        "Training loss: next_token": [1, 2],
        "Divergence from the teacher: distill (forward KL)": [3, 4],
        "Training loss: dpo": [5, 6],
        "Held-out loss: dpo": [6],
        "Preference accuracy: dpo": [5, 6],
        "Reward: grpo (pattern)": [7, 8],
        "Held-out reward: pattern": [8],
        "Share of groups with equal rewards: grpo (pattern)": [7, 8],
        "Learning rate": list(range(1, 9)),
    }
    charts = charts_in(html)
    assert charts.items() >= expected.items() and 6 not in charts["Held-out loss: next_token"]
    shown = html.partition('id="answers"')[2].partition("<h2>")[0]
    rewards = [answer.reward for group in answers.read(Path("out/answers"), 8) for answer in group.answers]
    assert sorted(map(float, re.findall(r"<td>([\d.]+)</td>", shown))) == sorted(rewards)
    assert "&lt;i&gt;" in shown and "<i>" not in shown

    # Beside a run of imitation alone, only its like shares a chart or a column.
    write_run(space, sources={"chats": "chats.jsonl"}, phases=phases[:1], output="plain")
    space.train()
    Path("out/answers/step-8.json.gz").write_bytes(b"torn")
    html = Path(space.json("report", "out", "plain")["output"]).read_text(encoding="utf-8")
    charts = charts_in(html)
    assert charts["Training loss: next_token"] == [1, 2, 1, 2] and charts["Training loss: dpo"] == [5, 6]
    header, first, second = (re.findall("<t[hd]>(.*?)</t", row) for row in html.split("<tr>")[1:4])
    losses = [row[header.index("loss")] for row in (first, second)]
    assert losses == ["", terminal.loss(space.column("loss", "plain")[-1])] and "is damaged" in html


def test_a_short_objective_after_a_long_one_keeps_its_steps_and_shares_no_mean():
    steps = {"text": 1001, "own": 10}
    for step in range(1, 1012):
        line = {"phase": "text", "loss": 5.0} if step <= 1001 else {"phase": "own", "loss": -1.0}
        append(Path("metrics.jsonl"), line | {"step": step})
    history = History.read(Path("metrics.jsonl"), 20, {"text": PLAIN, "own": View("own")}, steps)
    long, short = (history.curves[Measured("loss", label)][""] for label in (PLAIN.label, "own"))
    assert [point.mean for point in long] == pytest.approx([5] * 20)
    assert [point.mean for point in short] == [-1] * 10
