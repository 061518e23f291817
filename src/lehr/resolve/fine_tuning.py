"""What differs when a run starts from trained weights: its optimizer and rate, and what is trained."""

import logging
from dataclasses import replace

from lehr.config import ModelSpec, Run
from lehr.config.trainable import condensed, trainable
from lehr.corpus.corpus import Corpus
from lehr.errors import Refusal
from lehr.formats.hf_config import nearest_family
from lehr.formats.tensors import Names
from lehr.resolve.new_tokens import find_new_tokens, token_tables
from lehr.resolve.objective import BY_KIND
from lehr.saved import SavedModel

log = logging.getLogger(__name__)

RATE = 1e-4
RATE_WIDTH = 768  # the rate falls with the width
LORA_RATE_FACTOR = 10
HIGHEST_RATE = 1e-3


def is_fine_tuning(run: Run) -> bool:
    """Trained weights that start on samples or with feedback, or learn through LoRA."""
    first = [run.sources[name] for name in run.phases[0].source_names or run.sources]
    on_answers = any(source.has_samples or source.kind in BY_KIND for source in first)
    return bool(run.model and run.model.pretrained and (on_answers or run.lora))


def peak_rate(run: Run, spec: ModelSpec) -> float:
    return min(HIGHEST_RATE, RATE * RATE_WIDTH / spec.hidden_size * (LORA_RATE_FACTOR if run.lora else 1))


def fit_for_tuning(run: Run, spec: ModelSpec) -> Run:
    return _with_lora(_with_frozen(_with_optimizer(run), spec))


def with_tables_to_learn(run: Run, spec: ModelSpec, base: SavedModel | None, corpus: Corpus) -> Run:
    """Adapters alone could not learn to write a token that the weights have never seen."""
    is_left_open = run.lora is not None and run.lora.train is None
    if not is_left_open and (base is None or _trains_head(run, spec)):
        return run
    has_new_tokens = base is not None and _has_new_tokens(run, base, corpus)
    if run.lora and is_left_open:
        tables = tuple(name.removesuffix(".weight") for name in token_tables(spec))
        run = replace(run, lora=replace(run.lora, train=tables if has_new_tokens else ()))
    if has_new_tokens and not _trains_head(run, spec):
        log.warning("The head is frozen, so the model cannot learn to write new tokens, or to stop with one.")
    return run


def _trains_head(run: Run, spec: ModelSpec) -> bool:
    return any(part.role == "head" for part in trainable(run, spec).values())


def _has_new_tokens(run: Run, base: SavedModel, corpus: Corpus) -> bool:
    """Rows that have kept their random start look like any other, so the template is asked first."""
    tokenizer = corpus.tokenizer
    if run.chat and run.chat.template in ("roles", "chatml"):
        return True
    if tokenizer and base.tokenizer_folder:
        own = base.tokenizer()
        stops = [tokenizer.decode([stop]) for stop in tokenizer.stop_ids if stop not in own.stop_ids]
        if any(stop not in (own.chat_template or "") for stop in stops):
            return True
    return bool(find_new_tokens(run, base, corpus, may_fetch=not corpus.listings.may_estimate).ids)


def _with_optimizer(run: Run) -> Run:
    """Most published weights were trained by AdamW, and fine-tune better with it."""
    if not (is_fine_tuning(run) and run.optimizer.is_left_open):
        return run
    return replace(run, optimizer=replace(run.optimizer, name="adamw"))


def _with_lora(run: Run) -> Run:
    lora = run.lora
    if not lora:
        return run
    if not (run.model and run.model.pretrained):
        raise Refusal("adapts trained weights. Name them with `model`, or remove it.", "lora")
    return replace(run, lora=replace(lora, alpha=lora.scale * lora.rank))


def _with_frozen(run: Run, spec: ModelSpec) -> Run:
    """`freeze_hf` becomes a part of `freeze`."""
    if not run.freeze_hf:
        return run
    naming = nearest_family(spec).naming
    parameters = spec.parameters()
    parts = Names(spec, naming.with_variants(*naming.variants)).parts  # as transformers' modules have them
    frozen = set()
    for text in run.freeze_hf:
        found = {name for key, names in parts.items() if text in key for name in names} & parameters.keys()
        if not found:
            log.warning(f"No parameter's name contains `{text}`, so that freezes nothing.")
        frozen |= found
    return replace(run, freeze=(*run.freeze, *condensed(frozen, parameters)), freeze_hf=())
