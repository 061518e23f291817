"""A base's tensors as a run takes them: hashed as they stream in, and with rows for the new tokens.

A hash is of a tensor's shape and its values in fp32, so no file, key or type of storage changes it.
"""

from collections import ChainMap
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor
from xxhash import xxh3_128, xxh3_128_hexdigest

from lehr.checkpoint.base import Base, NewTokens
from lehr.config import ModelSpec
from lehr.config.sharding import Shard
from lehr.errors import Refusal
from lehr.formats.base_place import changed, unreadable
from lehr.formats.reader import Reader
from lehr.spec.model import POSITION_TABLE

PIECE = 1 << 18  # values that are converted at a time, which stay in the processor's cache

ExpertHashes = dict[str, dict[int, str]]  # of a stack by expert, as no rank may read it all; else under 0


def token_tables(spec: ModelSpec) -> list[str]:
    """The embedding and, unless it is tied, the head."""
    return [
        name
        for name, part in spec.parameters().items()
        if part.role in ("embedding", "head")
        and part.shape[0] == spec.vocab_size
        and name != POSITION_TABLE
        and not part.is_hashed
    ]


class BaseWeights:
    def __init__(
        self,
        reader: Reader,
        spec: ModelSpec,
        new_tokens: NewTokens,
        expected: Mapping[str, str] | None = None,
    ) -> None:
        """`spec` is the run's. A tensor that does not have the `expected` hash is refused."""
        self._reader = reader
        self._parameters = spec.parameters()
        self._by_token = {*token_tables(reader.spec), "head_bias"}
        self._new_tokens = new_tokens
        self._expected = expected
        self.seen: ExpertHashes = {}

    @classmethod
    def known_as(cls, base: Base, reader: Reader, spec: ModelSpec) -> "BaseWeights":
        return cls(reader, spec, base.new_tokens, base.tensors)

    def shards(self, wanted: Mapping[str, Shard], hashed: bool = True) -> Iterator[tuple[str, Tensor]]:
        """A table grows before it is cut. Of a stack, only this rank's experts are read."""
        read = {name: shard[:1] if self._parameters[name].is_stack else () for name, shard in wanted.items()}
        for name, tensor in self._read(read):
            if hashed:
                self._hash(name, tensor, first=(read[name][0].start or 0) if read[name] else 0)
            rest = (slice(None), *wanted[name][1:]) if read[name] else wanted[name]
            yield name, self._started(name, tensor)[rest]

    def whole(self, name: str) -> Tensor:
        """In any order. One that is asked for again is not hashed again."""
        tensor = self._read_whole(name)
        if name not in self.seen:
            self._hash(name, tensor)
        return self._started(name, tensor)

    def check(self, skipped: Collection[str] = ()) -> None:
        """Reads those that have not been hashed yet."""
        for name in self._parameters:
            if name not in self.seen and name not in skipped:
                self._hash(name, self._read_whole(name))

    def hashes(self, of_ranks: Iterable[ExpertHashes]) -> dict[str, str]:
        """Of every tensor, from what each rank has `seen`."""
        of_ranks = list(of_ranks)
        hashes = {}
        for name in self._parameters:
            parts = [seen[name] for seen in of_ranks if name in seen]
            joined = dict(ChainMap(*parts))
            if any(not part.items() <= joined.items() for part in parts):
                raise changed(self._reader.reference, f"the nodes have different values in `{name}`")
            hashes[name] = self._verified(name, joined)
        return hashes

    def _read(self, wanted: Mapping[str, Shard]) -> Iterator[tuple[str, Tensor]]:
        with self._explaining():
            yield from self._reader.shards(wanted)

    def _read_whole(self, name: str) -> Tensor:
        with self._explaining():
            return self._stored[name]

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except Refusal as refusal:
            raise unreadable(self._reader.reference, str(refusal)) if self._expected else refusal from None

    @cached_property
    def _stored(self) -> Mapping[str, Tensor]:
        return self._reader.weights()

    def _started(self, name: str, tensor: Tensor) -> Tensor:
        parameter = self._parameters[name]
        grows = not parameter.is_stack and (name in self._by_token or tensor.shape != parameter.shape)
        return _with_new_rows(tensor, parameter.shape[0], self._new_tokens) if grows else tensor

    def _hash(self, name: str, tensor: Tensor, first: int = 0) -> None:
        parameter = self._parameters[name]
        matrices = tensor if parameter.is_stack else [tensor]
        hashes = {index: hash_of(matrix) for index, matrix in enumerate(matrices, first)}
        if not parameter.is_stack or len(hashes) == parameter.shape[0]:
            self._verified(name, hashes)
        self.seen[name] = hashes

    def _verified(self, name: str, hashes: dict[int, str]) -> str:
        found = xxh3_128_hexdigest("".join(hashes[index] for index in sorted(hashes)).encode())
        if self._expected and found != self._expected[name]:
            raise changed(self._reader.reference, f"`{name}` has other values")
        return found


def _with_new_rows(table: Tensor, rows: int, new: NewTokens) -> Tensor:
    """A new stop token begins as the old one, since the mean's logit may be too low to ever be learnt.

    The other new rows begin as the mean, which hardly changes a prediction. A thin checkpoint relies on
    this to give a frozen table again.
    """
    if not new.ids and rows == len(table):
        return table
    table = table.float()
    mean = table[: new.known_rows].mean(0)
    table = torch.cat([table, mean.expand(rows - len(table), *mean.shape)])
    table[list(new.ids)] = mean
    if new.old_stop is not None:
        table[list(new.stops)] = table[new.old_stop].clone()
    return table


def hash_of(tensor: Tensor) -> str:
    digest = xxh3_128(str(list(tensor.shape)).encode())
    for piece in tensor.detach().reshape(-1).split(PIECE):
        digest.update(piece.float().contiguous().numpy().data)
    return digest.hexdigest()
