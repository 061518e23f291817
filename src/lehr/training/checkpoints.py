"""When a launch saves, and what it has saved so far."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from lehr.checkpoint.record import Record
from lehr.checkpoint.saver import Saver
from lehr.checkpoint.thin import keys_of, left_to_base
from lehr.distributed.team import Team
from lehr.engine.engine import Engine
from lehr.errors import Failure
from lehr.resolve.job import Job
from lehr.values import Duration


class Checkpoints:
    def __init__(self, job: Job, engine: Engine, team: Team, on_save: Callable[[Path], None]) -> None:
        self._engine = engine
        self._team = team
        self._on_save = on_save
        self._every = job.run.checkpoint.every
        shards = None if job.run.mesh.is_whole else engine.placement.shards
        left_out = (
            keys_of(left_to_base(job.run_as_saved, job.spec), job.run, job.spec) if job.record.base else ()
        )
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
        self._saver.save(step, record, weights, optimizer, copy=not wait)
        self.saved_step = step
        self._saved_at = time.monotonic()
        self.collect(wait)

    def collect(self, wait: bool) -> None:
        """Reports the save that was under way, if it has ended."""
        if checkpoint := self._saver.finished(wait):
            self._on_save(checkpoint.path)

    def finish_after_error(self) -> None:
        """Among several ranks, the others may never write their parts."""
        if self._team.size == 1:
            with suppress(Failure):  # the first error is the one to show
                self._saver.finished(wait=True)
