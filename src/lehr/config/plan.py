"""Step → phase, rate, rows and each source's position. All of it is computed, so none of it is saved."""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property

from lehr.config.mesh import Mesh, MicroBatches
from lehr.config.mix import Mix
from lehr.config.objective import Objective
from lehr.config.run import Evaluation, Phase, Run
from lehr.config.schedule import Curve, Schedule
from lehr.spec.model import ModelSpec
from lehr.values import decided


@dataclass(frozen=True)
class Row:
    source: str
    start: int  # in the source's endless stream of tokens


@dataclass(frozen=True)
class PlannedPhase:
    name: str
    steps_before: int
    steps: int
    seq_len: int
    rows_per_step: int
    weights: dict[str, float]
    mix: Mix
    schedule: Schedule  # in a run file's keys, with its length and offset filled in
    reset_optimizer: bool
    taken_before: Counter[str]  # tokens, by source
    rows_before: int  # of earlier phases with the same mix, so that cutting a phase in two changes no row
    by_sample: bool = False  # each planned row stands for one sample, however they are then packed
    objective: Objective | None = None  # if not the run's
    rows_together: int = 1  # so many share a rank and a micro-batch
    rows_per_sample: int = 1  # the two of a pair, or the answers that are sampled for a prompt
    teacher: ModelSpec | None = field(default=None, compare=False)  # while it is needed

    @cached_property
    def curve(self) -> Curve:
        return Curve.of(self.schedule, self.steps)

    @property
    def last_step(self) -> int:
        return self.steps_before + self.steps

    @property
    def tokens_per_step(self) -> int:
        return self.rows_per_step * self.seq_len

    @property
    def computed_rows(self) -> int:
        """The most that a step hands to the model."""
        return self.rows_per_step * self.rows_per_sample

    def own_rows(self, mesh: Mesh) -> int:
        """Of the computed ones, on each device."""
        return mesh.own_rows(self.computed_rows // self.rows_together) * self.rows_together

    def micro_batches(self, mesh: Mesh, most_rows: int) -> MicroBatches:
        together = self.rows_together
        cut = mesh.micro_batches(self.own_rows(mesh) // together, max(1, most_rows // together))
        return cut._replace(rows=cut.rows * together)

    @property
    def samples_per_step(self) -> int | None:
        """If its steps are counted that way."""
        return self.rows_per_step if self.by_sample else None

    @cached_property
    def taken_after(self) -> Counter[str]:
        return self._taken(self.last_step)

    def taken(self, step: int) -> Counter[str]:
        return self.taken_after if step == self.last_step else self._taken(step)

    def _taken(self, step: int) -> Counter[str]:
        rows = Counter(self.mix.counts(self.rows_before + (step - self.steps_before) * self.rows_per_step))
        rows.subtract(self.mix.counts(self.rows_before))
        return self.taken_before + Counter({name: count * self.seq_len for name, count in rows.items()})


@dataclass(frozen=True)
class PlannedEvaluation:
    """Both are 0 for a run without evaluation."""

    every: int  # steps
    tokens: int

    @classmethod
    def of(cls, settings: Evaluation) -> "PlannedEvaluation":
        if not settings.enabled:
            return cls(every=0, tokens=0)
        return cls(every=decided(settings.every), tokens=decided(settings.tokens))


class Plan:
    """Of a resolved run. Steps count from 1."""

    def __init__(self, run: Run) -> None:
        self.steps = sum(phase.steps or 0 for phase in run.phases)
        self.phases: list[PlannedPhase] = []
        self._skipped = run.skip_steps
        before = 0
        taken = Counter[str]()
        for name, phase in zip(run.phase_names, run.phases, strict=True):
            steps = decided(phase.steps)
            seq_len = decided(phase.seq_len)
            weights = decided(phase.mix)
            if phase.lr:
                schedule = _placed(phase.lr, 0, steps)
            else:
                schedule = _placed(decided(run.lr), before, run.scheduled_steps)
            same = self.phases[-1] if self.phases and self.phases[-1].weights == weights else None
            planned = PlannedPhase(
                name=name,
                steps_before=before,
                steps=steps,
                seq_len=seq_len,
                rows_per_step=decided(phase.tokens_per_step or run.tokens_per_step) // seq_len,
                weights=weights,
                mix=Mix(weights),
                schedule=schedule,
                reset_optimizer=phase.reset_optimizer,
                objective=phase.objective,
                taken_before=taken,
                rows_before=same.rows_before + same.steps * same.rows_per_step if same else 0,
                by_sample=bool(phase.samples_per_step),
                rows_together=2 if _has_kind(run, phase, "pairs") else 1,
                teacher=run.objective_of(phase).teacher_spec,
                rows_per_sample=_rows_per_sample(run, phase),
            )
            self.phases.append(planned)
            before = planned.last_step
            taken = planned.taken_after
        self.chunk_length: int = run.chunk_length or max(phase.seq_len for phase in self.phases)

    def phases_of(self, source: str) -> list[PlannedPhase]:
        """Those that give it a share."""
        return [phase for phase in self.phases if source in phase.mix.names]

    def phase(self, step: int) -> PlannedPhase:
        return self.phases[bisect_left(self.phases, step, key=lambda phase: phase.last_step)]

    def rate(self, step: int) -> float:
        phase = self.phase(step)
        return phase.curve.rate(step - 1 - phase.steps_before)

    def skips(self, step: int) -> bool:
        return any(steps.first <= step <= steps.last for steps in self._skipped)

    def taken(self, step: int) -> Counter[str]:
        """Tokens read from each source once `step` is done."""
        return self.phase(step).taken(step)

    def tokens(self, step: int) -> int:
        phase = self.phase(step)
        return phase.taken_before.total() + (step - phase.steps_before) * phase.tokens_per_step

    def rows(self, step: int) -> list[Row]:
        phase = self.phase(step)
        before = phase.taken(step - 1)
        after = phase.taken(step)
        return [
            Row(name, start)
            for name in phase.mix.names
            for start in range(before[name], after[name], phase.seq_len)
        ]


def _rows_per_sample(run: Run, phase: Phase) -> int:
    if _has_kind(run, phase, "tasks") or run.objective_of(phase).on_policy:
        return run.objective_of(phase).group or 1
    return 2 if _has_kind(run, phase, "pairs") else 1


def _has_kind(run: Run, phase: Phase, kind: str) -> bool:
    return any(run.sources[name].kind == kind for name in phase.source_names)


def _placed(schedule: Schedule, steps_before: int, steps: int) -> Schedule:
    return replace(
        schedule, length=schedule.length or steps + schedule.offset, offset=schedule.offset + steps_before
    )
