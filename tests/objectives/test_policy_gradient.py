"""A run of GRPO beside TRL's GRPOTrainer, which is given the same answers and rewards."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support.rollouts import PLUGIN, VOCABULARY, kept, write_run

pytestmark = pytest.mark.slow

RATE = 0.3
# lehr's keys, and TRL's for the same.
CASES = {
    "usual": ({}, {"scale_rewards": "none"}),
    "scaled, without cut-off answers, cooler": (
        {"scale_advantages": True, "drop_cut_off": True, "temperature": 0.7},
        {"scale_rewards": "group", "mask_truncated_completions": True, "temperature": 0.7},
    ),
    "clipped, with a KL term": (
        {"updates": 3, "kl": 0.3, "scale_advantages": True, "temperature": 1.3},
        {"num_iterations": 3, "beta": 0.3, "epsilon": 0.2, "epsilon_high": 0.28, "temperature": 1.3},
    ),
}


def save_base():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    ends = {"eos_token_id": 0, "bos_token_id": 0}
    config = transformers.LlamaConfig(vocab_size=len(VOCABULARY), initializer_range=0.1, **sizes, **ends)
    transformers.LlamaForCausalLM(config).save_pretrained("base")
    tokens = {"eos_token": "</s>", "pad_token": "</s>"}
    transformers.PreTrainedTokenizerFast(tokenizer_file="tokenizer.json", **tokens).save_pretrained("base")


def trained_by_trl(steps, updates, settings):
    trl = pytest.importorskip("trl")
    datasets = pytest.importorskip("datasets")
    waiting = iter(steps)
    answers = []

    class WithGivenAnswers(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            groups = next(waiting)
            assert prompt_ids == [group.prompt_ids for group in groups for _ in group.answers]
            answers[:] = [answer for group in groups for answer in group.answers]
            return [answer.ids for answer in answers], None, None

    config = trl.GRPOConfig(
        "trl",
        use_cpu=True,
        bf16=False,
        optim="sgd",
        learning_rate=RATE,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        max_steps=len(steps) * updates,
        num_generations=4,
        per_device_train_batch_size=6,
        gradient_accumulation_steps=2,
        shuffle_dataset=False,
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **settings,
    )
    prompts = datasets.Dataset.from_dict({"prompt": [group.prompt for groups in steps for group in groups]})
    trainer = WithGivenAnswers("base", lambda **_: [answer.reward for answer in answers], config, prompts)
    trainer.train()
    lines = [line for line in trainer.state.log_history if "loss" in line]
    return trainer.model.state_dict(), lines[updates - 1 :: updates]


@pytest.mark.parametrize("case", CASES)
def test_the_losses_and_updates_of_grpo_are_trls(space, case):
    ours, theirs = CASES[case]
    optimizer = {"name": "sgd", "clip": 0, "weight_decay": 0}
    lr = {"peak": RATE, "warmup": 0, "decay": "none"}
    write_run(space, ours, model="base", tokenizer=None, optimizer=optimizer, lr=lr, micro_batch=5)
    save_base()
    space.train(*PLUGIN)
    expected, lines = trained_by_trl(list(kept().values()), ours.get("updates", 1), theirs)

    for line, theirs in zip(space.metrics(), lines, strict=True):
        assert line["loss"] == pytest.approx(theirs["loss"], abs=1e-4)
        assert line["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=1e-4)
    if "updates" in ours:
        assert all(space.column("clipped")) and all(space.column("kl"))
    found = space.weights()
    for name, first in load_file(Path("base/model.safetensors")).items():
        change = expected[name] - first
        assert torch.dist(found[name] - first, change) < 1e-4 * change.norm(), name
