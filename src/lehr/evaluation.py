"""Held-out loss. The rows are fixed and nothing is random, so the same weights give the same number."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from lehr.config import Run
from lehr.config.run import Source
from lehr.config.values import TokenCount
from lehr.data.batches import Batch, evaluation_batches
from lehr.data.cache import Cache
from lehr.data.prepare import Preparer
from lehr.errors import Refusal
from lehr.parallel.hardware import detect
from lehr.parallel.scorer import Scorer
from lehr.resolve.corpus import HeldOut
from lehr.resolve.execution import FAST_PASS_TOKENS
from lehr.resolve.saved import SavedModel
from lehr.resolve.sources import SourceData
from lehr.resolve.tokenizer import check_vocabulary

MIN_SHARE = 0.05  # of the evaluation's tokens, so that a source with a small weight has a usable loss too
MAX_DEFAULT_SEQ_LEN = 2048


class Abandoned(Exception):
    """The run was asked to stop during an evaluation."""


@dataclass(frozen=True)
class Score:
    loss: float
    tokens: int


def score(scorer: Scorer, batches: Iterable[Batch], should_stop: Callable[[], bool] = lambda: False) -> Score:
    sums, tokens = [], 0
    for batch in batches:
        if should_stop():
            raise Abandoned
        sums.append(scorer.evaluate(batch))
        tokens += batch.supervised
    return Score(math.fsum(torch.stack(sums).tolist()) / max(1, tokens), tokens)


def evaluate_run(
    scorer: Scorer, run: Run, sets: list[HeldOut], should_stop: Callable[[], bool]
) -> dict[str, Any]:
    """At the first phase's length and mix throughout, so that the curve can be compared with itself."""
    seq_len, losses = run.phases[0].seq_len, {}
    assert seq_len and run.eval.tokens
    for held_out in sets:
        tokens = math.ceil(run.eval.tokens * max(held_out.weight, min(MIN_SHARE, 1 / len(sets))))
        rows = scorer.rows_per_pass(seq_len)
        batches = evaluation_batches(held_out.selection, seq_len, tokens, rows, run.isolate_documents)
        losses[held_out.name] = score(scorer, batches, should_stop).loss
    overall = sum(held_out.weight * losses[held_out.name] for held_out in sets)
    return {
        "eval_loss": finite(overall),
        "eval_losses": {name: finite(loss) for name, loss in losses.items()},
    }


def evaluate_model(
    saved: SavedModel, source: Source, seq_len: int | None, tokens: int | None, device: str | None
) -> dict[str, Any]:
    """In fp32, on the source's documents joined as they were in training."""
    tokenizer, cache, hardware = saved.tokenizer(), Cache(), detect(device)
    bos = tokenizer.leading_ids if saved.packing.get("separators") == "bos_eos" else []
    data = SourceData.find("--data", source, 0, 0, cache, patient=True)
    data.store(Preparer(cache, tokenizer, bos))
    check_vocabulary(tokenizer, saved.spec.vocab_size, [data])
    selection, manifest = data.splits[0].training, data.stores[0].manifest

    seq_len = seq_len or min(saved.context_length, MAX_DEFAULT_SEQ_LEN)
    seq_len = min(seq_len, selection.tokens)
    per_pass = TokenCount(min(8192, FAST_PASS_TOKENS[hardware.kind]))
    scorer = Scorer(saved.load(hardware.device), "fp32", per_pass)
    isolate = saved.packing.get("isolate_documents", False)
    result = score(
        scorer, evaluation_batches(selection, seq_len, tokens, scorer.rows_per_pass(seq_len), isolate)
    )
    if not math.isfinite(result.loss):
        raise Refusal(f"{saved.reference} gives a loss of {result.loss}. Its weights are damaged.")
    targets = manifest.tokens - (manifest.documents if isolate else 1)
    return {
        "loss": result.loss,
        "perplexity": math.exp(min(result.loss, 700)),
        "bits_per_byte": result.loss / math.log(2) * targets / manifest.text_bytes,
        "tokens": result.tokens,
        "documents": manifest.documents,
        "seq_len": seq_len,
    }


def finite(value: float) -> float | None:
    """JSON has no NaN."""
    return value if math.isfinite(value) else None
