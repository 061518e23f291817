"""The data decides an open objective, a phase of feedback has a rate of its own, and misfits are refused."""

from pathlib import Path

import pytest
import yaml

import lehr
from tests.support.files import REPOSITORY
from tests.support.inputs import sentences, write_jsonl
from tests.support.models import TINY
from tests.support.preferences import labelled, pairs
from tests.support.tasks import sums

SOURCES = {
    "text": "data.jsonl",
    "chats": "chats.jsonl",
    "pairs": "pairs.jsonl",
    "labelled": "labelled.jsonl",
    "tasks": {"path": "tasks.jsonl", "kind": "tasks"},
}


@pytest.fixture(autouse=True)
def data(space):
    write_jsonl("chats.jsonl", [{"prompt": text[:20], "completion": "7"} for text in sentences(60)])
    write_jsonl("pairs.jsonl", pairs(60))
    write_jsonl("labelled.jsonl", labelled(60))
    write_jsonl("tasks.jsonl", sums(60))


def write(space, *names, **settings):
    """A phase for each source."""
    phases = [{"sources": [name], "steps": 4, "seq_len": 128} for name in names]
    space.write(**{"sources": {name: SOURCES[name] for name in names}, "phases": phases} | settings)


def test_the_data_decides_and_feedback_begins_once_imitation_has_cooled_down(space):
    write(space, "text")
    alone = space.trainer().plan
    write(space, "text", "pairs", "labelled", "tasks")
    job = space.trainer().job
    assert list(job.setup.methods.values()) == ["next_token", "dpo", "kto", "grpo"]
    assert [phase.samples_per_step for phase in job.plan.phases] == [None, 16, 32, 16]
    assert job.chosen == ["samples_per_step", "lr"]
    assert [job.plan.rate(step) for step in range(1, 5)] == [alone.rate(step) for step in range(1, 5)]
    first, *others = (phase.schedule.peak for phase in job.plan.phases)
    assert others == pytest.approx([0.05 * first, 0.05 * first, 0.15 * first], rel=0.05)


def test_a_rate_that_feedback_would_share_with_imitation_is_kept_and_named(space):
    write(space, "text", "pairs", lr=3e-3)
    assert "`phases.1.lr`" in space.lehr("plan", "run.yaml").err
    assert space.trainer().plan.phases[1].schedule.peak == 3e-3


@pytest.mark.slow
def test_a_phase_of_preferences_can_follow_a_finished_run(space):
    write(space, "chats", eval="off", micro_batch=2)
    space.train()
    write(space, "chats", "pairs", eval="off", micro_batch=2)
    space.train("--stop-after", 6)
    assert "Edits" not in space.train().err
    space.train("output=unbroken")
    space.assert_same_run("out", "unbroken")


@pytest.mark.parametrize(
    ("names", "override", "message"),
    [
        (["text"], "objective=dpo", "`dpo` learns from pairs"),
        (["tasks"], "sources.tasks.kind=", "set `objective: grpo`"),
        (["labelled"], "objective=orpo", "or the objective `kto`"),
        (["text", "pairs"], "phases.1.sources=", "Give this phase `sources: [pairs]`"),
        (["pairs"], "phases.0.tokens_per_step=256", "Use `samples_per_step`"),
        (["pairs"], "objective={name: dpo, group: 4}", "has no effect on `dpo`"),
        (["pairs"], "objective={name: dpo, options: {beta: 1}}", "use the keys of lehr's own: `beta`"),
    ],
)
def test_what_does_not_fit_the_objective_is_refused(space, names, override, message):
    write(space, *names)
    assert message in space.refusal(override)


def test_a_plugin_keeps_the_name_of_an_objective_that_lehr_has_taken_up(space):
    def doubled(forward):
        return lehr.Loss(2 * forward.cross_entropy().total)

    space.train("output=usual", "--stop-after", 1)
    lehr.Trainer(lehr.load_run("run.yaml", "objective=dpo"), plugins={"dpo": doubled}).train(stop_after=1)
    assert space.column("loss") == pytest.approx([2 * space.column("loss", "usual")[0]])
    assert "began with a plugin's `dpo`" in space.refusal("objective=dpo")


@pytest.mark.slow
def test_the_recipe_with_four_phases_resumes_in_and_between_them(space):
    recipe = yaml.safe_load((REPOSITORY / "recipes/four-phases.yaml").read_text(encoding="utf-8"))
    recipe |= {"model": TINY, "tokenizer": {"train": 300}, "tokens_per_step": 256, "precision": "fp32"}
    recipe["sources"] = {name: SOURCES[name] for name in recipe["sources"]}
    for phase in recipe["phases"]:
        phase |= {"tokens": None, "steps": 2, "seq_len": 128}
    recipe["phases"][-1]["objective"] |= {"max_tokens": 8, "reward": {"name": "pattern", "pattern": "e"}}
    Path("run.yaml").write_text(yaml.safe_dump(recipe, sort_keys=False), encoding="utf-8")
    space.train("output=unbroken")
    for step in range(1, 9):
        space.train("output=out", "--stop-after", step)
    space.assert_same_run("out", "unbroken")
    assert all(space.column("grad_norm"))
    assert [margin is not None for margin in space.column("margin")] == [False] * 4 + [True] * 2 + [False] * 2
    assert space.column("reward")[-1] > 0
