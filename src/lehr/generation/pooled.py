"""Which rows decode at once. A finished row leaves, and waiting prompts take the room that has come free."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from lehr.generation.answers import Request, Row, Writer
from lehr.generation.decoder import Decoder, Prompt
from lehr.kernels.decoding import Spans
from lehr.model.transformer import Transformer
from lehr.spec.decoding import READ_TOKENS, DecodingRoom

REFILL_SHARE = 0.75  # of the most rows: reading prompts is a pass of its own, which should serve many


@dataclass
class _Lane:
    """A row while it decodes."""

    row: Row
    ids: list[int]  # that were read for it
    lease: range  # the slots of its whole request, which begin with those of the ids
    first_own_slot: int
    own_length: int = 1  # with the token that it reads next

    @property
    def span(self) -> tuple[int, int, int, int]:
        return self.lease.start, len(self.ids), self.first_own_slot, self.own_length


def decode_from_pool(
    model: Transformer, requests: Sequence[Request], writer: Writer, room: DecodingRoom, dtype: torch.dtype
) -> None:
    longest_first = sorted(requests, key=lambda request: -len(request.ids))
    waiting = deque(part for request in longest_first for part in request.in_parts(_rows_in(room, request)))
    slots = _pool_size(waiting, room)
    decoder = Decoder(model, slots, writer.vocab_size, dtype)
    switches = model.spec.rope_switches
    lanes: list[_Lane] = []
    while waiting or lanes:
        hidden = []
        if lanes:
            spans = Spans([lane.span for lane in lanes], model.device)
            hidden.append(decoder.step([lane.row.answer.ids[-1] for lane in lanes], spans))
            for lane in lanes:
                lane.own_length += 1
        if len(lanes) <= REFILL_SHARE * room.rows:
            hidden += [
                decoder.read(prompts) for prompts in _in_passes(_admit(waiting, lanes, room.rows, slots))
            ]
        writer.extend([lane.row for lane in lanes], decoder.logits(torch.cat(hidden)))

        kept = []
        for index, lane in enumerate(lanes):
            if lane.row.tokens_left and len(lane.ids) + lane.own_length - 1 in switches:
                # Past LongRoPE's switch no key is right any more, so it starts again from all its ids.
                waiting.appendleft(Request(lane.ids + lane.row.answer.ids[-lane.own_length :], [lane.row]))
            elif lane.row.tokens_left:
                kept.append(index)
        if len(kept) < len(lanes):
            decoder.keep(kept)
            lanes = [lanes[index] for index in kept]


def _rows_in(room: DecodingRoom, request: Request) -> int:
    return min(room.rows, (room.tokens - len(request.ids)) // request.rows[0].tokens_left)


def _slots_for(request: Request) -> int:
    return len(request.ids) + len(request.rows) * (request.length - len(request.ids))


def _pool_size(requests: Sequence[Request], room: DecodingRoom) -> int:
    """For twice the most rows, as a request keeps its slots until its last row is done."""
    sizes = sorted(map(_slots_for, requests), reverse=True)
    at_once = -(-2 * room.rows * len(requests) // sum(len(request.rows) for request in requests))
    return max(sizes[0], min(room.tokens, sum(sizes[:at_once])))


def _admit(waiting: deque[Request], lanes: list[_Lane], most_rows: int, slots: int) -> list[Prompt]:
    """Moves requests from `waiting` to `lanes` while there is room. Their prompts have yet to be read."""
    prompts = []
    while waiting and len(lanes) + len(waiting[0].rows) <= most_rows:
        lease = _free_run({lane.lease for lane in lanes}, _slots_for(waiting[0]), slots)
        if lease is None:
            break
        request = waiting.popleft()
        first = lease.start + len(request.ids)
        each = request.length - len(request.ids)
        lanes += [
            _Lane(row, request.ids, lease, first + index * each) for index, row in enumerate(request.rows)
        ]
        prompts.append(Prompt(request.ids, lease.start, len(request.rows)))
    return prompts


def _free_run(taken: set[range], size: int, slots: int) -> range | None:
    start = 0
    for lease in sorted(taken, key=lambda lease: lease.start):
        if start + size <= lease.start:
            break
        start = lease.stop
    return range(start, start + size) if start + size <= slots else None


def _in_passes(prompts: list[Prompt]) -> Iterator[list[Prompt]]:
    together: list[Prompt] = []
    for prompt in prompts:
        if together and sum(len(each.ids) for each in [*together, prompt]) > READ_TOKENS:
            yield together
            together = []
        together.append(prompt)
    if together:
        yield together
