"""The models that a run leaves behind, and the check that the last one is what was trained."""

import logging
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from lehr.errors import Failure, Refusal
from lehr.formats import hf_weights
from lehr.formats.hf_config import mismatch
from lehr.formats.model_card import model_card
from lehr.generation import Sampling, generate
from lehr.model import Transformer
from lehr.model.lora import merged_weights
from lehr.resolve.job import Job
from lehr.saved import SavedModel, packing_of

log = logging.getLogger(__name__)


def export(
    job: Job, model: Transformer, step: int, path: Path, weights: Mapping[str, Tensor] | None = None
) -> None:
    """`weights` are the whole ones, where the model has only this device's parts."""
    context_length = job.record.context_length(step)
    card = model_card(job.run, job.spec, step, in_transformers=not mismatch(job.spec))
    content = job.spec, weights or merged_weights(model), job.corpus.tokenizer, context_length
    hf_weights.export(path, *content, packing_of(job.run), **vars(job.run.export), card=card)


def check_export(
    job: Job, model: Transformer, path: Path, weights: Mapping[str, Tensor] | None = None
) -> None:
    """Reads the folder back as a stranger's model."""
    weights, dtype = weights or merged_weights(model), hf_weights.DTYPES[job.run.export.dtype]
    try:
        saved = SavedModel.open(str(path))
        tokenizer = saved.tokenizer() if job.corpus.tokenizer else None
        tensors = hf_weights.read_weights(path, saved.spec)
        agrees = {
            "architecture or tying": saved.spec.without_dropout() == job.spec.without_dropout(),
            "context length": saved.context_length
            == (job.spec.position_table or job.record.context_length(job.plan.steps)),
            "tokenizer": not tokenizer or tokenizer.fingerprint == job.tokenizer.fingerprint,
            "weights": all(torch.equal(tensor, weights[name].to("cpu", dtype)) for name, tensor in tensors),
        }
    except Refusal as refusal:
        raise Failure(f"The export in {path} does not read back: {refusal}") from None
    if wrong := [name for name, same in agrees.items() if not same]:
        raise Failure(f"The export in {path} has the wrong {wrong[0]}. Run the command again to rewrite it.")
    if not tokenizer or job.run.has_samples or job.hardware.count > 1:
        log.info(f"The export reads back whole, with a context of {saved.context_length:,}.")
        return
    sample = "".join(generate(model, tokenizer, "", Sampling(max_tokens=16, temperature=0)))
    log.info(
        f"The export reads back whole, with a context of {saved.context_length:,}. It writes: {sample!r}"
    )
