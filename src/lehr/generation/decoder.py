"""lehr's own layers on rows of any lengths: prompts are read into a pool, and then each row gains a token."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from lehr.generation.prepared import Preparer, fused
from lehr.kernels.decoding import FusedBlock, KeyValuePool, Spans
from lehr.model.attention import Attention
from lehr.model.layers import extend
from lehr.model.prefixes import PrefixTree, can_share_prefixes
from lehr.model.recurrence import RecurrentState
from lehr.model.sequence import SequenceInfo
from lehr.model.transformer import Transformer
from lehr.spec.attention import AttentionSpec
from lehr.values import IGNORED


class Prompt(NamedTuple):
    ids: list[int]
    first_slot: int
    rows: int  # that go on from it


class _Storing(NamedTuple):
    """Attention's cache while prompts are read."""

    pool: KeyValuePool
    places: Tensor  # of the prompts' tokens in the row that is read
    slots: Tensor

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        self.pool.store(self.slots, keys[0][:, self.places], values[0][:, self.places])
        return keys, values


class _Stepping(NamedTuple):
    pool: KeyValuePool
    spans: Spans


class _PooledAttention(Attention):
    def attend(self, q: Tensor, k: Tensor, v: Tensor, sequence: SequenceInfo, cache: Any) -> Tensor:
        if not isinstance(cache, _Stepping):
            return super().attend(q, k, v, sequence, cache)
        q, k = self.positioned(q, k, sequence)
        return cache.pool.attend(q[:, 0], k[:, 0], v[:, 0], cache.spans)[:, None]


class _Apart(NamedTuple):
    """A recurrent mixer's cache while prompts are read: each one's length and state."""

    lengths: list[int]
    states: list[RecurrentState]


class _ReadsApart(nn.Module):
    """Extends a recurrent mixer."""

    def forward(self, x: Tensor, sequence: SequenceInfo, cache: RecurrentState | _Apart) -> Tensor:
        mix = super().forward
        if not isinstance(cache, _Apart):
            return mix(x, sequence, cache)
        alone = replace(sequence, documents=None)
        parts = zip(x.split(cache.lengths, 1), cache.states, strict=True)
        return torch.cat([mix(part, alone, state) for part, state in parts], 1)


class Decoder:
    """New rows go behind those that it has."""

    def __init__(self, model: Transformer, slots: int, vocab_size: int, dtype: torch.dtype) -> None:
        preparer = Preparer(model, dtype)
        self.logits = preparer.head(vocab_size)
        self._device = model.device
        self._spec = model.spec
        self._model = model
        self._blocks = [preparer.twin(block) for block in model.own_blocks()]
        self._pools: dict[int, KeyValuePool] = {}
        self._states: dict[int, RecurrentState] = {}
        self._fused: dict[int, FusedBlock | None] = {}
        self._last = self._tensor([])  # each row's latest token
        mixers = [block.mixer for block in self._spec.blocks]
        self._first_alike = [mixers.index(mixer) for mixer in mixers]
        for layer, (block, mixer) in enumerate(zip(self._blocks, mixers, strict=True)):
            if isinstance(mixer, AttentionSpec):
                extend(block.mixer, _PooledAttention)
                self._pools[layer] = KeyValuePool(mixer, slots, self._device, dtype)
                self._fused[layer] = fused(block, self._pools[layer])
            else:
                extend(block.mixer, _ReadsApart)
                self._states[layer] = RecurrentState()

    def read(self, prompts: Sequence[Prompt]) -> Tensor:
        """All in one row. It gives the last hidden state for each of their rows."""
        lengths = [len(prompt.ids) for prompt in prompts]
        ids, places, sequences = self._in_one_row([prompt.ids for prompt in prompts])
        slots = self._tensor([prompt.first_slot + i for prompt in prompts for i in range(len(prompt.ids))])
        caches: dict[int, Any] = {layer: _Storing(pool, places, slots) for layer, pool in self._pools.items()}
        caches |= {layer: _Apart(lengths, [RecurrentState() for _ in prompts]) for layer in self._states}
        x = self._model.embed(ids, sequences[0].positions, None)
        for layer, block in enumerate(self._blocks):
            x = block(x, sequences[self._first_alike[layer]], caches[layer])
        owners = self._tensor([index for index, prompt in enumerate(prompts) for _ in range(prompt.rows)])
        for layer, state in self._states.items():
            added = RecurrentState.joined(caches[layer].states)
            added.keep(owners)
            self._states[layer] = RecurrentState.joined([state, added])
        self._last = torch.cat([self._last, self._tensor([prompt.ids[-1] for prompt in prompts])[owners]])
        ends = self._tensor(list(accumulate(lengths)))
        return self._model.normalise(x[0, places[ends - 1]])[owners]

    def step(self, tokens: list[int], spans: Spans) -> Tensor:
        """Each row's hidden state after one more token."""
        blocks = self._spec.blocks
        sequences = {
            layer: SequenceInfo.of_last_tokens(blocks[layer].mixer, spans.lengths)
            for layer in set(self._first_alike)
        }
        ids = self._tensor(tokens)
        x = self._model.embed(ids[:, None], sequences[0].positions, None, self._last[:, None])
        self._last = ids
        for layer, block in enumerate(self._blocks):
            sequence = sequences[self._first_alike[layer]]
            if whole := self._fused.get(layer):
                x = whole(x.float().contiguous(), spans, sequence.cos, sequence.sin)
            elif layer in self._pools:
                x = block(x, sequence, _Stepping(self._pools[layer], spans))
            else:
                x = block(x, sequence, self._states[layer])
        return self._model.normalise(x[:, 0])

    def keep(self, rows: list[int]) -> None:
        index = self._tensor(rows)
        self._last = self._last[index]
        for state in self._states.values():
            state.keep(index)

    def _in_one_row(self, prompts: list[list[int]]) -> tuple[Tensor, Tensor, dict[int, SequenceInfo]]:
        """Its ids, the place in it of each prompt's each token, and a layout for each kind of mixer.

        As a tree where that can be, so that what begins alike is read once.
        """
        spec = self._spec
        layers = set(self._first_alike)
        if (
            len(prompts) > 1
            and self._device.type == "cpu"
            and can_share_prefixes(spec, max(map(len, prompts)))
        ):
            rows = pad_sequence(
                [torch.tensor(ids) for ids in prompts], batch_first=True, padding_value=IGNORED
            )
            tree = PrefixTree.of(rows, None, labels=rows)
            sequences = {layer: SequenceInfo.of_tree(spec.attentions[layer], tree) for layer in layers}
            return tree.ids, tree.places[rows != IGNORED], sequences
        ids = self._tensor([[token for prompt in prompts for token in prompt]])
        starts = None
        if len(prompts) > 1:
            starts = self._tensor([[place == 0 for prompt in prompts for place in range(len(prompt))]])
        sequences = {layer: SequenceInfo.of(spec, ids, starts, layer=layer) for layer in layers}
        return ids, torch.arange(ids.shape[1], device=self._device), sequences

    def _tensor(self, values: list[Any]) -> Tensor:
        return torch.tensor(values, device=self._device, dtype=None if values else torch.int64)
