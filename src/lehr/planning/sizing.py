"""How much to train when the user does not say: model size, row length, batch and budget."""

import math
from collections.abc import Mapping
from dataclasses import replace

from lehr.config import PRESETS, ModelSpec, Run
from lehr.config.model import Model
from lehr.config.run import Phase
from lehr.data.kinds.tasks import TaskData
from lehr.data.samples import mean_length, row_length
from lehr.data.source import Reading, SampleSizes, SourceData
from lehr.errors import Refusal
from lehr.planning.estimates import cost
from lehr.values import exact

MAX_EPOCHS = 4  # repeated text is nearly as good as new up to here (Muennighoff et al., 2023)
TOKENS_PER_PARAMETER = 20  # the most that is chosen
MIN_TOKENS_PER_PARAMETER = 8  # below this, a smaller model ends with a lower loss
MIN_STEPS = 20
SECONDS = {"cpu": 240, "mps": 240, "cuda": 1200}  # of training, when the size is left open

Sources = Mapping[str, SourceData]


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
    by_width = {256: 256, 512: 512, 1024: 2048}
    usual = next((length for width, length in by_width.items() if spec.hidden_size <= width), 4096)
    return min(usual, spec.longest_row or usual)


def usual_batch(total: float, multiple: int) -> int:
    """A batch that grows with the root of the budget: 4,096 tokens for 3M, 131,072 for 3B."""
    return multiple * 2 ** max(0, round(math.log2(2.4 * math.sqrt(max(1, total)) / multiple)))


def fill_phases(run: Run, spec: ModelSpec, sources: Sources, most_tokens: int | None) -> Run:
    """Everything but the number of steps. `most_tokens` bounds a budget that is left open."""
    sizes = {name: data.size for name, data in sources.items()}
    mixed = [
        replace(phase, name=name, mix=phase.mix or _by_size(sizes, phase.sources), sources=None)
        for name, phase in zip(run.phase_names, run.phases, strict=True)
    ]
    usual = min(TOKENS_PER_PARAMETER * spec.parameter_count, most_tokens or math.inf)
    open_budget = int(min(usual, _most_epochs(run) * _epoch_tokens(mixed[0], sizes)))
    total = sum(
        phase.tokens or (phase.epochs or 0) * _epoch_tokens(phase, sizes) or open_budget for phase in mixed
    )
    seq_lens = [phase.seq_len or _usual_row(phase, run, spec, sources) for phase in mixed]
    phases = []
    for index, seq_len in enumerate(seq_lens):
        _check_seq_len(seq_len, spec, f"phases.{index}.seq_len")
        phase = _with_rows(mixed[index], seq_len, run, sources)
        if not run.phases[index].mix:
            phase = _with_usual_mix(phase, seq_len, sources)
        phases.append(phase)
    sharing = [seq_len for seq_len, phase in zip(seq_lens, phases, strict=True) if not phase.tokens_per_step]
    batch = run.tokens_per_step or (usual_batch(total, math.lcm(*sharing)) if sharing else None)
    if not phases[0].has_budget:
        steps = open_budget // (phases[0].tokens_per_step or batch or 1)
        phases[0] = _with_budget(phases[0], steps, run, sources)
    return replace(
        run,
        phases=tuple(phases),
        tokens_per_step=batch,
        samples_per_step=None,  # each phase has its own now
        chunk_length=run.chunk_length or max(seq_lens),
    )


def check_rows(run: Run, sources: Sources) -> None:
    """Once for each source and shape of row."""
    uses = (
        (name, Reading(phase.seq_len or 1, sample_per_row=bool(phase.samples_per_step)))
        for phase in run.phases
        for name in phase.source_names
    )
    for name, reading in dict.fromkeys(uses):
        sources[name].check_rows(reading)


def in_steps(run: Run, sources: Sources) -> Run:
    """Each phase's smallest budget, rounded down to whole steps. Epochs of samples round up, to take all."""
    phases = []
    for index, phase in enumerate(run.phases):
        batch = phase.tokens_per_step or run.tokens_per_step or 1
        budgets = {
            "steps": phase.steps,
            "tokens": phase.tokens // batch if phase.tokens else None,
            "epochs": _steps_in_epochs(phase, phase.epochs, batch, run, sources) if phase.epochs else None,
        }
        steps, key = min((steps, key) for key, steps in budgets.items() if steps is not None)
        if steps == 0:
            unit = "samples" if phase.samples_per_step else "tokens"
            problem = f"this is less than one step of {phase.samples_per_step or batch:,} {unit}."
            raise Refusal(f"{problem} Raise it, or lower {unit}_per_step.", f"phases.{index}.{key}")
        phases.append(replace(phase, steps=steps, tokens=None, epochs=None))
    return replace(run, phases=tuple(phases))


def _steps_in_epochs(phase: Phase, epochs: float, batch: int, run: Run, sources: Sources) -> int:
    seq_len = phase.seq_len or 1
    reading = Reading(
        seq_len=seq_len,
        rows_per_step=batch // seq_len,
        chunk_length=run.chunk_length or seq_len,
        sample_per_row=bool(phase.samples_per_step),
        is_only_source=len(phase.source_names) == 1,
        drops_short_step=phase.round_epochs == "down",
    )
    lengths = {name: sources[name].epoch_tokens(reading) for name in phase.source_names}
    steps = exact(epochs) * _epoch_tokens(phase, lengths) / batch
    may_repeat = all(run.sources[name].repeat for name in phase.source_names)
    return math.ceil(steps) if _sample_sizes(phase, sources) and may_repeat else math.floor(steps)


def _usual_row(phase: Phase, run: Run, spec: ModelSpec, sources: Sources) -> int:
    """The longest that its sources ask for, as far as that divides its batch."""
    teacher = run.objective_of(phase).teacher_spec
    if teacher and teacher.longest_row:
        spec = replace(spec, context_length=min(teacher.longest_row, spec.longest_row or teacher.longest_row))
    tasks = [data for name in phase.source_names if isinstance(data := sources[name], TaskData)]
    if tasks:
        longest = max(data.longest_prompt for data in tasks) + (run.objective_of(phase).max_tokens or 1)
        return min(longest, spec.longest_row or longest)
    samples = _sample_sizes(phase, sources)
    longest = row_length(samples, spec.longest_row) if samples else 0
    if not _is_all_samples(phase, sources):
        tokens = sum(data.size for data in sources.values())
        fed = max(16, 2 ** int(math.log2(max(1, tokens / 16))))
        longest = max(longest, min(usual_seq_len(spec), fed))
    batch = phase.tokens_per_step or run.tokens_per_step
    if not batch or run.samples_in(phase):
        return longest
    return next(length for length in range(longest, 0, -1) if batch % length == 0)


def _check_seq_len(seq_len: int, spec: ModelSpec, key: str) -> None:
    if spec.longest_row and seq_len > spec.longest_row:
        limit = "position_table" if spec.longest_row == spec.position_table else "context_length"
        raise Refusal(f"{seq_len} is more than the model's {limit}, {spec.longest_row}. Lower it.", key)


def _with_rows(phase: Phase, seq_len: int, run: Run, sources: Sources) -> Phase:
    """With its row length and, if it has samples alone, a batch that suits them."""
    if samples := run.samples_in(phase):
        return replace(phase, seq_len=seq_len, samples_per_step=samples, tokens_per_step=samples * seq_len)
    if phase.tokens_per_step or run.tokens_per_step or not _is_all_samples(phase, sources):
        return replace(phase, seq_len=seq_len)
    batch = _batch_of_samples(_sample_sizes(phase, sources), seq_len)
    return replace(phase, seq_len=seq_len, tokens_per_step=batch)


def _batch_of_samples(parts: list[SampleSizes], seq_len: int) -> int:
    """In tokens. About 16 samples a step for a thousand of them, and 128 from 65,000 on."""
    samples = min(128, math.sqrt(sum(map(len, parts))) / 2)
    return seq_len * 2 ** max(0, round(math.log2(samples * min(mean_length(parts), seq_len) / seq_len)))


def _with_usual_mix(phase: Phase, seq_len: int, sources: Sources) -> Phase:
    """An epoch then takes every row of every source."""
    reading = Reading(seq_len, sample_per_row=bool(phase.samples_per_step))
    weights = {name: sources[name].usual_weight(reading) for name in phase.source_names}
    return replace(phase, mix=_by_size(weights))


def _with_budget(phase: Phase, steps: int, run: Run, sources: Sources) -> Phase:
    """Samples are trained on for whole epochs. `steps` are what the model and the text are good for."""
    samples = _sample_sizes(phase, sources)
    if _is_all_samples(phase, sources):
        # A second epoch of preferences is learnt by heart, while a task gets new answers each time.
        is_preference = any(run.sources[name].kind in ("pairs", "labelled") for name in phase.source_names)
        repeats = _may_repeat(run) and not is_preference
        return replace(phase, epochs=_epochs_of_samples(sum(map(len, samples))) if repeats else 1)
    if samples and _is_pretrained(run):
        return replace(phase, epochs=1)
    return replace(phase, steps=max(steps, MIN_STEPS if _most_epochs(run) > 1 else 1))


def _epochs_of_samples(count: int) -> int:
    if count < 10_000:
        return 3
    return 2 if count < 100_000 else 1


def _most_epochs(run: Run) -> int:
    return MAX_EPOCHS if _may_repeat(run) and not _is_pretrained(run) else 1


def _may_repeat(run: Run) -> bool:
    return all(source.repeat for source in run.sources.values())


def _is_pretrained(run: Run) -> bool:
    return bool(run.model and run.model.pretrained)


def _sample_sizes(phase: Phase, sources: Sources) -> list[SampleSizes]:
    found = (sources[name].sample_sizes for name in phase.source_names)
    return [sizes for sizes in found if sizes is not None]


def _is_all_samples(phase: Phase, sources: Sources) -> bool:
    return len(_sample_sizes(phase, sources)) == len(phase.source_names)


def _by_size(sizes: Mapping[str, int], names: tuple[str, ...] | None = None) -> dict[str, float]:
    names = names or tuple(sizes)
    return {name: float(sizes[name]) if len(names) > 1 else 1.0 for name in names}


def _epoch_tokens(phase: Phase, sizes: Mapping[str, int]) -> int:
    """An epoch is over when the first source of the mix is used up."""
    weights = {name: exact(weight) for name, weight in (phase.mix or {}).items() if weight}
    return int(sum(weights.values()) * min(sizes[name] / weight for name, weight in weights.items()))
