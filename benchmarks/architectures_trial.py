"""One architecture, trained for two steps by transformers and by lehr, and the verdict on their difference.

transformers gets each sample alone. lehr gets a saved folder and a file of samples, which it packs several
to a row. Both take plain gradient steps, so the change of a weight shows the size of its gradient.
"""

import json
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tokenizers
import torch
import torch.nn.functional as F
from harness import read_metrics
from tiny_configs import END, FIRST_WORD, VOCABULARY, tiny_model
from transformers import AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerFast

import lehr
from lehr.saved import SavedModel
from lehr.spec.general import GeneralSpec
from lehr.spec.model import ModelSpec
from lehr.training import Display

STEPS = 2
RATE = 0.01
ROW = 48
LENGTHS = (21, 17, 14, 11, 9)  # of the samples, which fill two rows unevenly
PROMPT = 3  # tokens of a sample that are no targets
LOSS_TOLERANCES = (1e-4, 5e-4)  # by step; a weight's last bit can move transformers' own second loss by 2e-4
LOGIT_TOLERANCE = 1e-3  # of the largest logit
CHANGE_TOLERANCE = 1e-2  # of the length of a tensor's change

PASSES = "passes"
REFUSED = "refused by name"
WRONG = "wrong"
CRASHED = "crashed"
UNTRAINABLE = "not trainable by transformers"

Weights = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Verdict:
    kind: str
    detail: str  # the way that it passed on, or what went amiss


class Mismatch(Exception):
    """lehr trained without complaint, and its result is not transformers'."""


@dataclass(frozen=True)
class Reference:
    before: Weights
    after: Weights
    losses: list[float]
    sees_its_targets: bool


def try_architecture(name: str, folder: Path, overrides: Sequence[str] = ()) -> Verdict:
    rng = np.random.default_rng(0)
    samples = [[*rng.integers(FIRST_WORD, VOCABULARY, length - 1).tolist(), END] for length in LENGTHS]
    try:
        reference = train_reference(saved_and_loaded(tiny_model(name), folder / "base"), samples)
    except Exception as error:
        return Verdict(UNTRAINABLE, describe(error))
    try:
        trainer = train_lehr(folder, samples, overrides)
        compare(trainer, reference, folder / "run", samples)
    except lehr.Refusal as refusal:
        is_named = name in str(refusal).replace(str(folder), "")
        return Verdict(REFUSED, str(refusal)) if is_named else Verdict(CRASHED, describe(refusal))
    except Mismatch as mismatch:
        return Verdict(WRONG, str(mismatch))
    except Exception as error:
        traceback.print_exc()
        return Verdict(CRASHED, describe(error))
    return Verdict(PASSES, way_of(trainer.job.spec))


def describe(error: Exception) -> str:
    place = traceback.extract_tb(error.__traceback__)[-1]
    text = " ".join(str(error).split())[:400]
    return f"{type(error).__name__} in {Path(place.filename).name}:{place.lineno}: {text}"


def saved_and_loaded(model: PreTrainedModel, folder: Path) -> PreTrainedModel:
    """Loading would thaw what the architecture freezes, like a table of sines."""
    model.save_pretrained(folder)
    frozen = {name for name, weight in model.named_parameters() if not weight.requires_grad}
    loaded = load_whole(folder, may_leave_out=True)
    for name, weight in loaded.named_parameters():
        if name in frozen:
            weight.requires_grad_(False)
    return loaded


def load_whole(folder: Path, may_leave_out: bool = False) -> PreTrainedModel:
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    if may_leave_out:
        del report["unexpected_keys"]
    if faults := {kind: sorted(names)[:3] for kind, names in report.items() if names}:
        raise Mismatch(f"transformers loads {folder.name}/ with {faults}")
    return model


def logits_of(model: PreTrainedModel, sample: list[int]) -> torch.Tensor:
    return model(input_ids=torch.tensor([sample]), use_cache=False).logits[0]


def weights_of(model: PreTrainedModel) -> Weights:
    return {name: weight.detach().clone() for name, weight in model.named_parameters()}


@torch.no_grad()
def looks_ahead(model: PreTrainedModel, sample: list[int]) -> bool:
    half = len(sample) // 2
    return differ(
        logits_of(model, sample)[:half], logits_of(model, sample[:half] + sample[half:][::-1])[:half]
    )


def train_reference(model: PreTrainedModel, samples: list[list[int]]) -> Reference:
    """The loss is formed here: some models do not shift their `labels`, and some count on images."""
    sees_its_targets = looks_ahead(model, samples[0])
    before = weights_of(model)
    optimizer = torch.optim.SGD(model.train().parameters(), RATE)
    targets = sum(len(sample) - PROMPT for sample in samples)
    losses = []
    for _ in range(STEPS):
        nats = sum(
            F.cross_entropy(
                logits_of(model, ids)[PROMPT - 1 : -1], torch.tensor(ids[PROMPT:]), reduction="sum"
            )
            for ids in samples
        )
        optimizer.zero_grad()
        (nats / targets).backward()
        optimizer.step()
        losses.append(nats.item() / targets)
    if not all(weight.isfinite().all() for weight in model.parameters()):
        raise ArithmeticError("its weights are not finite")
    return Reference(before, weights_of(model), losses, sees_its_targets)


def train_lehr(folder: Path, samples: list[list[int]], overrides: Sequence[str]) -> lehr.Trainer:
    words = [f"w{number}" for number in range(VOCABULARY)]
    vocabulary = {word: number for number, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, words[0]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=words[END]).save_pretrained(folder / "base")
    texts = ([words[number] for number in sample[:-1]] for sample in samples)
    records = ({"prompt": " ".join(text[:PROMPT]), "completion": " ".join(text[PROMPT:])} for text in texts)
    (folder / "samples.jsonl").write_text("\n".join(map(json.dumps, records)))
    settings = {
        "model": without_balancing(folder / "base"),
        "sources": {"samples": str(folder / "samples.jsonl")},
        "chat": "bare",
        "tokens_per_step": 2 * ROW,
        "phases": [{"epochs": STEPS, "seq_len": ROW}],
        "optimizer": {"name": "sgd", "weight_decay": 0, "clip": 0},
        "lr": {"peak": RATE, "warmup": 0, "decay": "none"},
        "device": "cpu",
        "precision": "fp32",
        "eval": "off",
        "cache": str(folder / "cache"),
    }
    trainer = lehr.Trainer(lehr.load_run(settings, *overrides, output=str(folder / "run")), [Display()])
    trainer.train()
    return trainer


def without_balancing(base: Path) -> dict[str, object]:
    """lehr moves a router's bias after each step, which transformers does not."""
    mixtures = SavedModel.open(str(base)).spec.mixtures.values()
    has_bias = any(mixture.balance == "bias" for mixture in mixtures)
    return {"base": str(base), "balance_rate": 0} if has_bias else {"base": str(base)}


@torch.no_grad()
def compare(trainer: lehr.Trainer, reference: Reference, output: Path, samples: list[list[int]]) -> None:
    if reference.sees_its_targets:
        raise Mismatch("it was trained, although it sees its targets")
    takes_equal_steps = trainer.run.optimizer.name == "sgd" and not trainer.run.lora
    losses = [line["loss"] for line in read_metrics(output)]
    compared = STEPS if takes_equal_steps else 1
    gaps = np.abs(np.subtract(losses, reference.losses))
    if not (gaps <= LOSS_TOLERANCES)[:compared].all():
        raise Mismatch(f"its losses are {losses}, and transformers' are {reference.losses}")

    exported = load_whole(output / "final")
    network = trainer.engine.model.eval()
    if differ(network.logits(network(torch.tensor(samples[:1])))[0], logits_of(exported, samples[0])):
        raise Mismatch("the export's logits are not those of the trained model")
    if takes_equal_steps:
        compare_changes(weights_of(exported), reference)


def compare_changes(weights: Weights, reference: Reference) -> None:
    """A model that reads images too may be exported without that part, and under shorter names."""
    for name, weight in weights.items():
        own_name = name if name in reference.after else name.replace("model.", "model.language_model.", 1)
        expected = reference.after[own_name]
        change = (expected - reference.before[own_name]).norm()
        rounding = 3e-7 * expected.norm() + 1e-7
        if (error := (weight - expected).norm()) > CHANGE_TOLERANCE * change + rounding:
            raise Mismatch(f"{name} is off by {error:.2g}, where transformers moves it by {change:.2g}")


def differ(found: torch.Tensor, expected: torch.Tensor) -> bool:
    return not (found - expected).abs().max() <= LOGIT_TOLERANCE * expected.abs().max()


def way_of(spec: ModelSpec) -> str:
    if not isinstance(spec, GeneralSpec):
        return "lehr's own model"
    head = "fused head" if spec.fuses_head else "its own head"
    rows = "packed" if spec.packs else "a row for each sample"
    return f"general path, {head}, {rows}"
