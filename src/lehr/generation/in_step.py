"""Any model, through its own cache: all rows stand at the same position, so none needs padding or a mask.

They read as far as the shortest prompt at once. A longer prompt then goes on with its own tokens, in a
single row, while others already draw theirs.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from lehr.generation.answers import Request, Row, Writer
from lehr.model.general.calls import OwnCache
from lehr.model.network import Cache, Network
from lehr.spec.decoding import DecodingRoom

ROUNDING = 1e-4  # of the largest output


def decode_in_step(model: Network, requests: Sequence[Request], writer: Writer, room: DecodingRoom) -> None:
    most_rows = room.rows if _keeps_rows_apart(model) else 1
    for wave in _waves(requests, most_rows, room.tokens):
        reader = _Reader(model)
        position = len(wave[0].ids)
        lanes: list[Request | Row] = list(wave)
        hidden = reader.read([request.ids[:position] for request in wave])
        while True:
            heirs = [(index, heir) for index, lane in enumerate(lanes) for heir in _heirs(lane, position)]
            if drawing := [(index, heir) for index, heir in heirs if isinstance(heir, Row)]:
                writer.extend(
                    [row for _, row in drawing], model.logits(hidden[[index for index, _ in drawing]])
                )
            heirs = [(index, heir) for index, heir in heirs if isinstance(heir, Request) or heir.tokens_left]
            if not heirs:
                break
            reader.keep([index for index, _ in heirs])
            lanes = [heir for _, heir in heirs]
            hidden = reader.read(
                [[x.ids[position] if isinstance(x, Request) else x.answer.ids[-1]] for x in lanes]
            )
            position += 1


def _keeps_rows_apart(model: Network) -> bool:
    """With its cache, transformers' RWKV gives each row the last one's state. A trial finds such models."""

    def outputs(cache: Cache, neighbour: int) -> Tensor:
        ids = torch.tensor([[neighbour] * 3, [0, 1, 0], [neighbour] * 3], device=model.device)
        model(ids[:, :2], cache=cache)
        return model(ids[:, 2:], cache=cache)[1].float()

    if not isinstance(model.new_cache().mixers[0], OwnCache):
        return True
    with torch.autocast(model.device.type, enabled=False):
        try:
            cache = model.new_cache()
            first = outputs(cache, 0)
            return cache.can_keep_rows or bool(
                (first - outputs(model.new_cache(), 1)).abs().max() <= ROUNDING * first.abs().max()
            )
        except RuntimeError:  # shapes that fit one row only
            return False


def _heirs(lane: Request | Row, position: int) -> Sequence[Request | Row]:
    """A prompt that has been read gives way to its rows."""
    return lane.rows if isinstance(lane, Request) and len(lane.ids) == position else [lane]


def _waves(requests: Sequence[Request], rows_at_once: int, tokens: int) -> Iterator[list[Request]]:
    """Shortest first. No prompt in a wave ends after the answers to its first one do."""
    wave: list[Request] = []
    for request in sorted(requests, key=lambda request: len(request.ids)):
        most_rows = min(rows_at_once, tokens // request.length)
        for part in request.in_parts(most_rows):
            rows = sum(len(each.rows) for each in [*wave, part])
            if wave and (rows > most_rows or len(part.ids) > wave[0].length):
                yield wave
                wave = []
            wave.append(part)
    yield wave


class _Reader:
    """A model with its cache, whose rows can be dropped and repeated."""

    def __init__(self, model: Network) -> None:
        self._model = model
        self._cache: Cache | None = None
        self._ids = torch.empty(0, dtype=torch.int64, device=model.device)  # of each row of the cache
        self._places: list[int] = []  # of the rows that are still wanted, in the cache

    def read(self, ids: list[list[int]]) -> Tensor:
        """Each row's last hidden state."""
        new = torch.tensor(ids, device=self._model.device)
        if not self._places:
            self._places = list(range(len(ids)))
            self._ids = new[:, :0]
        padded = new.new_zeros(len(self._ids), new.shape[1])
        padded[self._places] = new
        self._ids = torch.cat([self._ids, padded], 1)
        if self._cache is None:
            self._cache = self._model.new_cache()
            padded = self._ids
        return self._model(padded, cache=self._cache)[self._places, -1]

    def keep(self, rows: list[int]) -> None:
        """A cache that cannot do so carries idle rows until they are half, and is then made again."""
        places = [self._places[row] for row in rows]
        if places == list(range(len(self._ids))):
            self._places = places
            return
        index = torch.tensor(places, device=self._ids.device)
        if self._cache and self._cache.can_keep_rows:
            self._cache.keep(index)
        elif len(set(places)) == len(places) and 2 * len(places) > len(self._ids):
            self._places = places
            return
        else:
            self._cache = None
        self._ids = self._ids[index]
        self._places = list(range(len(places)))
