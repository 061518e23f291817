"""A sweep's runs are those of `lehr train`, are trained once, and are ranked by what may be compared."""

import json
import statistics
from pathlib import Path

import pytest

from tests.support import preferences, tasks
from tests.support.files import snapshot
from tests.support.inputs import sentences, write_jsonl
from tests.support.matrix import IS_FULL, in_full_matrix
from tests.support.sweeps import Sweeps

slow = pytest.mark.slow
in_matrix = pytest.mark.skipif(not IS_FULL, reason="runs with FULL_MATRIX=1")


@pytest.fixture
def sweep(space, monkeypatch):
    space.write(phases=[{"steps": 3, "seq_len": 32}], report={"sample_tokens": 0, "tensorboard": False})
    return Sweeps(space, monkeypatch)


def column(result, key):
    return [run[key] for run in result["runs"]]


def test_each_run_is_an_ordinary_one_and_only_new_values_are_trained(space, sweep):
    first = sweep("lr=1e-3,0.001", "seed=1")
    assert "lr=0.001 is the same run as lr=1e-3" in first["text"] and sweep.launched == ["lr=1e-3"]
    before = snapshot("out-sweep/lr=1e-3")

    result = sweep("seed=2,1", "lr=0.001")
    assert sweep.launched == ["seed=2"] and snapshot("out-sweep/lr=1e-3") == before
    losses = column(result, "eval_loss")
    assert (
        losses == sorted(losses) == [space.column("eval_loss", path)[-1] for path in column(result, "output")]
    )
    assert column(result, "rank") == [1, 2] and result["comparable"] and result["state"] == "finished"
    (mean,) = result["means"]
    assert mean["mean"] == pytest.approx(statistics.mean(losses))
    assert mean["deviation"] == pytest.approx(statistics.stdev(losses))
    page = Path(result["report"]).read_text(encoding="utf-8")
    assert all(f"{loss:.4f}" in page and f"{loss:.4f}" in result["text"] for loss in (*losses, mean["mean"]))

    assert "is a sweep" in space.lehr("report", "out-sweep", expect=2).err

    space.train(*result["runs"][0]["overrides"])
    space.assert_same_run("out", result["runs"][0]["output"])


def test_every_combination_is_checked_before_any_trains(space, sweep):
    assert "With lr=fast: command line: lr: expected a number" in sweep.refusal("lr=1e-3,fast")
    assert "With model.heads=5: " in sweep.refusal("model.heads=4,5")
    assert "With optimizer=absent: " in sweep.refusal("optimizer=adamw,absent")
    assert "lost.txt does not exist" in sweep.refusal("sources.data=data.jsonl,lost.txt")
    assert "leave out the brackets" in sweep.refusal("lr=[1e-3,2e-3]")
    assert column(sweep("seed=0,1", "--check"), "values") == [{"seed": "0"}, {"seed": "1"}]
    assert not Path("out-sweep").exists()
    assert "is not empty and not a sweep" in sweep.refusal("seed=0,1", "output=.")
    assert "Choose another folder" in sweep.refusal("seed=0,1", "--output", "data.jsonl")


@slow
@in_matrix
def test_a_stopped_sweep_goes_on_to_the_same_runs(space, sweep):
    stopped = sweep("lr=1e-3,3e-3", "eval.every=1", "--stop-after", 2)
    assert column(stopped, "state") == ["stopped"] * 2 and column(stopped, "rank") == [None] * 2
    assert column(stopped, "eval_loss") == sorted(column(stopped, "eval_loss"))
    sweep("lr=1e-3,3e-3", "eval.every=1", "--stop-after", 2)
    assert sweep.launched == []
    assert sweep("lr=1e-3,3e-3", "eval.every=1")["state"] == "finished"
    assert "Resuming after step 2" in Path("out-sweep/logs/lr=3e-3.log").read_text()
    space.train("lr=3e-3", "eval.every=1")
    space.assert_same_run("out", "out-sweep/lr=3e-3")


@slow
def test_an_edit_never_passes_for_the_run_that_was_trained(space, sweep):
    sweep("seed=0,1", "output=here")
    before = snapshot("here/seed=0")
    for edit in ("model.layers=3", "phases.0.steps=5", "lr=2e-3", "skip_steps=3"):
        message = sweep.refusal("seed=0,1", edit, "output=here")
        assert edit.partition("=")[0] in message and "has been trained the earlier way" in message
    result = sweep("seed=0,1,2", "eval.tokens=64", "output=here")
    assert sweep.launched == ["seed=2"] and result["differences"] == ["amount of held-out data"]
    assert result["means"][0]["mean"] is None
    assert snapshot("here/seed=0") == before
    assert "is a run and not a sweep" in sweep.refusal("seed=0,1", "output=here/seed=0")

    Path("here").rename("moved")
    assert sweep("seed=0,1", "output=moved")["state"] == "finished" and sweep.launched == []
    index = json.loads(Path("moved/sweep.json").read_text())
    index["runs"]["../outside"] = index["runs"].pop("seed=0")
    Path("moved/sweep.json").write_text(json.dumps(index))
    assert "is not as lehr wrote it" in sweep.refusal("seed=0,1", "output=moved")


@slow
def test_runs_that_diverge_come_last_and_are_not_trained_again(sweep):
    words = ("--try", "lr=1e3,1e9,1e-3", "--try", "z_loss=1e38")
    result = sweep(*words)
    assert column(result, "state") == ["finished", "diverged", "diverged", "diverged"]
    assert column(result, "rank") == [1, None, None, None] and result["state"] == "finished"
    reasons = {run["overrides"][0]: run["reason"] for run in result["runs"]}
    assert "`lr` is 1000" in reasons["lr=1e3"] and reasons["z_loss=1e38"].startswith("Giving up")
    assert sweep(*words)["runs"] == result["runs"] and sweep.launched == []
    assert sweep("lr=1e3,1e9", expect=1)["state"] == "failed"
    sweep(*words, "guard.patience=2")  # other settings might end otherwise
    assert sorted(sweep.launched) == ["lr=1e9", "z_loss=1e38"]


BREAKING = """
import os
import torch

class Frail(torch.optim.SGD):
    def step(self, closure=None):
        self.calls = getattr(self, "calls", 0) + 1
        if self.calls > 5 and os.path.exists("broken"):  # past its trial
            raise OSError("<b>no luck</b>")
        return super().step(closure)
"""


@slow
def test_a_run_that_fails_stops_no_other_and_is_tried_again(sweep):
    Path("plugin.py").write_text(BREAKING)
    Path("broken").touch()
    words = ("optimizer=frail,adamw", "seed=0,1", "phases.0.steps=6", "--plugin", "plugin.py")
    result = sweep(*words, expect=1)
    assert column(result, "state") == ["finished", "finished", "failed", "failed"]
    assert "<b>no luck</b>" in result["runs"][-1]["reason"] and "<b>no luck</b>" in result["text"]
    assert [(each["scored"], each["mean"] is None) for each in result["means"]] == [(2, False), (0, True)]
    page = Path(result["report"]).read_text(encoding="utf-8")
    assert "&lt;b&gt;no luck" in page and "<b>no luck" not in page
    Path("broken").unlink()
    assert column(sweep(*words), "rank") == [1, 2, 3, 4]
    assert sweep.launched == ["optimizer=frail+seed=0", "optimizer=frail+seed=1"]


@slow
def test_without_evaluation_the_training_loss_ranks(space, sweep):
    result = sweep("lr=1e-4,1e-2", "eval=off")
    assert result["ranked_by"] == "loss" and column(result, "eval_loss") == [None, None]
    last = [space.column("loss", path)[-1] for path in column(result, "output")]
    assert column(result, "score") == last == sorted(last) and "Nothing is held out" in result["text"]
    mixed = sweep("eval.enabled=off,on", "output=mixed")
    assert column(mixed, "rank") == [1, None] and "have no held-out loss" in mixed["text"]


@pytest.mark.parametrize(
    ("words", "differences"),
    [
        (["phases.0.seq_len=16,32"], ["seq_len"]),
        pytest.param(["tokenizer=bytes,{train: 300}"], ["tokenizer"], marks=slow),
        in_full_matrix(["sources.data=data.jsonl,other.jsonl"], ["data"]),
        in_full_matrix(["eval.holdout=5%,10%"], ["data"]),
        in_full_matrix(["sources.b=other.jsonl", "phases.0.mix={data: 1, b: 1},{data: 3, b: 1}"], ["mix"]),
        in_full_matrix(
            ["sources.data=data.jsonl,other.jsonl", "eval={sources: {a: data.jsonl}, tokens: 64}"], []
        ),
        in_full_matrix(["z_loss=0.1,0.2", "tokens_per_step=64,128"], []),
    ],
)
def test_losses_that_are_not_comparable_are_said_to_be_so(sweep, words, differences):
    write_jsonl("other.jsonl", sentences(400, 1))
    result = sweep(*words, "phases.0.steps=1")
    assert result["differences"] == differences and result["comparable"] == (not differences)
    assert len(set(column(result, "group"))) == 1 + len(differences)
    for text in (result["text"], Path(result["report"]).read_text(encoding="utf-8")):
        assert ("not comparable" in text) == bool(differences)
    assert ("Best run" in result["text"]) == (not differences)


@slow
def test_a_preference_s_loss_depends_on_its_objective(space, sweep):
    preferences.write_run(space, steps=1)
    result = sweep("phases.0.objective.beta=0.1,0.5")
    assert result["differences"] == ["objective"] and None not in column(result, "eval_accuracy")


@pytest.mark.parametrize(
    ("evaluation", "figure"),
    [
        pytest.param({"answers": {"a": "tasks.jsonl"}}, "eval_reward", marks=slow),
        in_full_matrix(False, "reward"),
    ],
)
def test_a_higher_reward_ranks_first(space, sweep, evaluation, figure):
    Path("plugin.py").write_text("def size(prompt, answer, record):\n    return sum(map(ord, answer))\n")
    objective = tasks.GRPO | {"reward": "size"}
    phases = [{"steps": 1, "samples_per_step": 2}]
    tasks.write_run(
        space, objective=objective, phases=phases, eval=evaluation, guard={"isolate_rewards": False}
    )
    result = sweep("seed=0,1,2", "init=0.5", "--plugin", "plugin.py")
    scores = column(result, "score")
    assert result["ranked_by"] == figure and scores == sorted(scores, reverse=True) and scores[0] > scores[-1]


@slow
@in_matrix
def test_a_time_limit_spans_the_sweep(sweep, monkeypatch):
    monkeypatch.setattr("lehr.cli.jobs.launch_time", lambda: 0.0)  # long ago; the first run has its own clock
    result = sweep("seed=0,1", "time_limit=30d", expect=75)
    assert column(result, "state") == ["finished", "waiting"] and result["interrupted_by"] == "time_limit"
    assert sweep("seed=0,1", "time_limit=31d")["state"] == "finished" and sweep.launched == ["seed=1"]


@slow
@in_matrix
def test_a_report_has_all_runs_and_draws_the_best(sweep, monkeypatch):
    monkeypatch.setattr("lehr.cli.report.MAX_RUNS", 2)
    result = sweep("lr=1e-4,1e-3,1e-2")
    ranking, _, rest = Path(result["report"]).read_text(encoding="utf-8").partition("<h2>Runs</h2>")
    names = [Path(path).name for path in column(result, "output")]
    assert all(name in ranking for name in names) and "the best 2 runs" in ranking
    assert [name in rest for name in names] == [True, True, False]


@slow
def test_a_diverged_run_does_not_flatten_the_others_curves(sweep):
    def ticks(*words):
        page = Path(sweep(*words)["report"]).read_text(encoding="utf-8")
        chart = page.partition("<figcaption>Training loss")[2].partition("<g ")[0]
        return [line for line in chart.splitlines() if 'class="grid"' in line]

    assert ticks("lr=1e-3,1e3") == ticks("lr=1e-3") != []
