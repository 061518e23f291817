"""The learning rate as a function of the step: a warmup, a plateau, a decay and a floor."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

from lehr.errors import Refusal
from lehr.values import Count, Natural, NonNegative, Positive, Share, Span, decided

# Progress through the decay, from 0 to 1 → what is left of the distance from floor to peak.
_SHAPES: dict[str, Callable[[float], float]] = {
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "1-sqrt": lambda progress: 1 - math.sqrt(progress),
}


@dataclass(frozen=True)
class Schedule:
    shorthand: ClassVar[str] = "peak"

    peak: Positive | None = None  # the base learning rate, which the warmup rises to
    warmup: Span | None = None  # the length of the linear warmup; a share of the steps is rounded up
    # The shape of the learning rate's decay.
    decay: Literal["none", "constant", "linear", "cosine", "1-sqrt"] | None = None
    decay_span: Span | None = None  # the length of the decay; a share is one of the steps after the warmup
    decay_start: Natural | None = None  # steps before the decay; by default it ends with the schedule
    final: Share | None = None  # the minimum learning rate, as a share of the peak
    start_at_zero: bool = False  # whether the first step has the learning rate 0, as in transformers
    length: Count | None = None  # steps in the schedule, if not those of its phase or run
    offset: Natural = 0  # steps of the schedule that are over when its phase begins
    # Whether a decay that is due during the warmup keeps its start, and is joined later.
    overlap: bool = False
    floor: NonNegative | None = None  # the minimum learning rate itself, in place of `final`
    hold: Count | None = None  # steps that stay at the peak though the decay has begun
    # The warmup as a share that is rounded up in floating point, as other trainers do; not with `warmup`.
    warmup_ratio: Share | None = None

    def __post_init__(self) -> None:
        for usual, other in (("final", "floor"), ("warmup", "warmup_ratio")):
            if getattr(self, usual) is not None and getattr(self, other) is not None:
                raise Refusal(f"give either this or `{usual}`, not both.", other)
        for name in ("decay_span", "decay_start", "final", "overlap", "floor", "hold"):
            if (
                self.decay is not None
                and not self.decays
                and getattr(self, name) is not getattr(Schedule, name)
            ):
                raise Refusal(f"has no effect with `decay: {self.decay}`. Remove it, or name a decay.", name)

    @property
    def decays(self) -> bool:
        return self.decay in _SHAPES

    def warmup_steps(self, steps: int) -> int:
        return self.warmup.of(steps) if self.warmup else math.ceil(steps * (self.warmup_ratio or 0.0))

    def rate(self, done: int, steps: int) -> float:
        """The learning rate of the step that follows `done` of `steps` steps."""
        return Curve.of(self, steps).rate(done)


@dataclass(frozen=True)
class Curve:
    """A schedule with nothing left open, and all its lengths in steps."""

    peak: float
    offset: int
    warmup_steps: int
    start_at_zero: bool
    decay: str = "none"
    decay_start: int = 0
    decay_steps: int = 0
    hold: int = 0
    final: float = 1.0  # as a share of the peak

    @classmethod
    def of(cls, schedule: Schedule, steps: int) -> "Curve":
        """`steps` are those of its phase."""
        length = schedule.length or steps + schedule.offset
        warmup = schedule.warmup_steps(length)
        constant = cls(decided(schedule.peak), schedule.offset, warmup, schedule.start_at_zero)
        if not schedule.decays:
            return constant
        span = decided(schedule.decay_span).of(length - warmup)
        start = length - span if schedule.decay_start is None else schedule.decay_start
        return replace(
            constant,
            decay=decided(schedule.decay),
            decay_start=start if schedule.overlap else max(warmup, start),
            decay_steps=span,
            hold=schedule.hold or 0,
            final=(schedule.floor or 0.0) / constant.peak if schedule.final is None else schedule.final,
        )

    def rate(self, done: int) -> float:
        """A step takes the decay's value at its own start, so the last step of a decay to 0 still learns."""
        done += self.offset
        if done < self.warmup_steps:
            return self.peak * (done if self.start_at_zero else done + 1) / self.warmup_steps
        if self.decay not in _SHAPES or done < max(self.decay_start, self.hold):
            return self.peak
        progress = min(1.0, (done - self.decay_start) / self.decay_steps) if self.decay_steps else 1.0
        return self.peak * (self.final + (1 - self.final) * _SHAPES[self.decay](progress))
