"""Pairs and labelled answers: from files, through templates and stores, to the rows of steps."""

import json
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import lehr
from lehr import Refusal
from lehr.corpus.held_out_preferences import held_out_preferences
from lehr.data import build
from lehr.data.batch import DataRank
from lehr.data.kinds import text
from lehr.planning.preference_work import relative_work
from lehr.resolve.inputs import Inputs
from lehr.resolve.resolver import resolve
from lehr.values import IGNORED
from tests.support.chats import TEMPLATES, chat, write_base, write_tokenizer
from tests.support.inputs import sentences, write_jsonl


def pairs(count, first=0):
    numbers = range(first, first + count)
    return [{"prompt": f"{n}?", "chosen": f"{n}!", "rejected": "no" * (1 + n % 9)} for n in numbers]


def labelled(count):
    return [{"prompt": f"{n // 4}?", "completion": f"{n}", "label": n % 4 == 0} for n in range(count)]


@pytest.fixture
def job_of(space):
    def job_of(records=None, seq_len=64, given=None, **settings):
        if records:
            write_jsonl("a.jsonl", records)
        usual = {
            "sources": {"a": "a.jsonl"},
            "phases": [{"epochs": 1, "seq_len": seq_len}],
            "tokens_per_step": None,
            "samples_per_step": 4,
            "chat": "bare",
            "eval": "off",
        }
        space.write(**usual | settings)
        return resolve(lehr.load_run("run.yaml"), Inputs(purpose="read", sources=given or {}))

    return job_of


def texts_of(batch, tokenizer):
    """Each row's prompt and answer."""
    rows = []
    for ids, labels in zip(batch.input_ids, batch.labels, strict=True):
        places = np.flatnonzero(labels != IGNORED)
        assert (labels[places[:-1]] == ids[places[1:]]).all()
        rows.append(
            (tokenizer.decode(ids[: places[0] + 1].tolist()), tokenizer.decode(labels[places].tolist()))
        )
    return rows


def steps_of(job):
    batches = job.batches()
    return [batches.fetch(step) for step in range(1, job.plan.steps + 1)]


def held_out_of(job):
    [held_out] = held_out_preferences(job.corpus, job.run, job.plan.phases[0], "kto").values()
    return held_out.samples


def rows_of(job):
    return [row for batch in steps_of(job) for row in texts_of(batch, job.tokenizer)]


def test_a_pair_is_two_rows_and_each_epoch_has_every_pair_once(job_of):
    records = pairs(10)
    job = job_of(records, phases=[{"epochs": 2}], isolate_documents=True)
    assert (job.run.sources["a"].kind, job.run.method_of(job.run.phases[0])) == ("pairs", "dpo")
    steps = steps_of(job)
    assert [len(batch.labels) for batch in steps] == [8, 8, 4] * 2
    for step, batch in enumerate(steps, 1):
        own = [records[number - 1] for number in batch.given["sample"][::2]]
        expected = [(each["prompt"], each[key] + "<|eos|>") for each in own for key in ("chosen", "rejected")]
        assert texts_of(batch, job.tokenizer) == expected
        assert batch.given["desirable"].tolist() == [1, 0] * len(own)
        longest = batch.real.sum(1).max()
        assert batch.starts is None
        assert batch.labels.shape[1] == (16 if longest <= 16 else 32)
        assert job.batches().tokens(step) == batch.real.sum() == sum(len(p + a) - 7 for p, a in expected)
        again = job.corpus.training["a"].training.batch(batch.given["sample"][::2], 128)
        assert (again.labels == batch.labels).all()
    first, second = (
        np.concatenate([each.given["sample"][::2] for each in half]) for half in (steps[:3], steps[3:])
    )
    assert sorted(first) == sorted(second) == list(range(1, 11))
    assert first.tolist() != second.tolist()


def test_ranks_get_whole_pairs_of_a_mix_at_one_width(job_of):
    write_jsonl("b.jsonl", pairs(6, first=100))
    job = job_of(pairs(3), sources={"b": "b.jsonl", "a": "a.jsonl"}, samples_per_step=3)
    found = Counter()
    for step, whole in enumerate(steps_of(job), 1):
        shares = [job.batches(DataRank(rank, 2, together=2)).fetch(step) for rank in range(2)]
        for name, values in whole.given.items():
            assert shares[0].given[name].tolist() == values[[0, 1, 4, 5]].tolist()
            assert shares[1].given[name].tolist() == [*values[2:4], 0, 0]
        assert (shares[1].labels[:2] == whole.labels[2:4]).all()
        prompts = (int(prompt[:-1]) for prompt, _ in texts_of(whole, job.tokenizer))
        found.update(zip(prompts, whole.given["source"].tolist(), strict=True))
    assert found == {(n, int(n < 100)): 2 for n in (0, 1, 2, *range(100, 106))}
    assert job.plan.phases[0].micro_batches(job.run.mesh, most_rows=1) == (3, 2)


def test_all_answers_to_a_prompt_are_held_out_together(job_of):
    records = [record | {"id": number} for number, record in enumerate(labelled(120))]
    job = job_of(records, eval={"holdout": "20%"})
    assert job.run.method_of(job.run.phases[0]) == "kto"
    held_out = held_out_of(job)
    numbers = held_out.numbers(64)
    batch = held_out.batch(numbers, 64)
    assert batch.given["desirable"].tolist() == [records[number - 1]["label"] for number in numbers]
    held = Counter(prompt for prompt, _ in texts_of(batch, job.tokenizer))
    trained = Counter(prompt for prompt, _ in rows_of(job))
    assert held
    assert held.keys().isdisjoint(trained)
    assert held + trained == {f"{n}?": 4 for n in range(30)}


def test_a_validation_split_and_a_programs_records_are_read_like_a_file(job_of):
    expected = rows_of(job_of(pairs(6)))
    assert rows_of(job_of(sources={"a": {"python": True}}, given={"a": pairs(6)})) == expected
    Path("set").mkdir()
    write_jsonl("set/train.jsonl", pairs(6))
    write_jsonl("set/validation.jsonl", pairs(2, first=50))
    with_split = job_of(sources={"a": "set"}, eval={})
    assert rows_of(with_split) == expected
    for job in (with_split, job_of(eval={"sources": {"v": "set/validation.jsonl"}})):
        held_out = held_out_of(job)
        batch = held_out.batch(held_out.numbers(64), 64)
        assert [prompt for prompt, _ in texts_of(batch, job.tokenizer)] == ["50?", "50?", "51?", "51?"]


def test_labels_of_one_kind_are_said_and_a_file_for_each_is_kto(job_of, caplog):
    good, bad = ([each for each in labelled(8) if each["label"] == wanted] for wanted in (True, False))
    assert job_of(good).run.sources["a"].kind == "samples"
    assert "no label marks an answer as bad, so all are imitated" in caplog.text
    assert job_of(objective="kto").run.sources["a"].kind == "labelled"
    assert "all its answers are labelled desirable" in caplog.text
    write_jsonl("b.jsonl", bad)
    assert len(rows_of(job_of(sources={"a": {"path": ["a.jsonl", "b.jsonl"]}}))) == 8


QUESTION = "<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("record", "expected", "notice"),
    [
        ({"prompt": "Why?", "chosen": "So.", "rejected": ""}, (QUESTION, "So.<|im_end|>\n"), "is empty"),
        (
            {"prompt": QUESTION, "chosen": "So.<|im_end|>\n", "rejected": "No."},
            (QUESTION, "So.<|im_end|>\n"),
            "in the chat template's form already",
        ),
        (
            {"chosen": "It is blue.", "rejected": "It is black."},
            ("It is", " blue.<|eos|>"),
            "without the chat",
        ),
    ],
)
def test_plain_strings_get_the_template_once_if_they_are_turns(job_of, caplog, record, expected, notice):
    chosen, rejected = rows_of(job_of([record], chat="chatml"))
    assert chosen == expected
    assert rejected[0] == expected[0]
    assert rejected[1].rstrip().endswith("|>")
    assert notice in caplog.text


OVERLONG = {
    "fits": {"prompt": "p" * 30, "chosen": "Aa", "rejected": "Bb"},
    "long prompt": {"prompt": "<" + "p" * 50 + ">", "chosen": "Aa", "rejected": "Bbbb"},
    "long answer": {"prompt": "q?", "chosen": "A" * 50, "rejected": "Bb"},
    "differs late": {"prompt": "r?", "chosen": "a" * 50 + "A", "rejected": "a" * 50 + "B"},
    "same": {"prompt": "s?", "chosen": "a", "rejected": "a"},
}


@pytest.mark.parametrize(
    ("rule", "kept", "outcome"),
    [
        ("truncate", [1, 2, 3], "1 are dropped, and 2 are cut, 1 of them within an answer"),
        ("proportional", [1, 2, 3], "1 are dropped, and 2 are cut, 1 of them within an answer"),
        ("end", [1, 3], "2 are dropped, and 1 are cut"),
        ("drop", [1], "3 are dropped"),
    ],
)
def test_overlong_pairs_keep_both_answers_or_are_counted_out(job_of, caplog, rule, kept, outcome):
    job = job_of(list(OVERLONG.values()), seq_len=32, chat={"template": "bare", "overlong": rule})
    assert "3 of 4 samples are longer than seq_len 32 (up to 56 tokens, at " in caplog.text
    assert f"a.jsonl:2): {outcome}" in caplog.text
    assert "are left out: 1." in caplog.text
    [batch] = steps_of(job)
    assert sorted(batch.given["sample"][::2]) == kept
    assert job.batches().tokens(1) == batch.real.sum()
    rows = texts_of(batch, job.tokenizer)
    for number, chosen, rejected in zip(batch.given["sample"][::2], rows[::2], rows[1::2], strict=True):
        assert chosen[0] == rejected[0]
        assert (chosen[1][0], rejected[1][0]) == ("A", "B")
        if number == 2:
            assert (chosen[1], rejected[1]) == ("Aa<|eos|>", "Bbbb<|eos|>")
            assert chosen[0][0] + chosen[0][-1] == ("<>" if rule == "truncate" else "<p")


def test_overlong_pairs_can_be_refused_and_an_open_seq_len_fits_them(job_of):
    records = [{"prompt": "p" * 150, "chosen": "A" * 70, "rejected": "B" * 70}]
    with pytest.raises(Refusal, match="Raise `seq_len`"):
        job_of(records, chat={"template": "bare", "overlong": "refuse"})
    assert job_of(seq_len=None).plan.phases[0].seq_len == 256


def test_an_interrupted_build_carries_on_to_the_same_rows(job_of, monkeypatch):
    expected = rows_of(job_of(pairs(20), cache="whole"))
    monkeypatch.setattr(build, "BATCH_PIECES", 3)
    monkeypatch.setattr(build, "COMMIT_SECONDS", 0)
    render = build.render_answers
    lines = []

    def interrupted(chat, record):
        lines.append(record.line)
        if lines == list(range(1, 18)):
            raise KeyboardInterrupt
        return render(chat, record)

    monkeypatch.setattr(build, "render_answers", interrupted)
    with pytest.raises(KeyboardInterrupt):
        job_of(cache="cut")
    assert rows_of(job_of(cache="cut")) == expected
    assert lines[17] > 1


def test_the_commands_show_pairs(space, job_of, monkeypatch):
    job_of(pairs(8), seq_len=1024)
    monkeypatch.setattr(text, "EXACT_BELOW_BYTES", 1)
    assert "only guesses" in space.lehr("plan", "run.yaml", "cache=empty", "phases.0.seq_len=16").err
    plan = space.json("plan", "run.yaml")
    assert plan["sources"]["a"]["samples"]["packing"][0]["rows"] == 16
    assert "16 x 1024" in space.lehr("prepare", "run.yaml").out
    shown = space.lehr("batch", "run.yaml", "--step", 1, "sources.a.shuffle=false").out
    assert "row 3: a, chosen, 3 of 4 targets" in shown
    assert "a.jsonl:2\n⟦1?⟧nono<|eos|>\n" in shown


@pytest.mark.slow
def test_a_saved_model_is_scored_on_the_better_answers(space):
    write_base()
    write_jsonl("a.jsonl", pairs(4))
    write_jsonl("b.jsonl", [{"prompt": each["prompt"], "completion": each["chosen"]} for each in pairs(4)])
    on_pairs, on_samples = (space.json("eval", "base", "--data", name) for name in ("a.jsonl", "b.jsonl"))
    assert on_pairs["loss"] == pytest.approx(on_samples["loss"], abs=1e-5)
    write_jsonl("c.jsonl", labelled(4)[1:])
    assert "no chosen or desirable answer" in space.lehr("eval", "base", "--data", "c.jsonl", expect=2).err


def test_the_time_of_a_plan_follows_the_real_tokens(job_of):
    job = job_of(pairs(8), seq_len=128, objective="simpo")
    tokens = sum(batch.real.sum() for batch in steps_of(job))
    assert relative_work(job.run, job.plan, job.corpus.training) == {
        "main": pytest.approx(tokens / (16 * 128))
    }
    job = job_of(seq_len=128)
    assert relative_work(job.run, job.plan, job.corpus.training) == {
        "main": pytest.approx(tokens / (12 * 128))
    }


@pytest.mark.slow
@pytest.mark.parametrize("template", ["chatml", "llama3", "qwen3", "bare"])
def test_ids_equal_trls(job_of, template):
    trl = pytest.importorskip("trl", reason="TRL is the oracle")
    import datasets
    import transformers

    def turns(*texts):
        return chat(*texts)["messages"]

    texts = [*sentences(6), " two  spaces ", "\nline", "", "<think>a</think>b"]
    records = []
    for question, good, bad in zip(texts[:6], texts[4:], reversed(texts), strict=False):
        whole = [turns("Hi", "Hello", question, answer) for answer in (good, bad)]
        conversational = {"prompt": whole[0][:3], "chosen": whole[0][3:], "rejected": whole[1][3:]}
        standard = {"prompt": question + " ", "chosen": good, "rejected": bad}
        records.append(standard if template == "bare" else conversational)
    write_tokenizer("tokens", TEMPLATES.get(template))
    definition = json.loads(Path("tokens/tokenizer.json").read_text(encoding="utf-8"))
    vocabulary = definition["model"]["vocab"]
    for merge in ("ĊĊ", "Ġt", "Ġa", "Ġs"):  # which join the end of a prompt to its answer
        vocabulary[merge] = vocabulary.pop(chr(0x100 + len(definition["model"]["merges"])))
        definition["model"]["merges"].append(list(merge))
    Path("tokens/tokenizer.json").write_text(json.dumps(definition), encoding="utf-8")

    job = job_of(records, seq_len=512, tokenizer="tokens", chat="bare" if template == "bare" else None)
    ours = job.corpus.training["a"].training
    tokenizer = transformers.AutoTokenizer.from_pretrained("tokens")
    theirs = trl.DPOTrainer._prepare_dataset(
        SimpleNamespace(_tokenizer=tokenizer),
        datasets.Dataset.from_list(records),
        tokenizer,
        SimpleNamespace(dataset_num_proc=None, max_length=None),
        "train",
    )
    assert len(ours) == len(theirs)
    for number, expected in enumerate(theirs, 1):
        sample = ours.sample(number, 512)
        found = [ids.tolist() for ids in (sample.prompt, *sample.answers)]
        assert found == [expected[f"{name}_ids"] for name in ("prompt", "chosen", "rejected")]
