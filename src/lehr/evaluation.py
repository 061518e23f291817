"""Held-out loss. The rows are fixed and nothing is random, so the same weights give the same number."""

import math
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from lehr.config import Run
from lehr.config.run import Chat, Source
from lehr.data.batch import Batch
from lehr.data.batches import evaluation_batches
from lehr.data.cache import Cache
from lehr.data.choices import read_questions
from lehr.data.prepare import Preparer
from lehr.engine.scorer import Scorer
from lehr.errors import Refusal
from lehr.hardware import detect
from lehr.multiple_choice import Quiz
from lehr.planning.layouts import FAST_MICRO_BATCH_TOKENS
from lehr.resolve import fine_tuning
from lehr.resolve.corpus import HeldOut
from lehr.resolve.job import Job
from lehr.resolve.sources import SourceData
from lehr.resolve.token_sources import TokenData
from lehr.resolve.tokenizer import check_vocabulary, for_scoring
from lehr.saved import SavedModel
from lehr.values import TokenCount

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


class Evaluator:
    """All that a run measures at an evaluation."""

    def __init__(self, job: Job) -> None:
        self._run, self._held_out = job.run, job.corpus.held_out(job.run)
        context_length = job.record.context_length(job.plan.steps)
        self._quizzes = {
            name: Quiz(each, job.tokenizer, context_length) for name, each in job.corpus.questions.items()
        }
        self.has_work = bool(self._held_out or self._quizzes)

    def evaluate(self, scorer: Scorer, should_stop: Callable[[], bool]) -> dict[str, Any]:
        def between_passes() -> None:
            if should_stop():
                raise Abandoned

        losses = evaluate_run(scorer, self._run, self._held_out, should_stop) if self._held_out else {}
        choices = {name: quiz.score(scorer, between_passes) for name, quiz in self._quizzes.items()}
        return losses | ({"eval_choices": choices} if choices else {})


def is_evaluated(line: dict[str, Any]) -> bool:
    return "eval_loss" in line or "eval_choices" in line


def evaluate_run(
    scorer: Scorer, run: Run, sets: list[HeldOut], should_stop: Callable[[], bool]
) -> dict[str, Any]:
    """At the first phase's length and mix throughout, so that the curve can be compared with itself."""
    losses = {}
    for held_out in sets:
        seq_len = held_out.seq_len or run.phases[0].seq_len
        assert seq_len and run.eval.tokens
        tokens = math.ceil(run.eval.tokens * max(held_out.weight, min(MIN_SHARE, 1 / len(sets))))
        rows = scorer.micro_batch_rows(seq_len)
        batches = evaluation_batches(held_out.selection, seq_len, tokens, rows, run.isolate_documents)
        losses[held_out.name] = score(scorer, batches, should_stop).loss
    overall = sum(held_out.weight * losses[held_out.name] for held_out in sets)
    return {
        "eval_loss": finite(overall),
        "eval_losses": {name: finite(loss) for name, loss in losses.items()},
    }


def evaluate_model(
    saved: SavedModel,
    source: Source,
    seq_len: int | None,
    tokens: int | None,
    device: str | None,
    chat: Chat | None = None,
) -> dict[str, Any]:
    """In fp32, on the source's documents joined as they were in training, or on its samples' answers."""
    if ready := TokenData.find_tokens("--data", source, 0, 0, None, for_evaluation=True):
        return _evaluate_ids(saved, ready, seq_len, tokens, device)
    tokenizer, cache, chat = saved.tokenizer(), Cache(), chat or Chat()
    bos = tokenizer.leading_ids if saved.packing.get("separators", "eos") != "eos" else []
    data = SourceData.find("--data", source, 0, 0, cache, patient=True)
    if data.source.has_samples:
        tokenizer, chat = for_scoring(tokenizer, chat)
    elif chat != Chat():
        raise Refusal("--template has no effect on plain text. Leave it out.")
    data.store(Preparer(cache, tokenizer, bos))
    check_vocabulary(tokenizer, saved.spec.vocab_size, [data])
    manifest, isolate = data.stores[0].manifest, saved.packing.get("isolate_documents", False)

    if data.source.has_samples:
        data.pack(chat, tokenizer, seed=0)
        assert data.samples
        seq_len = seq_len or fine_tuning.row_length([data.samples.training], saved.spec.longest_row)
        fine_tuning.count_overlong(data, seq_len, chat)
        targets = int(data.samples.training.index["targets"].sum())
    else:
        seq_len = min(seq_len or min(saved.context_length, MAX_DEFAULT_SEQ_LEN), manifest.tokens)
        targets = manifest.tokens - (manifest.documents if isolate else 1)
    result = _measure(saved, data, seq_len, tokens, device)
    return result | {"bits_per_byte": result["loss"] / math.log(2) * targets / manifest.text_bytes}


def _evaluate_ids(
    saved: SavedModel, data: TokenData, seq_len: int | None, tokens: int | None, device: str | None
) -> dict[str, Any]:
    tokenizer = saved.tokenizer_if_any()
    isolate = saved.packing.get("isolate_documents", False)
    data.admit(saved.spec.vocab_size, isolate, tokenizer.eos_id if tokenizer else None)
    if data.samples:
        seq_len = seq_len or fine_tuning.row_length([data.samples.training], None)
        fine_tuning.count_overlong(data, seq_len, Chat())
    seq_len = seq_len or min(saved.context_length, MAX_DEFAULT_SEQ_LEN, data.size)
    return _measure(saved, data, seq_len, tokens, device) | {"bits_per_byte": None}


def _measure(
    saved: SavedModel, data: SourceData, seq_len: int, tokens: int | None, device: str | None
) -> dict[str, Any]:
    if seq_len > (saved.spec.position_table or math.inf):
        raise Refusal(f"The model has {saved.spec.position_table:,} positions. Lower --seq-len.")
    scorer, selection = _exact_scorer(saved, device), (data.samples or data.splits[0]).training
    rows, isolate = scorer.micro_batch_rows(seq_len), saved.packing.get("isolate_documents", False)
    result = score(scorer, evaluation_batches(selection, seq_len, tokens, rows, isolate))
    if not math.isfinite(result.loss):
        raise Refusal(f"{saved.reference} gives a loss of {result.loss}. Its weights are damaged.")
    return {
        "loss": result.loss,
        "perplexity": math.exp(min(result.loss, 700)),
        "tokens": result.tokens,
        "documents": data.counts["documents"],
        "seq_len": seq_len,
    }


def evaluate_choices(
    saved: SavedModel, source: Source, seq_len: int | None, device: str | None
) -> dict[str, Any]:
    context_length = min(seq_len or saved.context_length, saved.spec.position_table or sys.maxsize)
    return Quiz(read_questions(source), saved.tokenizer(), context_length).score(_exact_scorer(saved, device))


def _exact_scorer(saved: SavedModel, device: str | None) -> Scorer:
    hardware = detect(device)
    return Scorer(
        saved.load(hardware.device), "fp32", TokenCount(min(8192, FAST_MICRO_BATCH_TOKENS[hardware.kind]))
    )


def finite(value: float) -> float | None:
    """JSON has no NaN."""
    return value if math.isfinite(value) else None
