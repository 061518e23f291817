"""How much to train when the user does not say: model size, row length, batch and budget."""

import math
from collections.abc import Mapping
from dataclasses import replace

from lehr.config import PRESETS, ModelSpec, Run
from lehr.config.model import Model
from lehr.config.run import Phase
from lehr.config.values import exact
from lehr.errors import Refusal
from lehr.resolve.estimates import cost
from lehr.resolve.sources import SourceData

MAX_EPOCHS = 4  # repeated text is nearly as good as new up to here (Muennighoff et al., 2023)
TOKENS_PER_PARAMETER = 20  # the most that is chosen
MIN_TOKENS_PER_PARAMETER = 8  # below this, a smaller model ends with a lower loss
MIN_STEPS = 20
SECONDS = {"cpu": 240, "mps": 240, "cuda": 1200}  # of training, when the size is left open


def choose_preset(data_tokens: int, flops: float) -> str:
    """The largest that the data and the budget of `flops` can both feed."""

    def is_fed(name: str) -> bool:
        spec = Model(name).spec()
        tokens = min(MAX_EPOCHS * data_tokens, affordable_tokens(spec, flops))
        return tokens >= MIN_TOKENS_PER_PARAMETER * spec.parameter_count

    return next(filter(is_fed, reversed(PRESETS)), next(iter(PRESETS)))


def affordable_tokens(spec: ModelSpec, flops: float) -> int:
    return int(flops / cost(spec, usual_seq_len(spec)))


def usual_seq_len(spec: ModelSpec) -> int:
    width = spec.hidden_size
    usual = 256 if width <= 256 else 512 if width <= 512 else 2048 if width <= 1024 else 4096
    return min(usual, spec.context_length or usual)


def fill_phases(run: Run, spec: ModelSpec, sources: Mapping[str, SourceData], most_tokens: int | None) -> Run:
    """Everything but the number of steps. `most_tokens` bounds a budget that is left open."""
    sizes = {name: data.size for name, data in sources.items()}
    is_pretrained = bool(run.model and run.model.pretrained)
    epochs = MAX_EPOCHS if all(data.source.repeat for data in sources.values()) and not is_pretrained else 1
    phases = [replace(phase, mix=phase.mix or _by_size(sizes)) for phase in run.phases]
    usual = min(TOKENS_PER_PARAMETER * spec.parameter_count, most_tokens or math.inf)
    open_budget = int(min(usual, epochs * _epoch_tokens(phases[0], sizes)))
    total = sum(
        phase.tokens or (phase.epochs or 0) * _epoch_tokens(phase, sizes) or open_budget for phase in phases
    )

    for index, (name, phase) in enumerate(zip(run.phase_names, phases, strict=True)):
        batch = phase.tokens_per_step or run.tokens_per_step
        seq_len = phase.seq_len or _seq_len(spec, sum(sizes.values()), batch)
        if seq_len > (spec.context_length or seq_len):
            problem = f"{seq_len} is more than the model's context_length, {spec.context_length}."
            raise Refusal(f"{problem} Lower it, or raise `model.context_length`.", f"phases.{index}.seq_len")
        phases[index] = replace(phase, name=name, seq_len=seq_len)
    lengths = [phase.seq_len or 1 for phase in phases if not phase.tokens_per_step]
    batch = run.tokens_per_step or (_tokens_per_step(total, math.lcm(*lengths)) if lengths else None)
    if not phases[0].has_budget:
        steps = open_budget // (phases[0].tokens_per_step or batch or 1)
        phases[0] = replace(phases[0], steps=max(steps, MIN_STEPS if epochs > 1 else 1))
    longest = max(phase.seq_len or 1 for phase in phases)
    return replace(run, phases=tuple(phases), tokens_per_step=batch, chunk_length=run.chunk_length or longest)


def in_steps(run: Run, pass_tokens: Mapping[str, int]) -> Run:
    """Each phase's smallest budget, rounded down to whole steps."""
    phases = []
    for index, phase in enumerate(run.phases):
        batch = phase.tokens_per_step or run.tokens_per_step
        assert batch
        budgets = {"steps": phase.steps, "tokens": phase.tokens and phase.tokens // batch}
        if phase.epochs:
            budgets["epochs"] = int(exact(phase.epochs) * _epoch_tokens(phase, pass_tokens) // batch)
        steps, key = min((steps, key) for key, steps in budgets.items() if steps is not None)
        if steps == 0:
            raise Refusal(
                f"this is less than one step of {batch:,} tokens. Raise it, or lower tokens_per_step.",
                f"phases.{index}.{key}",
            )
        phases.append(replace(phase, steps=steps, tokens=None, epochs=None))
    return replace(run, phases=tuple(phases))


def _by_size(sizes: Mapping[str, int]) -> dict[str, float]:
    return {name: float(size) if len(sizes) > 1 else 1.0 for name, size in sizes.items()}


def _epoch_tokens(phase: Phase, sizes: Mapping[str, int]) -> int:
    """An epoch is over when the first source of the mix is used up."""
    weights = {name: exact(weight) for name, weight in (phase.mix or {}).items() if weight}
    return int(sum(weights.values()) * min(sizes[name] / weight for name, weight in weights.items()))


def _seq_len(spec: ModelSpec, data_tokens: int, batch: int | None) -> int:
    longest = min(usual_seq_len(spec), max(16, 2 ** int(math.log2(max(1, data_tokens / 16)))))
    if batch is None:
        return longest
    return next(length for length in range(min(batch, longest), 0, -1) if batch % length == 0)


def _tokens_per_step(total: float, multiple: int) -> int:
    """A batch that grows with the root of the budget: 4,096 tokens for 3M, 131,072 for 3B."""
    return multiple * 2 ** max(0, round(math.log2(2.4 * math.sqrt(max(1, total)) / multiple)))
