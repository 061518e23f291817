"""What a run remembers of its base, so that it knows those weights again and takes them as it did."""

import json
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from xxhash import xxh3_128_hexdigest

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class NewTokens:
    known_rows: int  # of the base's tables; the rest are spare
    ids: tuple[int, ...] = ()
    stops: tuple[int, ...] = ()  # those of them that end a text
    old_stop: int | None = None  # the token with which the base has learnt to end one

    def started(self, table: "Tensor", rows: int) -> "Tensor":
        """A new stop token begins as the old one, since the mean's logit may be too low to ever be learnt.

        The other new rows begin as the mean, which hardly changes a prediction. A thin checkpoint relies on
        this to give a frozen table again.
        """
        import torch

        if not self.ids and rows == len(table):
            return table
        table = table.float()
        mean = table[: self.known_rows].mean(0)
        table = torch.cat([table, mean.expand(rows - len(table), *mean.shape)])
        table[list(self.ids)] = mean
        if self.old_stop is not None:
            table[list(self.stops)] = table[self.old_stop].clone()
        return table


@dataclass(frozen=True)
class Base:
    """Where it lies is the run's `model.base`."""

    tensors: dict[str, str]  # the hash of each, so that one that is read alone is verified too
    new_tokens: NewTokens
    step: int = 0  # at which it had finished, if it is a run folder

    @property
    def hash(self) -> str:
        return xxh3_128_hexdigest(json.dumps(self.tensors, sort_keys=True).encode())

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Base":
        new = content["new_tokens"]
        new_tokens = NewTokens(new["known_rows"], tuple(new["ids"]), tuple(new["stops"]), new["old_stop"])
        return cls(content["tensors"], new_tokens, content["step"])
