"""Runs by plain gradient descent, in small micro-batches, against TRL's trainers on whole steps."""

import copy
from pathlib import Path

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from lehr.data.answer_rows import prompts_and_answers
from lehr.values import IGNORED
from tests.support.preferences import write_run

pytestmark = pytest.mark.slow

STEPS = 3
RATE = 0.05
FIGURES = {
    "accuracy": "rewards/accuracies",
    "margin": "rewards/margins",
    "chosen_reward": "rewards/chosen",
    "rejected_reward": "rewards/rejected",
    "kl": "kl",
}
# lehr's objective, and the same in TRL's settings.
CASES = {
    "dpo": ({"name": "dpo"}, {}),
    "dpo by length, with imitation": (
        {"name": "dpo", "beta": 2.0, "variant": "sigmoid_norm", "sft_weight": 0.3},
        {"beta": 2.0, "loss_type": ["sigmoid_norm", "sft"], "loss_weights": [1.0, 0.3]},
    ),
    "ipo": ({"name": "dpo", "beta": 0.8, "variant": "ipo"}, {"beta": 0.8, "loss_type": ["ipo"]}),
    "hinge": ({"name": "dpo", "variant": "hinge"}, {"loss_type": ["hinge"]}),
    "orpo": ({"name": "orpo", "beta": 0.7}, {"beta": 0.7}),
    "simpo": (
        {"name": "simpo", "gamma": 0.8, "label_smoothing": 0.1, "sft_weight": 0.2},
        {"loss_type": "simpo", "beta": 2.0, "simpo_gamma": 0.8, "label_smoothing": 0.1, "cpo_alpha": 0.2},
    ),
    "kto": (
        {"name": "kto", "beta": 0.5, "desirable_weight": 1.5, "undesirable_weight": 0.7},
        {"beta": 0.5, "desirable_weight": 1.5, "undesirable_weight": 0.7},
    ),
}


def their_trainer(method, settings, model):
    from datasets import Dataset
    from transformers import AutoTokenizer
    from trl import DPOConfig, DPOTrainer, KTOConfig, KTOTrainer
    from trl.experimental.cpo import CPOConfig, CPOTrainer
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer

    trainer, config = {
        "dpo": (DPOTrainer, DPOConfig),
        "kto": (KTOTrainer, KTOConfig),
        "orpo": (ORPOTrainer, ORPOConfig),
        "simpo": (CPOTrainer, CPOConfig),
    }[method]
    tokenizer = AutoTokenizer.from_pretrained("hf")
    tokenizer.pad_token = tokenizer.eos_token
    record = {"completion": "b", "label": True} if method == "kto" else {"chosen": "b", "rejected": "c"}
    return trainer(
        model,
        args=config("trl", use_cpu=True, bf16=False, gradient_checkpointing=False, report_to=[], **settings),
        train_dataset=Dataset.from_list([{"prompt": "a"} | record] * 2),  # which is never read
        processing_class=tokenizer,
        **{"ref_model": copy.deepcopy(model)} if method in ("dpo", "kto") else {},
    )


def their_batch(method, trainer, batch):
    prompts, answers = ([ids.tolist() for ids in side] for side in prompts_and_answers(batch))
    if method == "kto":
        columns = zip(
            prompts, answers, answers[-1:] + answers[:-1], batch.given["desirable"] > 0, strict=True
        )
        names = ("prompt_ids", "completion_ids", "KL_completion_ids", "label")
        examples = [dict(zip(names, row, strict=True)) for row in columns]
        return trainer.data_collator([each | {"label": bool(each["label"])} for each in examples])
    if method == "dpo":
        columns = zip(prompts[::2], answers[::2], answers[1::2], strict=True)
        names = ("prompt_ids", "chosen_ids", "rejected_ids")
        return trainer.data_collator([dict(zip(names, row, strict=True)) for row in columns])

    def padded(rows, value):
        return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=value)

    tensors = {}
    for first, side in enumerate(("chosen", "rejected")):
        rows = list(zip(prompts, answers, strict=True))[first::2]
        tensors[f"{side}_input_ids"] = padded([prompt + answer for prompt, answer in rows], 0)
        tensors[f"{side}_attention_mask"] = padded([[1] * len(prompt + answer) for prompt, answer in rows], 0)
        tensors[f"{side}_labels"] = padded(
            [[IGNORED] * len(prompt) + answer for prompt, answer in rows], IGNORED
        )
    return tensors


def their_figures(trainer):
    logged = getattr(trainer, "_metrics", None) or trainer._stored_metrics
    return {name: float(values.pop()) for name, values in logged["train"].items() if values}


@pytest.mark.parametrize("case", CASES)
def test_losses_figures_and_gradients_are_those_of_trl(space, monkeypatch, case):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    pytest.importorskip("trl", minversion="1.20")
    from tests.support.transformers_oracle import save_theirs, stored

    objective, settings = CASES[case]
    method = objective["name"]
    model = save_theirs("llama3")
    before = stored("hf")
    optimizer = {"name": "sgd", "clip": 0, "weight_decay": 0}
    write_run(
        space, objective, STEPS, model="hf", tokenizer=None, optimizer=optimizer, micro_batch=2, eval="off"
    )
    ours = space.trainer(f"lr.peak={RATE}")
    ours.train()

    theirs = their_trainer(method, settings, model)
    descent = torch.optim.SGD(model.train().parameters(), RATE)
    batches = ours.job.batches()
    for line in space.metrics():
        loss = theirs.compute_loss(model, their_batch(method, theirs, batches[line["step"]]))
        descent.zero_grad()
        loss.backward()
        descent.step()
        logged = their_figures(theirs)
        expected = {name: logged[their_name] for name, their_name in FIGURES.items() if their_name in logged}
        expected["loss"] = loss.item()
        expected["grad_norm"] = torch.nn.utils.get_total_norm([x.grad for x in model.parameters()]).item()
        assert {name: line[name] for name in expected} == pytest.approx(expected, rel=2e-4, abs=2e-5)
    assert method != "kto" or any(space.column("kl"))

    trained = model.state_dict()
    for name, weight in stored(Path("out/final")).items():
        change = trained[name] - before[name]
        assert (weight - trained[name]).norm() <= 3e-4 * change.norm(), name
