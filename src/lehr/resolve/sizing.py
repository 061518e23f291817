"""How much to train when the user does not say: model size, row length, batch and budget."""

import math
from collections.abc import Mapping
from dataclasses import replace

from lehr.config import PRESETS, ModelSpec, Run
from lehr.config.model import Model
from lehr.config.run import Phase
from lehr.errors import Refusal
from lehr.planning.estimates import cost
from lehr.resolve import fine_tuning
from lehr.resolve.sources import SourceData
from lehr.values import exact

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
    return min(usual, spec.longest_row or usual)


def fill_phases(run: Run, spec: ModelSpec, sources: Mapping[str, SourceData], most_tokens: int | None) -> Run:
    """Everything but the number of steps. `most_tokens` bounds a budget that is left open."""
    sizes = {name: data.size for name, data in sources.items()}
    is_pretrained = bool(run.model and run.model.pretrained)
    epochs = MAX_EPOCHS if all(data.source.repeat for data in sources.values()) and not is_pretrained else 1
    phases = [
        replace(phase, mix=phase.mix or _by_size(sizes, phase.sources), sources=None) for phase in run.phases
    ]
    usual = min(TOKENS_PER_PARAMETER * spec.parameter_count, most_tokens or math.inf)
    open_budget = int(min(usual, epochs * _epoch_tokens(phases[0], sizes)))
    total = sum(
        phase.tokens or (phase.epochs or 0) * _epoch_tokens(phase, sizes) or open_budget for phase in phases
    )

    for index, (name, phase) in enumerate(zip(run.phase_names, phases, strict=True)):
        phases[index] = phase = _with_rows(replace(phase, name=name), run, spec, sources)
        if not run.phases[index].mix:  # an epoch then takes every row of every source
            rows = fine_tuning.pass_tokens(phase, phase.seq_len or 1, sources)
            phases[index] = replace(phase, mix=_by_size(sizes | rows, run.phases[index].sources))
        if (phase.seq_len or 0) > (spec.longest_row or math.inf):
            limit = "position_table" if spec.longest_row == spec.position_table else "context_length"
            problem = f"{phase.seq_len} is more than the model's {limit}, {spec.longest_row}."
            raise Refusal(f"{problem} Lower it.", f"phases.{index}.seq_len")
    if not phases[0].has_budget and fine_tuning.is_all_samples(phases[0], sources):
        passes = fine_tuning.epochs(fine_tuning.samples_of(phases[0], sources))
        phases[0] = replace(phases[0], epochs=passes if all(d.source.repeat for d in sources.values()) else 1)
    elif not phases[0].has_budget and is_pretrained and fine_tuning.samples_of(phases[0], sources):
        phases[0] = replace(phases[0], epochs=1)
    lengths = [phase.seq_len or 1 for phase in phases if not phase.tokens_per_step]
    batch = run.tokens_per_step or (usual_batch(total, math.lcm(*lengths)) if lengths else None)
    if not phases[0].has_budget:
        steps = open_budget // (phases[0].tokens_per_step or batch or 1)
        phases[0] = replace(phases[0], steps=max(steps, MIN_STEPS if epochs > 1 else 1))
    longest = max(phase.seq_len or 1 for phase in phases)
    run = replace(run, samples_per_step=None)  # each phase has its own now
    return replace(run, phases=tuple(phases), tokens_per_step=batch, chunk_length=run.chunk_length or longest)


def _with_rows(phase: Phase, run: Run, spec: ModelSpec, sources: Mapping[str, SourceData]) -> Phase:
    """With its row length and, if it has samples alone, a batch that suits them."""
    samples, parts = run.samples_in(phase), fine_tuning.samples_of(phase, sources)
    batch = None if samples else phase.tokens_per_step or run.tokens_per_step
    lengths = [fine_tuning.row_length(parts, spec.longest_row)] if parts else []
    if not (is_all_samples := fine_tuning.is_all_samples(phase, sources)):
        tokens = sum(data.size for data in sources.values())
        lengths.append(min(usual_seq_len(spec), max(16, 2 ** int(math.log2(max(1, tokens / 16))))))
    dividing = (length for length in range(max(lengths), 0, -1) if (batch or length) % length == 0)
    seq_len = phase.seq_len or next(dividing)
    if samples:
        return replace(phase, seq_len=seq_len, samples_per_step=samples, tokens_per_step=samples * seq_len)
    own_batch = fine_tuning.tokens_per_step(parts, seq_len) if is_all_samples and not batch else None
    return replace(phase, seq_len=seq_len, tokens_per_step=phase.tokens_per_step or own_batch)


def in_steps(
    run: Run, pass_tokens: Mapping[str, int], sources: Mapping[str, SourceData] | None = None
) -> Run:
    """Each phase's smallest budget, rounded down to whole steps. Epochs of samples round up, to take all."""
    phases = []
    for index, phase in enumerate(run.phases):
        batch = phase.tokens_per_step or run.tokens_per_step
        assert batch
        budgets = {"steps": phase.steps, "tokens": phase.tokens and phase.tokens // batch}
        if phase.epochs:
            rows = fine_tuning.pass_tokens(phase, batch, sources) if sources else {}
            whole = exact(phase.epochs) * _epoch_tokens(phase, {**pass_tokens, **rows}) / batch
            may_repeat = all(run.sources[name].repeat for name in phase.source_names)
            budgets["epochs"] = math.ceil(whole) if rows and may_repeat else math.floor(whole)
        steps, key = min((steps, key) for key, steps in budgets.items() if steps is not None)
        if steps == 0:
            size, unit = (phase.samples_per_step, "samples") if phase.samples_per_step else (batch, "tokens")
            problem = f"this is less than one step of {size:,} {unit}. Raise it, or lower {unit}_per_step."
            raise Refusal(problem, f"phases.{index}.{key}")
        phases.append(replace(phase, steps=steps, tokens=None, epochs=None))
    return replace(run, phases=tuple(phases))


def _by_size(sizes: Mapping[str, int], names: tuple[str, ...] | None = None) -> dict[str, float]:
    return {name: float(sizes[name]) if len(names or sizes) > 1 else 1.0 for name in names or sizes}


def _epoch_tokens(phase: Phase, sizes: Mapping[str, int]) -> int:
    """An epoch is over when the first source of the mix is used up."""
    weights = {name: exact(weight) for name, weight in (phase.mix or {}).items() if weight}
    return int(sum(weights.values()) * min(sizes[name] / weight for name, weight in weights.items()))


def usual_batch(total: float, multiple: int) -> int:
    """A batch that grows with the root of the budget: 4,096 tokens for 3M, 131,072 for 3B."""
    return multiple * 2 ** max(0, round(math.log2(2.4 * math.sqrt(max(1, total)) / multiple)))
