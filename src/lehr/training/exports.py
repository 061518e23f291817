"""The models that a run leaves behind, and the check that the last one is what was trained."""

import logging
from pathlib import Path

import torch

from lehr.errors import Failure, Refusal
from lehr.generation import Sampling, generate
from lehr.interop import hf_weights
from lehr.model import Transformer
from lehr.resolve.job import Job
from lehr.resolve.saved import SavedModel, packing_of

log = logging.getLogger(__name__)


def export(job: Job, model: Transformer, step: int, path: Path) -> None:
    context_length = job.record.context_length(step)
    hf_weights.export(path, job.spec, model.state_dict(), job.tokenizer, context_length, packing_of(job.run))


def check_export(job: Job, model: Transformer, path: Path) -> None:
    """Reads the folder back as a stranger's model."""
    weights = model.state_dict()
    try:
        saved = SavedModel.open(str(path))
        tokenizer, tensors = saved.tokenizer(), hf_weights.read_weights(path, saved.spec)
        agrees = {
            "architecture or tying": saved.spec.without_dropout() == job.spec.without_dropout(),
            "context length": saved.context_length == job.record.context_length(job.plan.steps),
            "tokenizer": tokenizer.fingerprint == job.tokenizer.fingerprint,
            "weights": all(torch.equal(tensor, weights[name].cpu()) for name, tensor in tensors),
        }
    except Refusal as refusal:
        raise Failure(f"The export in {path} does not read back: {refusal}") from None
    if wrong := [name for name, same in agrees.items() if not same]:
        raise Failure(f"The export in {path} has the wrong {wrong[0]}. Run the command again to rewrite it.")
    sample = "".join(generate(model, tokenizer, "", Sampling(max_tokens=16, temperature=0)))
    log.info(
        f"The export reads back whole, with a context of {saved.context_length:,}. It writes: {sample!r}"
    )
