"""What a launch takes from the run's base: all its weights at first, and later those that are not saved."""

import logging
from collections.abc import Iterator, Mapping

from torch import Tensor

from lehr.checkpoint.base import Base, NewTokens
from lehr.checkpoint.thin import unchanging
from lehr.config.sharding import Shard
from lehr.distributed.team import Team
from lehr.formats.base_place import recorded_place, run_behind
from lehr.formats.base_weights import BaseWeights
from lehr.resolve.job import Job
from lehr.resolve.new_tokens import find_new_tokens
from lehr.saved import SavedModel

log = logging.getLogger(__name__)


class Inheritance:
    """Every rank reads its `shards`, and then calls `verified`."""

    def __init__(self, job: Job, base: SavedModel) -> None:
        self._job = job
        known = job.record.base
        self._new_tokens = known.new_tokens if known else _new_tokens(job, base)
        self._weights = BaseWeights(base.reader, job.spec, self._new_tokens, known.tensors if known else None)
        self._names = unchanging(job.run, job.spec) if job.step else job.spec.parameters().keys()
        self._is_hashed = bool(known) or job.relies_on_base

    def shards(self, wanted: Mapping[str, Shard]) -> Iterator[tuple[str, Tensor]]:
        """Of those that the base gives. It is read whole even so, as its hash is of all its tensors."""
        inherited = {name: wanted[name] for name in self._job.spec.parameters() if name in wanted}
        read = self._weights.shards(inherited, self._is_hashed)
        return ((name, shard) for name, shard in read if name in self._names)

    def verified(self, team: Team) -> Base | None:
        """What the run is to remember of its base. One that it knew as another is refused."""
        if not self._is_hashed:
            return None
        hashes = self._weights.hashes(team.all_gather(self._weights.seen))
        if known := self._job.record.base:
            return known
        folder = run_behind(recorded_place(self._job.record))
        return Base(hashes, self._new_tokens, folder.finished_step if folder else 0)


def _new_tokens(job: Job, base: SavedModel) -> NewTokens:
    new = find_new_tokens(job.run, base, job.corpus)
    tokenizer = job.corpus.tokenizer
    if tokenizer and (untrained := [token for token in new.ids if token < new.known_rows]):
        texts = " ".join(tokenizer.decode([token]) for token in untrained)
        log.info(f"The base has not learnt these tokens, so their rows start anew: {texts:.200}")
    return new
