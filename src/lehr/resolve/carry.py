"""What was chosen once stays chosen: a key that a request leaves open takes the run folder's value."""

from dataclasses import replace

from lehr.config import Plan, Run
from lehr.config.model import Model
from lehr.config.run import Optimizer, Phase, Source, Tokenizer
from lehr.config.schedule import Schedule
from lehr.resolve.recipe import filled


def carry_choices(request: Run, earlier: Run, step: int) -> Run:
    over = [phase.last_step <= step for phase in Plan(earlier).phases]
    same_sources = request.sources.keys() == earlier.sources.keys()
    phases = list(request.phases)
    for index, (phase, old) in enumerate(zip(request.phases, earlier.phases, strict=False)):
        # A mix that is left open takes in a new source, as long as its phase has steps to go.
        keeps_mix = (same_sources or over[index]) and (old.mix or {}).keys() <= request.sources.keys()
        phases[index] = _phase(phase, old, keeps_mix)
    needs_overall = not all(phase.lr for phase in phases)
    return replace(
        request,
        tokenizer=_tokenizer(request.tokenizer or Tokenizer(), earlier.tokenizer or Tokenizer()),
        model=_model(request.model or Model(), earlier.model or Model()),
        sources=_sources(request.sources, earlier.sources),
        chunk_length=request.chunk_length or earlier.chunk_length,
        tokens_per_step=request.tokens_per_step or earlier.tokens_per_step,
        optimizer=_optimizer(request.optimizer, earlier.optimizer),
        lr=_schedule(request.lr or Schedule(), earlier.lr) if needs_overall else None,
        phases=tuple(phases),
        eval=replace(
            filled(request.eval, every=earlier.eval.every, tokens=earlier.eval.tokens),
            sources=_sources(request.eval.sources, earlier.eval.sources),
        ),
    )


def _phase(phase: Phase, old: Phase, keeps_mix: bool) -> Phase:
    return replace(
        phase,
        steps=phase.steps if phase.has_budget else old.steps,
        seq_len=phase.seq_len or old.seq_len,
        mix=phase.mix or (old.mix if keeps_mix else None),
        lr=phase.lr and _schedule(phase.lr, old.lr),
    )


def _schedule(schedule: Schedule, old: Schedule | None) -> Schedule:
    if old is None:
        return schedule
    schedule = filled(schedule, peak=old.peak, warmup=old.warmup)
    if old.decays and schedule.decay in (None, old.decay):
        return filled(schedule, decay=old.decay, decay_span=old.decay_span, final=old.final)
    return schedule


def _optimizer(optimizer: Optimizer, old: Optimizer) -> Optimizer:
    if (optimizer.name, optimizer.uses_muon) != (old.name, old.uses_muon):
        return optimizer
    return replace(filled(optimizer, **vars(old)), multiples=old.multiples | optimizer.multiples)


def _tokenizer(tokenizer: Tokenizer, old: Tokenizer) -> Tokenizer:
    return (
        tokenizer if tokenizer.path or tokenizer.train else replace(tokenizer, path=old.path, train=old.train)
    )


def _model(model: Model, old: Model) -> Model:
    left_open = not model.has_size or (model.pretrained and model.base == old.base)
    return replace(old, **model.given) if left_open else model


def _sources(sources: dict[str, Source], old: dict[str, Source]) -> dict[str, Source]:
    """A source without a revision stays at the commit that it had at the start."""
    pinned = dict(sources)
    for name, source in sources.items():
        if source.hub and name in old and source.hub == old[name].hub:
            pinned[name] = replace(source, revision=source.revision or old[name].revision)
    return pinned
