"""Which of a run's sources are tasks without being told: those that a phase learns from by rewards."""

from dataclasses import replace

from lehr.config import Run
from lehr.config.objective import METHODS
from lehr.config.run import Phase
from lehr.config.sources import Source

TWIN_ENDINGS = {True: "-tasks", False: "-samples"}  # by whether its phases are rewarded


def rewarded_sources(run: Run) -> set[str]:
    """Those that no other phase takes."""
    return _taken(run, rewarded=True) - _taken(run, rewarded=False)


def open_to_tasks(run: Run) -> set[str]:
    """The sources of the phases to which records that are nothing but prompts are of use."""
    phases = (phase for phase in run.phases if (own := run.method_of(phase)) and "tasks" in METHODS[own].data)
    return {name for phase in phases for name in phase.source_names or run.sources}


def is_all_rewarded(run: Run) -> bool:
    return not _taken(run, rewarded=False)


def as_tasks(source: Source, key: str) -> Source:
    """One that is known to be something else stays so, and is refused by what cannot use it."""
    return source if source.kind or source.has_tokens else source.with_kind("tasks", key)


def with_twins(run: Run) -> Run:
    """A source that is both imitated and rewarded becomes two. The first use keeps its name."""
    for name in sorted(_taken(run, rewarded=True) & _taken(run, rewarded=False)):
        users = [phase for phase in run.phases if name in (phase.source_names or run.sources)]
        source = run.sources[name]
        twin_is_rewarded = not _is_rewarded(run, users[0])
        twin = name + TWIN_ENDINGS[twin_is_rewarded]
        # A phase that takes all of several sources more likely lacks its `sources`.
        is_meant = len(run.sources) == 1 or all(phase.source_names for phase in users)
        if not is_meant or twin in run.sources or source.kind == "tasks" or source.has_tokens:
            continue
        phases = tuple(
            _taking(phase, run, name, twin if _is_rewarded(run, phase) == twin_is_rewarded else name)
            for phase in run.phases
        )
        both = {name: _for(source, not twin_is_rewarded), twin: _for(source, twin_is_rewarded)}
        run = replace(run, sources=run.sources | both, phases=phases)
    return run


def first_of_twins(name: str) -> str:
    """The name under which a program passes the records of both."""
    return next((name.removesuffix(end) for end in TWIN_ENDINGS.values() if name.endswith(end)), name)


def _is_rewarded(run: Run, phase: Phase) -> bool:
    return run.method_of(phase) == "grpo"


def _taken(run: Run, rewarded: bool) -> set[str]:
    phases = (phase for phase in run.phases if _is_rewarded(run, phase) == rewarded)
    return {name for phase in phases for name in phase.source_names or run.sources}


def _taking(phase: Phase, run: Run, old: str, new: str) -> Phase:
    if phase.mix:
        return replace(phase, mix={new if name == old else name: share for name, share in phase.mix.items()})
    return replace(
        phase, sources=tuple(new if name == old else name for name in phase.sources or run.sources)
    )


def _for(source: Source, is_rewarded: bool) -> Source:
    fields = dict(source.fields)
    if is_rewarded:
        own = {name: path for name, path in fields.items() if name not in ("chosen", "rejected", "label")}
        return replace(source, kind=None, fields=own)
    if answer := fields.pop("answer", None):
        fields.setdefault("completion", answer)
    return replace(source, fields=fields)
