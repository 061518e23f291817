"""What was chosen once stays chosen: a key that was left open then and now takes the run folder's value.

A key that the user set then and leaves open now is chosen afresh, and so shows up as an edit.
"""

from dataclasses import replace
from typing import Any

from lehr.config import Plan, Run
from lehr.config.chat import Chat
from lehr.config.model import Model
from lehr.config.optimizer import Lora, Optimizer
from lehr.config.run import Phase
from lehr.config.schedule import Schedule
from lehr.config.schema import filled
from lehr.config.sources import Source, Tokenizer
from lehr.history.past import Past, is_same_reference


def carry_choices(run: Run, past: Past) -> Run:
    asked = past.baseline.written
    resolved = past.baseline.resolved
    same_sources = run.sources.keys() == asked.sources.keys()
    earlier = {
        planned.name: (written, became, same_sources or planned.last_step <= past.step)
        for written, became, planned in zip(asked.phases, resolved.phases, Plan(resolved).phases, strict=True)
    }
    phases = tuple(
        _phase(phase, run, *earlier[name]) if name in earlier else phase
        for name, phase in zip(run.phase_names, run.phases, strict=True)
    )
    sizes = chosen(asked, resolved, "chunk_length", "tokens_per_step")
    if run.samples_per_step or all(phase.tokens_per_step or phase.samples_per_step for phase in phases):
        sizes.pop("tokens_per_step", None)
    evaluation = filled(run.eval, **chosen(asked.eval, resolved.eval, "every", "tokens"))
    lr = None
    if not all(phase.lr for phase in phases):
        lr = _schedule(run.lr or Schedule(), asked.lr, resolved.lr)
    return replace(
        filled(run, **sizes),
        tokenizer=_tokenizer(
            run.tokenizer or Tokenizer(), asked.tokenizer or Tokenizer(), resolved.tokenizer
        ),
        model=_model(run.model or Model(), asked.model or Model(), resolved.model or Model()),
        sources=_sources(run.sources, asked.sources, resolved.sources),
        optimizer=_optimizer(run.optimizer, asked.optimizer, resolved.optimizer),
        lr=lr,
        phases=phases,
        chat=_chat(run.chat, asked.chat or Chat(), resolved.chat),
        lora=_lora(run.lora, asked.lora, resolved.lora),
        eval=replace(
            evaluation,
            sources=_sources(run.eval.sources, asked.eval.sources, resolved.eval.sources),
            answers=_sources(run.eval.answers, asked.eval.answers, resolved.eval.answers),
        ),
    )


def chosen(asked: Any, resolved: Any, *keys: str) -> dict[str, Any]:
    """Of these keys, or of all, those that lehr filled in."""
    return {key: getattr(resolved, key) for key in keys or vars(asked) if getattr(asked, key) is None}


def _phase(phase: Phase, run: Run, asked: Phase, resolved: Phase, keeps_mix: bool) -> Phase:
    """A mix that is left open takes in a new source, as long as its phase has steps to go."""
    keys = ["seq_len"] if run.tokens_per_step or run.samples_in(phase) else ["seq_len", "tokens_per_step"]
    if keeps_mix and phase.sources == asked.sources and (resolved.mix or {}).keys() <= run.sources.keys():
        keys.append("mix")
        phase = replace(phase, sources=None)
    if not (phase.has_budget or asked.has_budget):
        keys.append("steps")
    phase = filled(phase, **chosen(asked, resolved, *keys))
    if phase.lr or (resolved.lr and not (asked.lr or run.lr)):  # lehr gives some objectives their own
        return replace(phase, lr=_schedule(phase.lr or Schedule(), asked.lr, resolved.lr))
    return phase


def _schedule(schedule: Schedule, asked: Schedule | None, resolved: Schedule | None) -> Schedule:
    if resolved is None:
        return schedule
    asked = asked or Schedule()
    keys = () if schedule.decay == asked.decay else ("peak", "warmup")
    others = {"warmup": schedule.warmup_ratio, "final": schedule.floor}
    kept = {key: value for key, value in chosen(asked, resolved, *keys).items() if others.get(key) is None}
    return filled(schedule, **kept)


def _optimizer(optimizer: Optimizer, asked: Optimizer, resolved: Optimizer) -> Optimizer:
    if (optimizer.name, optimizer.uses_muon) != (asked.name, asked.uses_muon):
        return optimizer
    multiples = {role: value for role, value in resolved.multiples.items() if role not in asked.multiples}
    return replace(filled(optimizer, **chosen(asked, resolved)), multiples=multiples | optimizer.multiples)


def _lora(lora: Lora | None, asked: Lora | None, resolved: Lora | None) -> Lora | None:
    """A run from an adapter may have taken all of it from there, its rank and its targets too."""
    if resolved is None or (asked and not lora):
        return lora
    lora = lora or Lora()
    asked = asked or Lora()
    unedited = [key for key in ("rank", "targets") if getattr(lora, key) == getattr(asked, key)]
    return replace(
        filled(lora, **chosen(asked, resolved)), **{key: getattr(resolved, key) for key in unedited}
    )


def _chat(chat: Chat | None, asked: Chat, resolved: Chat | None) -> Chat | None:
    if resolved is None or (chat and chat.template_file):
        return chat
    return filled(chat or Chat(), **chosen(asked, resolved, "template"))


def _tokenizer(tokenizer: Tokenizer, asked: Tokenizer, resolved: Tokenizer | None) -> Tokenizer:
    if resolved and is_same_reference(tokenizer.path, asked.path):  # a hub id stays at its commit
        return replace(tokenizer, path=resolved.path)
    if tokenizer.path or tokenizer.train:
        return tokenizer
    return filled(tokenizer, **chosen(asked, resolved, "path", "train"))


def _model(model: Model, asked: Model, resolved: Model) -> Model:
    if model.pretrained and is_same_reference(model.base, asked.base):
        model = replace(model, base=asked.base)
    if model == asked:
        return resolved
    if model.pretrained and model.base == asked.base:  # a hub id stays at its commit
        model = replace(model, base=resolved.base)
    return model if model.has_size or asked.has_size else filled(model, **chosen(asked, resolved))


def _sources(
    sources: dict[str, Source], asked: dict[str, Source], resolved: dict[str, Source]
) -> dict[str, Source]:
    """A branch, a tag or no revision at all stays at the commit that it meant at the start."""
    pinned = dict(sources)
    for name in sources.keys() & asked.keys():
        if (sources[name].hub, sources[name].revision) == (asked[name].hub, asked[name].revision):
            pinned[name] = replace(sources[name], revision=resolved[name].revision)
        # So a hub's file is not fetched again to see its kind. A program may pass another kind, and is told.
        if sources[name] == asked[name] and not (asked[name].kind or asked[name].python):
            pinned[name] = replace(pinned[name], kind=resolved[name].kind or "text")
    return pinned
