"""Runs with a teacher: what they compute, what they refuse, and what a resume asks of the teacher."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from lehr.kernels.divergence import Divergence, plain_divergence
from lehr.kernels.native import library
from lehr.model import Transformer
from lehr.saved import SavedModel
from lehr.training.feeds.table import open_feed
from lehr.values import IGNORED
from tests.support.inputs import BYTES, word_tokenizer, write_jsonl
from tests.support.models import HYBRID
from tests.support.ranks import assert_agree

BRIEF = {
    "tokens_per_step": 64,
    "phases": [{"name": "main", "steps": 3, "seq_len": 16}],
    "eval": "off",
    "report": {"sample_tokens": 0, "tensorboard": False},
}
DISTILL = {"name": "distill", "teacher": "teacher"}


def make_model(space, output, model, *overrides):
    """Its weights are large enough for its predictions to depend on the context."""
    space.write(**BRIEF, model=model, init=0.3, output=output)
    space.train("phases.0.steps=1", *overrides)


@pytest.fixture
def teacher(space, tmp_path_factory):
    """A hybrid with spare rows, in the folder `teacher`. It is trained once in a session."""
    kept = tmp_path_factory.getbasetemp() / "teacher-to-distil"
    if not kept.exists():
        make_model(space, "teacher", HYBRID | {"hidden_size": 48, "vocab_size": 320})
        shutil.move("teacher", kept)
    return shutil.copytree(kept, Path("teacher"))


def divergence_on(batch, trainer, teacher, kind):
    """From all logits."""
    ids = torch.from_numpy(batch.input_ids)
    starts = None if batch.starts is None else torch.from_numpy(batch.starts)
    models = (trainer.engine.model, SavedModel.open(str(teacher)).load("cpu"))
    with torch.no_grad():
        logits = [model.logits(model(ids, starts)) for model in models]
    return plain_divergence(*logits, kind)[torch.from_numpy(batch.labels) != IGNORED].mean().item()


def test_the_loss_is_the_divergence_on_isolated_documents_and_evaluation_the_cross_entropy(space, teacher):
    objective = DISTILL | {"temperature": 2, "cross_entropy": 0.25, "divergence": "reverse"}
    settings = {
        "objective": objective,
        "isolate_documents": True,
        "eval": {"sources": {"held": "data.jsonl"}},
    }
    space.write(**BRIEF | settings, tokenizer=None, micro_batch=3)
    trainer = space.trainer("eval.tokens=64")
    assert trainer.job.spec.vocab_size == 257  # it has taken the teacher's tokenizer
    expected = divergence_on(
        trainer.job.batches()[1], trainer, teacher, Divergence(reverse=True, temperature=2)
    )
    trainer.train()
    first, *_, last = space.metrics()
    assert first["divergence"] == pytest.approx(expected, rel=1e-5)
    assert first["loss"] == pytest.approx(0.75 * expected + 0.25 * first["cross_entropy"], rel=1e-5)
    scored = space.json("eval", "out", "--data", "data.jsonl", "--seq-len", 16, "--tokens", 64)
    assert last["eval_loss"] == pytest.approx(scored["loss"], rel=1e-5)


def test_a_resume_takes_a_moved_teacher_and_no_other_and_a_finished_run_needs_none(space, teacher):
    space.write(**BRIEF, objective=DISTILL, tokenizer=None)
    space.train("output=whole")
    space.trainer().train(stop_after=1)
    teacher.rename("moved")
    assert "does not exist" in space.refusal()
    space.train("objective=next_token", "objective.teacher=", "output=teacher", "tokenizer=bytes")
    message = space.refusal()
    assert "objective.teacher" in message
    assert "other weights" in message
    space.train("objective.teacher=moved/final")
    space.assert_same_run("whole", "out")
    assert "other weights" in space.refusal()
    shutil.rmtree("moved")
    shutil.rmtree("teacher")
    for finished in ("out", "whole"):
        space.lehr("train", finished)
        space.train(f"output={finished}")


@pytest.mark.slow
def test_an_earlier_phase_teaches_a_later_one(space):
    later = {"name": "later", "steps": 2, "seq_len": 16}
    objective = {"name": "distill", "teacher": "main", "cross_entropy": 0.5}
    space.write(**BRIEF | {"phases": [*BRIEF["phases"], later | {"objective": objective}]})
    space.train("lr.decay=constant")
    assert space.column("divergence")[3] == pytest.approx(0, abs=1e-6)
    assert space.column("divergence")[4] > 1e-5
    assert "has not ended" in space.refusal("output=other", "phases.1.objective.teacher=later")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["tokenizer=words.json"], "id 0 is 'the' to the student and 'Ā' to the teacher"),
        (["tokenizer={path: bytes, add: [<new>]}"], "adds tokens that the teacher cannot read"),
        (["objective.teacher="], "objective.teacher: is missing"),
        (["objective.teacher=./nowhere"], "does not exist"),
        (["objective.max_tokens=4"], "has no effect without `on_policy: true`"),
        (["objective.on_policy=true"], "has no prompts"),
    ],
)
def test_refusals(space, teacher, overrides, message):
    word_tokenizer(["the", "glass"], path="words.json")
    space.write(**BRIEF, objective=DISTILL)
    assert message in space.refusal(*overrides)


def test_a_student_is_taught_on_its_own_answers(space, teacher):
    turns = [("user", "hi"), ("assistant", "yes"), ("user", "and?"), ("assistant", "no")]
    chats = [
        {"messages": [{"role": role, "content": f"{text}{n}"} for role, text in turns]} for n in range(9)
    ]
    write_jsonl("chats.jsonl", chats)
    objective = DISTILL | {"on_policy": True, "group": 2, "max_tokens": 5, "temperature": 1.5}
    settings = {"objective": objective, "sources": {"chats": "chats.jsonl"}, "chat": "bare"}
    settings |= {"phases": [{"steps": 2, "samples_per_step": 3, "seq_len": 64}], "tokens_per_step": None}
    space.write(**BRIEF | settings)
    space.train("output=whole")

    trainer = space.trainer()
    batch = open_feed(trainer._launch, trainer.plan.phase(1)).fetch(1).batch
    assert len(batch.labels) == 6
    for ids, labels in zip(batch.input_ids, batch.labels, strict=True):
        targets = np.flatnonzero(labels != IGNORED)
        assert 1 <= len(targets) <= 5
        assert re.fullmatch(r"hi(\d).*yes\1.*and\?\1\s*", BYTES.decode(ids[: targets[0] + 1]), re.S)
    expected = divergence_on(batch, trainer, teacher, Divergence(reverse=True, temperature=1.5))
    trainer.train(stop_after=1)
    assert space.column("loss") == [pytest.approx(expected, rel=1e-5)]
    space.train()
    space.assert_same_run("whole", "out")


@pytest.mark.slow
def test_a_teacher_in_nf4_is_its_rounded_weights_with_its_adapter_apart(space):
    from tests.support.adapters import import_peft, load_in_four_bits, save_wide, save_with_peft

    save_wide("Llama")
    save_with_peft(target_modules="all-linear")
    theirs = import_peft().PeftModel.from_pretrained(load_in_four_bits(), "adapter")
    objective = {"name": "distill", "teacher": "adapter", "teacher_base": "nf4"}
    space.write(**BRIEF, objective=objective)
    trainer = space.trainer()
    ids = torch.from_numpy(trainer.job.batches()[1].input_ids)
    student = trainer.engine.model
    with torch.no_grad():
        expected = plain_divergence(student.logits(student(ids)), theirs(ids).logits, Divergence()).mean()
    assert trainer.train_step()["loss"] == pytest.approx(expected.item(), rel=1e-5)
    trainer.close()


def test_a_plan_counts_the_teacher(space, teacher):
    space.write(**BRIEF)
    alone = space.json("plan", "run.yaml", "phases.0.steps=1M")["estimates"]
    space.write(**BRIEF, objective=DISTILL)
    taught = space.json("plan", "run.yaml", "phases.0.steps=1M")["estimates"]
    weights = SavedModel.open("teacher").load("cpu").weights()
    assert taught["teacher_bytes"] == sum(weight.nbytes for weight in weights.values())
    assert taught["memory_bytes"] >= alone["memory_bytes"] + taught["teacher_bytes"]
    assert taught["seconds"] > 1.2 * alone["seconds"]


@pytest.mark.slow
def test_models_of_transformers_teach_and_learn_within_the_teachers_positions(space):
    from tests.support.general_models import save_general

    theirs = save_general("opt", "teacher")
    save_general("cohere", "student")
    space.write(
        **BRIEF | {"phases": [{"steps": 1}], "tokens_per_step": 256}, model="student", objective=DISTILL
    )
    assert "64 positions that the teacher can read" in space.refusal("phases.0.seq_len=128")
    trainer = space.trainer()
    assert trainer.plan.phases[0].seq_len == 64
    ids = torch.from_numpy(trainer.job.batches()[1].input_ids)
    student = trainer.engine.model
    with torch.no_grad():
        expected = plain_divergence(student.logits(student(ids)), theirs(ids).logits, Divergence()).mean()
    assert trainer.train_step()["loss"] == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.slow
@pytest.mark.skipif(not (library.IS_SUPPORTED and shutil.which("g++")), reason="needs Linux and g++")
def test_the_teacher_shares_prefixes_too(space, monkeypatch):
    wide = {"hidden_size": 64, "layers": 1, "heads": 2, "kv_heads": 1, "ffn_size": 64}
    make_model(space, "teacher", wide | {"layers": 2})
    write_jsonl("chats.jsonl", [{"prompt": f"Say {n}", "completion": "ab" * n} for n in range(1, 9)])
    settings = {"sources": {"chats": "chats.jsonl"}, "chat": "bare", "phases": [{"steps": 2, "seq_len": 64}]}
    space.write(**BRIEF | settings, model=wide, objective=DISTILL, optimizer={"name": "adamw", "eps": 1e-6})
    space.train("output=plain", "kernels.cpu=portable")
    layers = set()
    forward_tree = Transformer.forward_tree

    def noted(model, tree):
        layers.add(model.spec.layers)
        return forward_tree(model, tree)

    monkeypatch.setattr(Transformer, "forward_tree", noted)
    space.train("kernels.cpu=native")
    assert layers == {1, 2}
    assert_agree(space, "out", "plain")
