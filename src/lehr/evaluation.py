"""Held-out loss. The rows are fixed and nothing is random, so the same weights give the same number."""

import math
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from lehr.config.chat import Chat
from lehr.config.sources import Source
from lehr.corpus.recognise import list_source
from lehr.corpus.vocabulary import check_table_size, for_scoring
from lehr.data.batch import Batch
from lehr.data.batches import evaluation_batches
from lehr.data.cache import Cache
from lehr.data.choices import read_questions
from lehr.data.preferences import Preferences
from lehr.data.prepare import Preparer
from lehr.data.source import Encoder, Lookup, Opening, Reading, SourceData
from lehr.engine.scorer import Scorer
from lehr.errors import Refusal
from lehr.hardware import detect
from lehr.multiple_choice import Quiz
from lehr.objectives.preference import TIE
from lehr.planning.layouts import FAST_MICRO_BATCH_TOKENS
from lehr.resolve.job import Job
from lehr.saved import SavedModel
from lehr.values import IGNORED, TokenCount

MIN_SHARE = 0.05  # of the evaluation's tokens, so that a source with a small weight has a usable loss too
MAX_DEFAULT_SEQ_LEN = 2048
SAMPLES_AT_ONCE = 16  # of preferences, which share a width


class Abandoned(Exception):
    """The run was asked to stop during an evaluation."""


@dataclass(frozen=True)
class Score:
    loss: float
    tokens: int


def score(scorer: Scorer, batches: Iterable[Batch], should_stop: Callable[[], bool] = lambda: False) -> Score:
    sums = []
    tokens = 0
    for batch in batches:
        if should_stop():
            raise Abandoned
        sums.append(scorer.evaluate(batch))
        tokens += batch.supervised
    return Score(math.fsum(torch.stack(sums).tolist()) / max(1, tokens), tokens)


class Evaluator:
    """All that a run measures at an evaluation."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._held_out = job.corpus.held_out(job.run, job.plan)
        context_length = job.record.context_length(job.plan.steps)
        questions = job.corpus.listings.questions
        self._quizzes = {name: Quiz(each, job.tokenizer, context_length) for name, each in questions.items()}
        self.has_work = bool(self._held_out or self._quizzes)

    def is_due(self, step: int) -> bool:
        """At its interval, and at the end of each phase."""
        if not self._job.evaluation.every:
            return False
        return step % self._job.evaluation.every == 0 or step == self._job.plan.phase(step).last_step

    def evaluate(self, scorer: Scorer, should_stop: Callable[[], bool]) -> dict[str, Any]:
        def between_batches() -> None:
            if should_stop():
                raise Abandoned

        results = self._losses(scorer, should_stop) if self._held_out else {}
        choices = {name: quiz.score(scorer, between_batches) for name, quiz in self._quizzes.items()}
        return results | {"eval_choices": choices} if choices else results

    def _losses(self, scorer: Scorer, should_stop: Callable[[], bool]) -> dict[str, Any]:
        least_share = min(MIN_SHARE, 1 / len(self._held_out))
        isolate = self._job.run.isolate_documents
        losses = {}
        for held_out in self._held_out:
            tokens = math.ceil(self._job.evaluation.tokens * max(held_out.weight, least_share))
            rows = scorer.micro_batch_rows(held_out.seq_len)
            batches = evaluation_batches(held_out.portion, held_out.seq_len, tokens, rows, isolate)
            losses[held_out.name] = score(scorer, batches, should_stop).loss
        overall = sum(held_out.weight * losses[held_out.name] for held_out in self._held_out)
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
    reference: SavedModel | None = None,
) -> dict[str, Any]:
    """In fp32, on the source's documents joined as they were in training, or on its samples' answers.

    Of preferences the loss is that of the desirable answers, and the others are compared with them.
    """
    isolate = saved.packing.get("isolate_documents", False)
    data = _open_for(saved, source, chat or Chat(), isolate)
    usual = min(saved.context_length, MAX_DEFAULT_SEQ_LEN)
    seq_len = data.scoring_seq_len(seq_len, usual, saved.spec.longest_row)
    data.check_rows(Reading(seq_len))
    if seq_len > (saved.spec.position_table or math.inf):
        raise Refusal(f"The model has {saved.spec.position_table:,} positions. Lower --seq-len.")
    comparison: dict[str, Any] = {}
    if isinstance(data.training, Preferences):
        result, comparison = _compare(saved, reference, data.training, seq_len, tokens, device)
    elif reference:
        raise Refusal("--reference is for pairs or labelled answers. Leave it out.")
    else:
        scorer = exact_scorer(saved, device)
        rows = scorer.micro_batch_rows(seq_len)
        result = score(scorer, evaluation_batches(data.training, seq_len, tokens, rows, isolate))
    if not math.isfinite(result.loss):
        raise Refusal(f"{saved.reference} gives a loss of {result.loss}. Its weights are damaged.")
    density = data.targets_per_byte(isolate)
    return {
        "loss": result.loss,
        "perplexity": math.exp(min(result.loss, 700)),
        "tokens": result.tokens,
        "documents": data.describe()["documents"],
        "seq_len": seq_len,
        "bits_per_byte": None if density is None else result.loss / math.log(2) * density,
    } | comparison


def _compare(
    saved: SavedModel,
    reference: SavedModel | None,
    samples: Preferences,
    seq_len: int,
    tokens: int | None,
    device: str | None,
) -> tuple[Score, dict[str, Any]]:
    """By each answer's mean log-probability and, with a reference, by its log-ratio to that."""
    if reference and saved.tokenizer().backend.get_vocab() != reference.tokenizer().backend.get_vocab():
        raise Refusal(f"{reference.reference} has other tokens. Name the model that this one began as.")
    numbers = samples.evenly_spaced(seq_len, tokens)
    numbers = np.array(sorted(numbers, key=lambda number: max(samples.sample(number, seq_len).row_lengths)))
    groups = np.split(numbers, range(SAMPLES_AT_ONCE, len(numbers), SAMPLES_AT_ONCE))

    def rows_of(model: SavedModel) -> np.ndarray:
        scorer = exact_scorer(model, device)
        parts = [
            [-scorer.row_losses(rows).cpu().numpy(), (rows.labels != IGNORED).sum(1), rows.given["desirable"]]
            for rows in (samples.batch(group, seq_len) for group in groups)
        ]
        found = np.concatenate(parts, 1)
        if not np.isfinite(found).all():
            raise Refusal(f"{model.reference} gives a loss that is not finite. Its weights are damaged.")
        return found

    sums, lengths, desirable = rows_of(saved)
    good = desirable > 0
    are_pairs = samples.rows_per_sample == 2

    def judged(prefix: str, values: np.ndarray, can_judge_alone: bool) -> dict[str, float | None]:
        gains = values[good] - values[~good] if are_pairs else np.where(good, values, -values)
        has_both = good.any() and not good.all()
        return {
            f"{prefix}accuracy": float((gains > TIE).mean()) if are_pairs or can_judge_alone else None,
            f"{prefix}margin": float(values[good].mean() - values[~good].mean()) if has_both else None,
        }

    figures = {"samples": len(numbers), **judged("preference_", sums / lengths, can_judge_alone=False)}
    if reference:
        figures |= judged("reward_", sums - rows_of(reference)[0], can_judge_alone=True)
    targets = int(lengths[good].sum())
    return Score(-float(sums[good].sum()) / max(1, targets), targets), figures


def _open_for(saved: SavedModel, source: Source, chat: Chat, isolate: bool) -> SourceData:
    cache = Cache()
    table_size = saved.spec.vocab_size
    listing = list_source("--data", source, Lookup(cache, for_evaluation=True, read_whole=True))
    if listing.source.kind == "tasks":
        raise Refusal("Tasks have no loss. Name them with --answers.")
    if listing.source.has_tokens:
        own = saved.tokenizer_if_any()  # only to tell where documents end
        encoder = Encoder(own, Preparer(cache, own, []), chat) if own else None
        return listing.open(Opening(table_size, encoder, isolate))
    tokenizer = saved.tokenizer()
    bos = [] if saved.packing.get("separators", "eos") == "eos" else tokenizer.leading_ids
    if listing.needs_template:
        tokenizer, chat = for_scoring(tokenizer, chat)
    elif chat != Chat():
        raise Refusal("--template has no effect on plain text. Leave it out.")
    encoder = Encoder(tokenizer, Preparer(cache, tokenizer, bos), chat)
    data = listing.open(Opening(table_size, encoder, isolate))
    check_table_size(tokenizer, table_size, [data])
    return data


def evaluate_choices(
    saved: SavedModel, source: Source, seq_len: int | None, device: str | None
) -> dict[str, Any]:
    quiz = Quiz(read_questions(source), saved.tokenizer(), scoring_length(saved, seq_len))
    return quiz.score(exact_scorer(saved, device))


def scoring_length(saved: SavedModel, seq_len: int | None) -> int:
    return min(seq_len or saved.context_length, saved.spec.position_table or sys.maxsize)


def exact_scorer(saved: SavedModel, device: str | None) -> Scorer:
    hardware = detect(device)
    return Scorer.of(
        saved.load(hardware.device), "fp32", TokenCount(min(8192, FAST_MICRO_BATCH_TOKENS[hardware.kind]))
    )


def finite(value: float) -> float | None:
    """JSON has no NaN."""
    return value if math.isfinite(value) else None
