"""When a launch saves, and what it has saved so far."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from lehr.checkpoint.record import Record
from lehr.checkpoint.saver import Saver
from lehr.checkpoint.thin import keys_of, left_to_base, unchanging
from lehr.distributed.team import Team
from lehr.engine.engine import Engine
from lehr.errors import Failure
from lehr.resolve.job import Job
from lehr.training.frozen_watch import FrozenWatch
from lehr.values import Duration

log = logging.getLogger(__name__)


class Checkpoints:
    def __init__(self, job: Job, engine: Engine, team: Team, on_save: Callable[[Path], None]) -> None:
        self._engine = engine
        self._team = team
        self._on_save = on_save
        self._every = job.run.checkpoint.every
        shards = None if job.run.mesh.is_whole else engine.placement.shards
        left_out = keys_of(left_to_base(job.run_as_saved, job.spec), job.run, job.spec)
        watched = keys_of(unchanging(job.run, job.spec), job.run, job.spec) if job.record.base else ()
        self._frozen = FrozenWatch(engine, watched, team)
        self._has_told_of_edit = False
        self._saver = Saver(job.folder, job.corpus.tokenizer, job.run.checkpoint.keep, team, shards, left_out)
        self.saved_step = job.steps_done
        self._saved_at = time.monotonic()

    def is_due(self, step: int) -> bool:
        if not isinstance(self._every, Duration):
            return step % self._every == 0
        is_late = time.monotonic() - self._saved_at >= self._every.seconds
        return bool(self._team.all_reduce_max(is_late))

    def save(self, step: int, record: Record, wait: bool) -> None:
        self.collect(wait=True)
        if step <= self.saved_step:
            return
        self._engine.check_model()
        weights, optimizer = self._engine.to_save()
        self._saver.save(step, self._true_to_weights(record), weights, optimizer, copy=not wait)
        self.saved_step = step
        self._saved_at = time.monotonic()
        self.collect(wait)

    def _true_to_weights(self, record: Record) -> Record:
        """Without the base, once that no longer has the frozen weights. So a resume forgets it too."""
        if not (record.base and self._frozen.has_changed()):
            return record
        if not self._has_told_of_edit:
            self._has_told_of_edit = True
            log.warning(
                "Frozen weights have been changed since they were loaded, so checkpoints hold them too."
            )
        return replace(record, base=None)

    def collect(self, wait: bool) -> None:
        """Reports the save that was under way, if it has ended."""
        if checkpoint := self._saver.finished(wait):
            self._on_save(checkpoint.path)

    def finish_after_error(self) -> None:
        """Among several ranks, the others may never write their parts."""
        if self._team.size == 1:
            with suppress(Failure):  # the first error is the one to show
                self._saver.finished(wait=True)
