"""What a run remembers of its base, so that it knows those weights again and takes them as it did."""

import json
from dataclasses import asdict, dataclass
from typing import Any

from xxhash import xxh3_128_hexdigest


@dataclass(frozen=True)
class NewTokens:
    known_rows: int  # of the base's tables; the rest are spare
    ids: tuple[int, ...] = ()
    stops: tuple[int, ...] = ()  # those of them that end a text
    old_stop: int | None = None  # the token with which the base has learnt to end one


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
