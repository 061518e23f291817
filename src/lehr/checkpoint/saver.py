"""Saves in the background: training waits only for a copy of the state into main memory."""

from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor

from torch import Tensor

from lehr.checkpoint.checkpoint import Checkpoint
from lehr.checkpoint.folder import RunFolder
from lehr.checkpoint.record import Record
from lehr.config.sharding import Shard
from lehr.data.tokenizer import Tokenizer
from lehr.distributed.team import Team
from lehr.files import explaining_write, sync_file


class Saver:
    def __init__(
        self,
        folder: RunFolder,
        tokenizer: Tokenizer | None,
        keep: int,
        team: Team | None = None,
        shards: Mapping[str, Shard] | None = None,
    ) -> None:
        """With `shards`, each process of the team saves a part."""
        self._callers = team or Team()
        self._shards = shards
        self._team = self._callers.for_thread()
        self._folder = folder
        self._tokenizer = tokenizer
        self._keep = keep
        self._pool = ThreadPoolExecutor(1, "lehr-saver")
        self._writing: Future[Checkpoint] | None = None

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

        def on_cpu(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
            return {name: tensor.detach().to("cpu", copy=copy) for name, tensor in tensors.items()}

        self._writing = self._pool.submit(self._write, step, record, on_cpu(weights), on_cpu(optimizer))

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
                sync_file(self._folder.metrics)  # a checkpoint must never be ahead of the metrics
            checkpoint.write(step, record, self._tokenizer, weights, optimizer, self._team, self._shards)
            if self._team.is_first:
                self._folder.prune(self._keep)
        return checkpoint
