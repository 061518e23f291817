"""The learning rate as a function of the step: a warm-up, a plateau, a decay and a floor."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Literal

from lehr.errors import Refusal
from lehr.values import Count, Natural, NonNegative, Positive, Share, Span

# Progress through the decay, from 0 to 1 → what is left of the distance from floor to peak.
_SHAPES: dict[str, Callable[[float], float]] = {
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "1-sqrt": lambda progress: 1 - math.sqrt(progress),
}


@dataclass(frozen=True)
class Schedule:
    shorthand: ClassVar[str] = "peak"

    peak: Positive | None = None  # the base rate
    warmup: Span | None = None  # rounded up
    decay: Literal["none", "constant", "linear", "cosine", "1-sqrt"] | None = None  # its shape
    decay_span: Span | None = None  # a share is one of the steps after the warm-up
    decay_start: Natural | None = None  # steps before the decay; by default it ends with the schedule
    final: Share | None = None  # the floor, as a share of the peak
    start_at_zero: bool = False  # the first step has rate 0, as in transformers
    length: Count | None = None  # steps in the schedule, if not those of its phase or run
    offset: Natural = 0  # steps of the schedule that are over when its phase begins
    overlap: bool = False  # a decay that is due during the warm-up keeps its start, and is joined later
    floor: NonNegative | None = None  # as a rate, in place of `final`
    hold: Count | None = None  # steps in which a decay that has begun does not show yet
    warmup_ratio: Share | None = None  # in place of `warmup`; rounded up in floating point, as others do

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
        """The rate of the step that follows `done` of `steps` steps.

        A step takes the decay's value at its own start, so the last step of a decay to 0 still learns.
        """
        assert self.peak is not None, "the run is not resolved"
        done, steps = done + self.offset, self.length or steps + self.offset
        warmup = self.warmup_steps(steps)
        if done < warmup:
            return self.peak * (done + (not self.start_at_zero)) / warmup
        if not self.decays:
            return self.peak
        assert self.decay is not None and self.decay_span is not None
        span = self.decay_span.of(steps - warmup)
        start = steps - span if self.decay_start is None else self.decay_start
        start = start if self.overlap else max(warmup, start)
        if done < max(start, self.hold or 0):
            return self.peak
        left = _SHAPES[self.decay](min(1.0, (done - start) / span) if span else 1.0)
        final = (self.floor or 0.0) / self.peak if self.final is None else self.final
        return self.peak * (final + (1 - final) * left)
