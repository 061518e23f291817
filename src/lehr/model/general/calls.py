"""How a model of transformers is called: up to its head, on packed rows, and with its own cache."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lehr.model.general.library import Model, contained, holds_only_keys_and_values
from lehr.model.layers import extend
from lehr.model.sequence import positions_in_documents
from lehr.plugins import accepts

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")  # by version and architecture


class Tapped(nn.Module):
    """Extends a head. While `inputs` is a list, it puts its input there and computes nothing.

    So the model's own `forward` does all that comes before the head, wherever its author put that.
    """

    inputs: list[Tensor] | None
    out_features: int

    def forward(self, hidden: Tensor) -> Tensor:
        if self.inputs is None:
            return super().forward(hidden)
        self.inputs.append(hidden)
        return hidden.new_zeros(len(hidden), 1, self.out_features)


@dataclass
class OwnCache:
    """What the model has returned for the tokens so far."""

    takes_positions: bool
    steady_positions: int = 0  # the first token beyond these changes the positions of all before it
    kept: Any = None
    ids: Tensor | None = None

    @property
    def can_keep_rows(self) -> bool:
        return holds_only_keys_and_values(self.kept)

    def keep(self, rows: Tensor) -> None:
        self.kept.reorder_cache(rows)
        if self.ids is not None:
            self.ids = self.ids[rows]


class Caller:
    """With `taps_head` it gives the head's input, and else the logits."""

    def __init__(self, model: Model, taps_head: bool) -> None:
        self._model = model
        self.head = model.get_output_embeddings() if taps_head else None
        if self.head is not None and not isinstance(self.head, Tapped):
            extend(self.head, Tapped, inputs=None)

    def plain(self, ids: Tensor) -> Tensor:
        return self._call(ids, use_cache=False)[0]

    def packed(self, ids: Tensor, starts: Tensor) -> Tensor:
        """transformers' masks keep documents apart where positions start anew."""
        places = torch.arange(ids.shape[1], device=ids.device)
        positions = positions_in_documents(places, starts)
        return self._call(ids, use_cache=False, position_ids=positions)[0]

    def cached(self, ids: Tensor, cache: OwnCache) -> Tensor:
        """After the prompt a token at a time, which is all that some recurrent layers take."""
        new = ids.shape[1]
        if cache.ids is not None and new > 1:
            return torch.cat([self.cached(token, cache) for token in ids.split(1, 1)], 1)
        cache.ids = ids if cache.ids is None else torch.cat([cache.ids, ids], 1)
        length = cache.ids.shape[1]
        if length == cache.steady_positions + 1:
            cache.kept = None
            ids = cache.ids
        name = next(name for name in _CACHE_NAMES if accepts(self._model.forward, name))
        arguments = {name: cache.kept}
        if cache.takes_positions:
            arguments["position_ids"] = torch.arange(length - ids.shape[1], length, device=ids.device)[None]
        hidden, output = self._call(ids, use_cache=True, **arguments)
        cache.kept = next(output[name] for name in _CACHE_NAMES if name in output)
        return hidden[:, -new:]

    def _call(self, ids: Tensor, **arguments: Any) -> tuple[Tensor, Any]:
        with contained():
            if self.head is None:
                output = self._model(input_ids=ids, **arguments)
                return output.logits, output
            self.head.inputs = []
            try:
                output = self._model(input_ids=ids, **arguments)
                (hidden,) = self.head.inputs
                return hidden, output
            finally:
                self.head.inputs = None
