"""What differs when a run starts from trained weights: its optimizer and rate, and what is trained."""

import logging
from dataclasses import replace

from lehr.config import ModelSpec, Run
from lehr.config.trainable import condensed, trainable
from lehr.corpus.vocabulary import Vocabulary
from lehr.errors import Refusal
from lehr.formats.hf_config import nearest_family
from lehr.formats.tensors import Names
from lehr.spec.model import POSITION_TABLE

log = logging.getLogger(__name__)

RATE = 1e-4
RATE_WIDTH = 768  # the rate falls with the width
LORA_RATE_FACTOR = 10
HIGHEST_RATE = 1e-3


def is_fine_tuning(run: Run) -> bool:
    """Trained weights that start on samples, or learn through LoRA."""
    on_samples = any(run.sources[name].has_samples for name in run.phases[0].source_names or run.sources)
    return bool(run.model and run.model.pretrained and (on_samples or run.lora))


def peak_rate(run: Run, spec: ModelSpec) -> float:
    return min(HIGHEST_RATE, RATE * RATE_WIDTH / spec.hidden_size * (LORA_RATE_FACTOR if run.lora else 1))


def fit_for_tuning(run: Run, spec: ModelSpec, vocabulary: Vocabulary, rows_before: int) -> Run:
    """`rows_before` are those of the model's table before it had met the tokenizer."""
    brings_template = vocabulary.chat is not None and vocabulary.chat.template in ("roles", "chatml")
    has_new_tokens = vocabulary.added_tokens > 0 or (vocabulary.size or 0) > rows_before or brings_template
    run = _with_lora(_with_frozen(_with_optimizer(run), spec), spec, has_new_tokens)
    if has_new_tokens and not any(part.role == "head" for part in trainable(run, spec).values()):
        log.warning("The head is frozen, so the model cannot learn to write new tokens, or to stop with one.")
    return run


def _with_optimizer(run: Run) -> Run:
    """Most published weights were trained by AdamW, and fine-tune better with it."""
    if not (is_fine_tuning(run) and run.optimizer.is_left_open):
        return run
    return replace(run, optimizer=replace(run.optimizer, name="adamw"))


def _with_lora(run: Run, spec: ModelSpec, has_new_tokens: bool) -> Run:
    """Adapters alone could not learn to write a token that the weights have never seen."""
    lora = run.lora
    if not lora:
        return run
    if not (run.model and run.model.pretrained):
        raise Refusal("adapts trained weights. Name them with `model`, or remove it.", "lora")
    tables = [name for name, part in spec.parameters().items() if part.role in ("embedding", "head")]
    of_tokens = tuple(name.removesuffix(".weight") for name in tables if name != POSITION_TABLE)
    usual = of_tokens if has_new_tokens else ()
    train = usual if lora.train is None else lora.train
    return replace(run, lora=replace(lora, alpha=lora.scale * lora.rank, train=train))


def _with_frozen(run: Run, spec: ModelSpec) -> Run:
    """`freeze_hf` becomes a part of `freeze`."""
    if not run.freeze_hf:
        return run
    parts = Names(spec, nearest_family(spec).naming).parts
    frozen = set()
    for text in run.freeze_hf:
        found = {name for key, names in parts.items() if text in key for name in names}
        if not found:
            log.warning(f"No parameter's name contains `{text}`, so that freezes nothing.")
        frozen |= found
    return replace(run, freeze=(*run.freeze, *condensed(frozen, spec.parameters())), freeze_hf=())
