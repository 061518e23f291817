"""The log-probabilities that a phase's answers had as it began: computed once, and kept in the run folder.

Rows are scored a step at a time and in the plan's order. So a pass that is stopped and carried on rounds as
an unbroken one does, and as the first step will.
"""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack

import numpy as np
from xxhash import xxh3_64_hexdigest

from lehr.checkpoint.reference import Damaged, ReferenceValues, row_keys
from lehr.config.plan import PlannedPhase
from lehr.data.batch import Batch
from lehr.errors import Failure
from lehr.evaluation import Abandoned
from lehr.report.terminal import duration
from lehr.training.feeds.feed import Launch
from lehr.training.starting_weights import StartingWeights

log = logging.getLogger(__name__)

COMMIT_SECONDS = 10


class Reference:
    """Every rank makes the same calls, and has all the values."""

    def __init__(self, launch: Launch, phase: PlannedPhase, steps_done: int, rows_together: int) -> None:
        self._launch = launch
        self._together = rows_together
        self._weights = StartingWeights(launch, phase, steps_done)
        self._path = launch.job.folder.reference_values(self._weights.step)
        self._values = launch.team.run_on_first(self._kept)

    def of(self, batch: Batch) -> np.ndarray:
        """For rows that have been scored."""
        values = self._values.find(row_keys(batch))
        assert not np.isnan(values).any(), "the reference has not scored these rows"
        return values

    def score(self, work: Sequence[Callable[[], list[Batch]]], should_stop: Callable[[], bool]) -> None:
        """Those rows that it has no value for. Each piece of `work` reads some."""
        progress: _Progress | None = None
        with ExitStack() as stack:
            for done, read in enumerate(work):
                if should_stop():
                    self._commit()
                    raise Abandoned
                for batch in filter(None, map(self._unscored, read())):
                    if progress is None:
                        progress = _Progress(done, len(work))
                        if not self._weights.are_current:
                            stack.enter_context(self._weights.in_place())
                    self._score(batch)
                if progress and progress.tells(done + 1):
                    self._commit()
        self._commit()

    def _unscored(self, batch: Batch) -> Batch | None:
        lacks = np.isnan(self._values.find(row_keys(batch))).reshape(-1, self._together).any(1)
        return batch.rows(np.flatnonzero(lacks.repeat(self._together)).tolist()) if lacks.any() else None

    def _score(self, batch: Batch) -> None:
        values = -self._launch.engine.row_losses(batch, self._together).cpu().numpy()
        if not np.isfinite(values).all():
            raise Failure(
                "The model that is the reference gives an answer no finite log-probability. Its weights are "
                "damaged, or too large for `precision`."
            )
        self._values.add(row_keys(batch), values)

    def _commit(self) -> None:
        self._values.commit(self._path if self._launch.team.is_first else None)

    def _kept(self) -> ReferenceValues:
        setup = self._launch.job.setup
        settings = repr((setup.spec, setup.lora, setup.execution.precision))
        empty = ReferenceValues(self._weights.hash, xxh3_64_hexdigest(settings.encode()))
        if not self._path.exists():
            return empty
        try:
            kept = ReferenceValues.read(self._path)
        except Damaged as damage:
            log.warning(f"{self._path} {damage}, so the reference scores its answers again.")
            self._launch.job.folder.set_aside(self._path)
            return empty
        # Once steps have used the values, they stay whatever the precision.
        fits = kept.weights == empty.weights and (
            kept.settings == empty.settings or not self._weights.are_current
        )
        return kept if fits else empty


class _Progress:
    def __init__(self, done: int, total: int) -> None:
        log.info(f"{'Carrying on with' if done else 'Computing'} the reference's log-probabilities")
        self._done_before = done
        self._total = total
        self._started = self._told_at = time.monotonic()

    def tells(self, done: int) -> bool:
        """Whether it is time to."""
        now = time.monotonic()
        if done < self._total and now - self._told_at < COMMIT_SECONDS:
            return False
        self._told_at = now
        seconds = now - self._started
        left = seconds / (done - self._done_before) * (self._total - done)
        how_long = f", {duration(left)} left" if done < self._total else f" in {seconds:.1f} s"
        log.info(f"  {done:,} of {self._total:,} batches{how_long}")
        return True
