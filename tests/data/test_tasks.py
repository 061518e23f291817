import csv
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import constants

from lehr import Refusal
from lehr.data.kinds import tasks as kind
from tests.support.fake_hub import FakeHub
from tests.support.inputs import write_jsonl
from tests.support.tasks import GRPO, job_of, sums, write_run


def tasks_of(job, name="data"):
    return list(job.corpus.training[name].training)


def texts_of(job):
    return [job.tokenizer.decode(task.ids) for task in tasks_of(job)]


def test_every_format_gives_the_same_tasks_with_their_whole_records(space):
    records = [record | {"level": "easy"} for record in sums(5)]
    write_run(space, records)
    Path("tasks.json").write_text(json.dumps(records, indent=1))
    pq.write_table(pa.Table.from_pylist(records), "tasks.parquet")
    with Path("tasks.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([["Prompt", "ANSWER", "level"], [], *(each.values() for each in records)])

    jobs = [job_of(f"sources.data=tasks.{suffix}") for suffix in ("jsonl", "json", "parquet", "csv")]
    for job in [*jobs, job_of(data=records)]:
        assert texts_of(job) == [record["prompt"] for record in records]
        for task, record in zip(tasks_of(job), records, strict=True):
            assert record.items() <= task.record.items()
    assert tasks_of(jobs[0])[2].record == records[2]
    assert tasks_of(jobs[0])[2].origin.endswith("tasks.jsonl:3")


@pytest.mark.slow
def test_tasks_on_a_hub_are_downloaded_once(space, monkeypatch):
    write_run(space, sources={"data": {"hub": "org/set"}})
    hub = FakeHub()
    hub.commit({"train.jsonl": Path("tasks.jsonl").read_bytes()})
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    try:
        jobs = [job_of(), job_of()]
    finally:
        hub.shutdown()
        hub.server_close()
    for job in jobs:
        assert sorted((task.record for task in tasks_of(job)), key=str) == sorted(sums(12), key=str)
    assert len(hub.downloads) == 1


def test_the_usual_names_and_mapped_ones(space):
    write_run(space, [{"question": "Two?", "answer": "#### 2"}, {"problem": "Three?", "solution": "3"}])
    assert texts_of(job_of()) == ["Two?", "Three?"]
    fields = {"prompt": "ask", "answer": "judge.truth"}
    write_run(space, [{"ask": "Two?", "judge": {"truth": 2}}], sources={"data": {"path": "tasks.jsonl"}})
    with pytest.raises(Refusal, match=r"tasks.jsonl:1: the record has no `prompt`.*`fields"):
        job_of()
    (task,) = tasks_of(job_of(*(f"sources.data.fields.{ours}={theirs}" for ours, theirs in fields.items())))
    assert (task.prompt, task.record["answer"], task.record["judge"]) == ("Two?", 2, {"truth": 2})


def test_a_text_is_a_users_turn_only_with_a_template(space):
    write_run(space, sums(1))
    assert texts_of(job_of()) == ["0+1="]
    assert texts_of(job_of("chat=chatml")) == ["<|im_start|>user\n0+1=<|im_end|>\n<|im_start|>assistant\n"]

    chat = [{"role": "system", "content": "Add."}, {"role": "user", "content": "1+1"}]
    write_run(space, [{"messages": [*chat, {"role": "assistant", "content": "2"}]}, *sums(1)])
    job = job_of("chat=human")
    assert texts_of(job) == ["Add.\n\nHuman: 1+1\n\nAssistant:", "Human: 0+1=\n\nAssistant:"]
    assert (tasks_of(job)[0].prompt, tasks_of(job)[0].record["answer"]) == ("1+1", "2")
    assert job_of().run.chat.template == "chatml"


def test_a_tokenizer_is_trained_on_prompts_and_answers(space):
    write_run(space, [{"prompt": "kiln?", "answer": "glass"}] * 3, tokenizer={"train": 300})
    job = job_of()
    assert [len(job.tokenizer.encode(word)) for word in ("kiln", "glass")] == [1, 1]
    assert texts_of(job) == ["kiln?"] * 3


def test_epochs_take_each_task_once_in_a_new_order_and_mixes_their_shares(space):
    write_run(space, sums(10))
    job = job_of()
    steps = job.corpus.step_tasks(job.plan)
    first, second = (
        [task.prompt for step in epoch for task in steps[step]] for epoch in ((1, 2, 3), (4, 5, 6))
    )
    assert sorted(first) == sorted(second) == sorted(record["prompt"] for record in sums(10))
    assert first != second

    write_jsonl("more.jsonl", sums(9, start=100))
    job = job_of("sources.more=more.jsonl", "phases.0.mix.data=1", "phases.0.mix.more=3")
    assert [task.source for task in job.corpus.step_tasks(job.plan)[5]] == ["data", "more", "more", "more"]


def test_a_source_that_is_imitated_too_holds_out_the_same_records(space):
    phases = [{"steps": 1, "seq_len": 32}, {"steps": 1, "objective": GRPO}]
    source = {"path": "tasks.jsonl", "fields": {"completion": "answer"}}
    write_run(
        space, sums(100), sources={"data": source}, objective=None, phases=phases, eval={"holdout": "10%"}
    )
    for job in (job_of(), job_of(data=sums(100))):
        assert [phase.mix.names for phase in job.plan.phases] == [["data"], ["data-tasks"]]
        samples, tasks = (data.held_out for data in job.corpus.training.values())
        lines = [[origin.line for origin in part.origins(range(len(part)))] for part in (samples, tasks)]
        assert lines[0] == lines[1] != []
        assert len(tasks_of(job, "data-tasks")) == 100 - len(tasks)
    write_run(space, objective=None, phases=phases)
    with pytest.raises(Refusal, match="completion: answer"):
        job_of()


def test_held_out_tasks_are_a_validation_split_or_the_evaluations_own(space):
    write_run(space, sources={"data": "set"}, eval=True)
    Path("set").mkdir()
    write_jsonl("set/train.jsonl", sums(12))
    write_jsonl("set/validation.jsonl", sums(3, start=50))
    for job, count in ((job_of(), 3), (job_of("eval.sources.data=tasks.jsonl"), 12)):
        assert len(tasks_of(job)) == 12
        assert len(job.corpus.held_out_tasks(job.run, job.plan.phases[0])["data"]) == count


def test_seq_len_fits_the_longest_prompt_and_what_is_longer_is_counted_out(space):
    write_run(space, [*sums(5), {"prompt": "x" * 20, "answer": "y"}])
    assert job_of().plan.phases[0].seq_len == 20 + GRPO["max_tokens"]
    result = space.lehr("plan", "run.yaml", "phases.0.seq_len=20", "--json")
    described = {"count": 6, "held_out": 0, "longest_prompt": 20, "chat_template": False, "overlong": 1}
    assert json.loads(result.out)["sources"]["data"]["tasks"] == described
    assert "1 of 6 prompts leave no room" in result.err
    assert "tasks.jsonl:6" in space.refusal("phases.0.seq_len=20", "chat.overlong=refuse")
    job = job_of("phases.0.seq_len=20")
    steps = job.corpus.step_tasks(job.plan)
    assert {len(task.ids) for step in range(1, 7) for task in steps[step]} == {4}


@pytest.mark.parametrize(
    ("record", "overrides", "words"),
    [
        ({"prompt": "a"}, (), "tasks.jsonl:31: for the reward `exact`, the record has no `answer`"),
        ({"prompt": "a", "answer": "few"}, ("objective.reward=number",), ":31: for the reward `number`"),
        ({"prompt": "a", "answer": "12,5"}, ("objective.reward=number",), ":31: .* not one number"),
        ({"prompt": "a", "pattern": "("}, ("objective.reward=pattern",), ":31: .* no regular expression"),
        ({"prompt": "", "answer": "1"}, (), ":31: the record has no prompt"),
        ({"prompt": "a", "answer": "1"}, ("objective.reward=exakt",), "Did you mean `exact`"),
    ],
)
def test_what_a_reward_cannot_score_is_refused_before_training(space, record, overrides, words):
    write_run(space, [*sums(30), record])
    with pytest.raises(Refusal, match=words):
        job_of(*overrides)


def test_the_limit_of_size_and_the_way_past_it(space, monkeypatch):
    monkeypatch.setattr(kind, "MAX_TASKS", 8)
    write_run(space, [{"answer": "no prompt"}, *sums(12)])
    with pytest.raises(Refusal, match=r"tasks.jsonl:10: .* limit of 8 tasks.*`first`"):
        job_of("sources.data.bad_records=skip")
    job = job_of("sources.data.bad_records=skip", "sources.data.first=8")
    assert len(tasks_of(job)) == 8
    assert job.corpus.training["data"].describe()["skipped_records"] == 1
