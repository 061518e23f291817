"""Saves in the background: training waits only for a copy of the state into main memory.

Where main memory has no room for one, training waits while the device's tensors are written one at a time.
"""

import logging
from collections.abc import Collection, Mapping
from concurrent import futures
from contextlib import suppress

from torch import Tensor

from lehr.checkpoint.checkpoint import Checkpoint
from lehr.checkpoint.folder import RunFolder
from lehr.checkpoint.record import Record
from lehr.checkpoint.room import spare_memory
from lehr.config.sharding import Shard
from lehr.data.tokenizer import Tokenizer
from lehr.distributed.team import Team
from lehr.files import explaining_write, sync_file

log = logging.getLogger(__name__)

SPARE_SHARE = 0.8  # of main memory's room, that the copies of a node may take


class Saver:
    def __init__(
        self,
        folder: RunFolder,
        tokenizer: Tokenizer | None,
        keep: int,
        team: Team | None = None,
        shards: Mapping[str, Shard] | None = None,
        left_to_base: Collection[str] = (),
    ) -> None:
        """With `shards`, each process of the team saves a part. `left_to_base` has keys of weights."""
        self._left_to_base = left_to_base
        self._callers = team or Team()
        self._shards = shards
        self._team = self._callers.for_thread()
        self._folder = folder
        self._tokenizer = tokenizer
        self._keep = keep
        self._pool = futures.ThreadPoolExecutor(1, "lehr-saver")
        self._writing: futures.Future[Checkpoint] | None = None
        self._has_told_of_waiting = False

    def save(
        self,
        step: int,
        record: Record,
        weights: Mapping[str, Tensor],
        optimizer: Mapping[str, Tensor],
        copy: bool,
    ) -> None:
        """Without `copy`, the caller waits for `finished` before it changes a tensor."""
        assert self._writing is None, "one save at a time"
        if self._is_thin(record):
            weights = {key: x for key, x in weights.items() if key not in self._left_to_base}
        is_copied = copy and self._has_room(sum(x.nbytes for x in (*weights.values(), *optimizer.values())))

        def held(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
            return {name: x.detach().to("cpu", copy=True) if is_copied else x for name, x in tensors.items()}

        self._writing = self._pool.submit(self._write, step, record, held(weights), held(optimizer))
        if copy and not is_copied:
            futures.wait([self._writing])

    def _is_thin(self, record: Record) -> bool:
        return bool(record.base and self._left_to_base)

    def _has_room(self, size: int) -> bool:
        """On every node: a rank that trained on would wait for the others in mid-step, which has a limit."""
        team = self._callers
        on_node = size * team.local_size if self._shards else size
        if not team.all_reduce_max(on_node > SPARE_SHARE * spare_memory(team.local_size)):
            return True
        if not self._has_told_of_waiting:
            self._has_told_of_waiting = True
            log.warning(
                f"Main memory has no room for a copy of the state ({on_node / 1e9:,.1f} GB), "
                "so training waits while a checkpoint is written."
            )
        return False

    def finished(self, wait: bool) -> Checkpoint | None:
        """The checkpoint that has become whole since the last call, if any. Raises what its save raised."""
        if self._writing is None or (not wait and self._callers.all_reduce_max(not self._writing.done())):
            return None
        writing = self._writing
        self._writing = None
        return writing.result()

    def _write(
        self, step: int, record: Record, weights: dict[str, Tensor], optimizer: dict[str, Tensor]
    ) -> Checkpoint:
        checkpoint = self._folder.checkpoint(step)
        with self._team.reporting(), explaining_write(checkpoint.path):
            if self._team.is_first:
                with suppress(OSError):  # a log that is lost is no reason to lose the checkpoint
                    sync_file(self._folder.metrics)  # a checkpoint must not be ahead of the metrics
            is_thin = self._is_thin(record)
            checkpoint.write(
                step, record, self._tokenizer, weights, optimizer, self._team, self._shards, is_thin
            )
            if self._team.is_first:
                self._folder.prune(self._keep)
        return checkpoint
