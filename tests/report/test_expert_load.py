"""The load on the experts in the metrics and the report, and the notice of a collapse."""

import json
from pathlib import Path

import pytest
import torch

from lehr.history.collapse import CollapseWatch
from lehr.report import load
from lehr.report.trackers import scalars
from tests.support.models import TINY

MIXTURE = TINY | {"experts": 8, "active_experts": 2, "expert_size": 8}
EVEN = [32] * 8
MOST_IDLE = [64] * 4 + [0] * 4
ALL_BUT_TWO_IDLE = [128, 127, 1] + [0] * 5


def report(space):
    return Path(space.json("report", "out")["output"]).read_text(encoding="utf-8")


def test_the_figures_are_those_of_the_worst_layer_and_of_all_experts():
    line = load.figures({1: EVEN, 3: [9, 30, 1, 40]}, step=1, ends_phase=False)
    assert scalars(line) == {"expert_load_max": 2.0, "expert_idle_share": 1 / 12}
    assert load.loads_in(json.loads(json.dumps(line))) == {1: EVEN, 3: [9, 30, 1, 40]}


@pytest.mark.parametrize("found", [0.5, {"a": [1]}, {"0": [0, 0]}, {"0": [1, None]}, {"0": [2, -2]}])
def test_what_is_no_load_is_passed_over(found):
    assert load.loads_in({"expert_loads": found}) == {}


def test_many_experts_keep_the_metrics_and_the_page_small(space):
    loads = {layer: [1 + 500 * (expert == 77) for expert in range(256)] for layer in range(60)}
    steps = range(1, 481)
    kept = [step for step in steps[::-60] if "expert_loads" in load.figures(loads, step, ends_phase=False)]
    assert kept == [480, 240]
    Path("out").mkdir()
    line = {"step": 7} | load.figures(loads, 7, ends_phase=True)
    Path("out/metrics.jsonl").write_text(json.dumps(line) + "\n")
    html = report(space)
    assert len(html) < 150_000 and "2048 of its 15360 experts" in html
    assert html.count('class="s6" title="expert 77: ') == 32


@pytest.mark.parametrize(
    ("setting", "counts", "steps"),
    [
        ("seed=0", ALL_BUT_TWO_IDLE, 100),
        ("seed=0", MOST_IDLE, 500),
        ("model.balance_rate=0", ALL_BUT_TWO_IDLE, 10),
        ("freeze=['*.router']", MOST_IDLE, 50),
        ("seed=0", [2, 2, 0, 0, 0, 0, 0, 0], None),  # too few tokens to tell
        ("model.active_experts=8", EVEN, None),
    ],
)
def test_a_collapse_must_last_beyond_the_warmup(space, setting, counts, steps):
    space.write(model=MIXTURE, lr={"warmup": 20}, phases=[{"steps": 600, "seq_len": 32}])
    job = space.trainer(setting).job
    watch = CollapseWatch(job.run, job.spec)
    told = []
    for step in range(1, 600):
        watch.see({"step": step} | load.figures({0: EVEN, 1: counts}, step, ends_phase=False))
        if watch.notice:
            told.append(step - 20)
    assert min(told, default=None) == steps
    watch.see({"step": 600} | load.figures({0: EVEN, 1: EVEN}, 600, ends_phase=False))
    assert watch.notice is None


@pytest.mark.slow
def test_a_collapse_is_told_once_and_stands_in_the_report(space, caplog):
    space.write(model=MIXTURE, eval="off", freeze=["*.router"], phases=[{"steps": 16, "seq_len": 32}])
    trainer = space.trainer()
    trainer.model.blocks[1].ffn.router.weight.zero_()  # equal scores, of which the first two win
    trainer.train(stop_after=14)
    assert space.column("expert_loads")[-1]["1"] == [128, 128, 0, 0, 0, 0, 0, 0]
    assert caplog.text.count("collapsed in layer 1 since") == 1 and "`freeze`" in caplog.text
    assert space.train().err.count("collapsed in layer 1 since") == 1
    html = report(space)
    assert "collapsed in layer 1" in html and "Share of idle experts" in html
    assert html.count('<i class="s0" title') >= 6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("balance", "key", "strength"), [("bias", "balance_rate", 0.01), ("loss", "balance_weight", 0.3)]
)
def test_either_balance_evens_the_load_and_brings_no_notice(space, balance, key, strength):
    space.write(model=MIXTURE | {"balance": balance}, eval="off", phases=[{"steps": 80, "seq_len": 32}])
    assert "collapsed" not in space.train(f"model.{key}={strength}").err
    space.train("output=without", f"model.{key}=0")
    balanced, without = (
        torch.tensor(space.column("expert_load_max", run)[-20:]) for run in ("out", "without")
    )
    assert balanced.mean() < 0.8 * without.mean()
