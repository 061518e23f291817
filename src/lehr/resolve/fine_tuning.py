"""What differs when a run has samples or starts from trained weights: its defaults, and its checks."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace

from lehr.config import ModelSpec, Run
from lehr.config.run import Chat, Phase
from lehr.config.trainable import condensed
from lehr.data.samples import Samples, rows_per_pass
from lehr.errors import Refusal
from lehr.formats.hf_config import nearest_type
from lehr.formats.hf_weights import names_in
from lehr.resolve.sources import SourceData

log = logging.getLogger(__name__)

SHORTEST_ROW, LONGEST_ROW = 128, 4096
FULL_SHARE, MOST_SAMPLES_PER_ROW = 0.98, 16
RATE, RATE_WIDTH = 1e-4, 768  # the rate falls with the width
LORA_RATE_FACTOR, HIGHEST_RATE = 10, 1e-3


def is_fine_tuning(run: Run) -> bool:
    """Trained weights that start on samples, or learn through LoRA."""
    on_samples = any(run.sources[name].has_samples for name in run.phases[0].source_names or run.sources)
    return bool(run.model and run.model.pretrained and (on_samples or run.lora))


def with_optimizer(run: Run) -> Run:
    """Most published weights were trained by AdamW, and fine-tune better with it."""
    if not (is_fine_tuning(run) and run.optimizer.is_left_open):
        return run
    return replace(run, optimizer=replace(run.optimizer, name="adamw"))


def with_lora(run: Run, spec: ModelSpec, has_new_tokens: bool) -> Run:
    """Adapters alone could not learn to write a token that the weights have never seen."""
    if not (lora := run.lora):
        return run
    if not (run.model and run.model.pretrained):
        raise Refusal("adapts trained weights. Name them with `model`, or remove it.", "lora")
    tables = ("embedding",) if spec.tie_embeddings else ("embedding", "head")
    train = (tables if has_new_tokens else ()) if lora.train is None else lora.train
    return replace(run, lora=replace(lora, alpha=lora.scale * lora.rank, train=train))


def with_frozen(run: Run, spec: ModelSpec) -> Run:
    """`freeze_hf` becomes a part of `freeze`."""
    if not run.freeze_hf:
        return run
    parts, frozen = names_in(spec, nearest_type(spec)).parts, set()
    for text in run.freeze_hf:
        if not (found := {name for key, names in parts.items() if text in key for name in names}):
            log.warning(f"No parameter's name contains `{text}`, so that freezes nothing.")
        frozen |= found
    return replace(run, freeze=(*run.freeze, *condensed(frozen, spec.parameters())), freeze_hf=())


def peak_rate(run: Run, spec: ModelSpec) -> float:
    return min(HIGHEST_RATE, RATE * RATE_WIDTH / spec.hidden_size * (LORA_RATE_FACTOR if run.lora else 1))


def is_all_samples(phase: Phase, sources: Mapping[str, SourceData]) -> bool:
    return all(sources[name].samples for name in phase.source_names)


def samples_of(phase: Phase, sources: Mapping[str, SourceData]) -> list[Samples]:
    """Of the phase's sources that have samples, and are stored."""
    parts = (sources[name].samples for name in phase.source_names)
    return [part.training for part in parts if part]


def row_length(parts: list[Samples], context_length: int | None) -> int:
    """Long enough for every sample and for full rows, as far as the model allows."""
    longest = max(int(part.index["length"].max()) for part in parts)
    if not any(part.packs for part in parts):
        return longest
    length = 2 ** math.ceil(math.log2(max(SHORTEST_ROW, longest)))
    limit, ample = min(LONGEST_ROW, context_length or LONGEST_ROW), MOST_SAMPLES_PER_ROW * _mean_length(parts)

    def is_loose(part: Samples) -> bool:
        """A last row that is not full does not count, as longer rows would not help it."""
        return part.table(length).tokens < FULL_SHARE * length * (len(part.table(length).rows) - 1)

    while length < min(limit, ample) and any(map(is_loose, parts)):
        length *= 2
    return min(length, limit)


def tokens_per_step(parts: list[Samples], seq_len: int) -> int:
    """About 16 samples a step for a thousand of them, and 128 from 65,000 on."""
    samples = min(128, math.sqrt(sum(map(len, parts))) / 2)
    return seq_len * 2 ** max(0, round(math.log2(samples * min(_mean_length(parts), seq_len) / seq_len)))


def epochs(parts: list[Samples]) -> int:
    count = sum(map(len, parts))
    return 3 if count < 10_000 else 2 if count < 100_000 else 1


def _mean_length(parts: list[Samples]) -> float:
    return sum(part.tokens for part in parts) / sum(map(len, parts))


def pass_tokens(phase: Phase, tokens_per_step: int, sources: Mapping[str, SourceData]) -> dict[str, int]:
    """The rows of one pass over each of the phase's sources of samples, in tokens."""
    seq_len, is_alone, tokens = phase.seq_len or 1, len(phase.source_names) == 1, {}
    for name in phase.source_names:
        if split := sources[name].samples:
            rows = len(split.training.table(seq_len, bool(phase.samples_per_step)).rows)
            whole = rows_per_pass(rows, tokens_per_step // seq_len, is_alone) * seq_len
            is_short = is_alone and phase.round_epochs == "down" and whole > rows * seq_len
            tokens[name] = whole - tokens_per_step * is_short
    return tokens


def check_rows(run: Run, sources: Mapping[str, SourceData]) -> None:
    uses = ((name, p.seq_len, bool(p.samples_per_step)) for p in run.phases for name in p.source_names)
    for name, seq_len, alone in dict.fromkeys(uses):
        if (split := sources[name].samples) and seq_len and split.training.cuts:
            count_overlong(sources[name], seq_len, run.chat or Chat(), alone)


def count_overlong(data: SourceData, seq_len: int, chat: Chat, alone: bool = False) -> None:
    """Refuses a source of which nothing fits a row."""
    assert data.samples
    samples = data.samples.training
    table = samples.table(seq_len, alone)
    if not table.overlong:
        return
    longest = int(samples.index["length"].argmax())
    problem = f"{table.overlong:,} of {len(samples):,} samples are longer than seq_len {seq_len:,}"
    problem += f" (up to {samples.index['length'][longest]:,} tokens, at {next(samples.origins([longest]))})"
    if not samples.packs:
        raise Refusal(f"{problem}, and prepared rows are never cut. Raise `seq_len`.", data.key)
    if chat.overlong == "refuse" or not table.rows:
        raise Refusal(f"{problem}. Raise `seq_len`, or choose another `chat.overlong`.", data.key)
    dropped = len(samples) - sum(map(len, table.rows))
    outcomes = [f"{dropped:,} are dropped"] * bool(dropped)
    if cut := table.overlong - dropped:
        outcomes.append(f"{cut:,} are cut, {table.answers_cut:,} of them within an answer")
    log.warning(f"{data.key}: {problem}: {', and '.join(outcomes)}.")
