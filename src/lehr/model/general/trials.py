"""What a model of transformers does, found by running its stand-in on a few tokens in fp32.

A faster way is taken only where its trial shows that it gives what the plain one does.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from lehr.model.general.calls import Caller, OwnCache
from lehr.model.general.library import Model, text_settings
from lehr.model.general.stand_in import Narrowed
from lehr.spec.general import Caching

LENGTH = 12
CUT = 5  # where the second document starts; no multiple of a stand-in's spans
ATTEMPTS = 3  # rounding may flip a router's close choice, but a fault shows on any tokens
TOLERANCE = 1e-4
TINY = 2.0**-20  # a logit that no cap bends
HUGE = 2.0**60
# Any other kind of layer might count its blocks of positions from the row's start, too far apart to show.
_PACKED_LAYERS = {"full_attention", "sliding_attention"}


class Bend(NamedTuple):
    """What a model does to its head's output."""

    scale: float = 1.0
    cap: float = 0.0

    def of(self, logits: Tensor) -> Tensor:
        logits = logits * self.scale
        return torch.tanh(logits / self.cap) * self.cap if self.cap else logits


class Use(NamedTuple):
    """Of a model's parts by a text."""

    logits: Tensor
    reached: set[str]  # the parameters that the logits depend on
    linear: dict[str, bool]  # each `nn.Linear` that is called: whether it computes no more than one
    changed: list[str]  # the parameters that the call wrote to

    @property
    def hides_layers(self) -> bool:
        """Whether most of what is called is not in the graph, as reversible layers are not."""
        hidden = [name for name in self.linear if f"{name}.weight" not in self.reached]
        return 2 * len(hidden) > len(self.linear) + 1  # a tied head is reached under another name


def drawn_ids(model: Model, rows: int = 1) -> Tensor:
    return torch.randint(text_settings(model).vocab_size, (rows, LENGTH))


def use_of(model: Model) -> Use:
    linear = {}

    def note(name: str, layer: nn.Linear, inputs: tuple[Tensor, ...], output: Any) -> None:
        is_plain = type(layer).forward in (nn.Linear.forward, Narrowed.forward)
        linear[name] = is_plain or _holds(lambda: _agree(output, nn.Linear.forward(layer, *inputs)))

    versions = {name: weight._version for name, weight in model.named_parameters()}
    with ExitStack() as hooks, torch.enable_grad():
        for name, layer in model.named_modules():
            if isinstance(layer, nn.Linear):
                hooks.enter_context(layer.register_forward_hook(partial(note, name)))
        logits = Caller(model, taps_head=False).plain(drawn_ids(model))
    leaves = _leaves_of(logits)
    weights = dict(model.named_parameters())
    return Use(
        logits.detach(),
        reached={name for name, weight in weights.items() if weight in leaves},
        linear=linear,
        changed=[name for name, weight in weights.items() if weight._version != versions.get(name)],
    )


def _leaves_of(result: Tensor) -> set[Tensor]:
    """From the graph alone, as gradients would take the whole model's memory."""
    seen = set()
    waiting = [result.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting.extend(earlier for earlier, _ in node.next_functions)
    return {node.variable for node in seen if hasattr(node, "variable")}


@torch.no_grad()
def bend_of(model: Model) -> Bend | None:
    """None if the logits are more than a scale and a cap on a linear head's.

    The head's output is replaced by known values, as a cap would not show on small ones.
    """
    head = model.get_output_embeddings()
    if not isinstance(head, nn.Linear):
        return None
    ids = drawn_ids(model)
    known = torch.randn(1, LENGTH, head.out_features) * torch.logspace(-1, 3, LENGTH)[:, None]
    known[0, :2] = torch.tensor([[TINY], [HUGE]])
    calls = []

    def replace_output(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        calls.append((inputs[0], output))
        return known.clone()

    try:
        with head.register_forward_hook(replace_output):
            logits = Caller(model, taps_head=False).plain(ids)
        ((hidden, output),) = calls
    except Exception:
        return None
    if not output.shape == logits.shape == known.shape:
        return None
    scale = logits[0, 0, 0].item() / TINY
    highest = logits[0, 1, 0].item()
    bend = Bend(_tidy(scale), _tidy(highest) if highest < scale * HUGE / 2 else 0.0)
    is_linear = _agree(output, F.linear(hidden, head.weight, head.bias))
    is_bent = torch.allclose(logits, bend.of(known), rtol=1e-5, atol=1e-9)
    taps = is_linear and is_bent and _holds(lambda: _agree(Caller(model, taps_head=True).plain(ids), hidden))
    return bend if taps else None


def _tidy(value: float) -> float:
    """Without the last bit, in which CPUs may differ."""
    return float(f"{value:.6g}")


@torch.no_grad()
def is_causal(model: Model, caller: Caller) -> bool:
    """A position sees no later token, and no other row."""

    def trial() -> bool:
        ids = drawn_ids(model, rows=2)
        other = drawn_ids(model, rows=2)
        other[1, :CUT] = ids[1, :CUT]
        return _agree(caller.plain(other)[1, :CUT], caller.plain(ids)[1, :CUT])

    return any(trial() for _ in range(ATTEMPTS))


def packs(model: Model, caller: Caller) -> bool:
    """Whether each document of a row gives what it gives alone.

    A faint leak would pass for rounding, so the gradient from one to the other must also be exactly zero.
    """
    if not set(getattr(text_settings(model), "layer_types", None) or ()) <= _PACKED_LAYERS:
        return False
    starts = torch.arange(LENGTH)[None] == CUT

    def trial() -> bool:
        ids = drawn_ids(model)
        embedded: list[Tensor] = []
        embedding = model.get_input_embeddings()
        with embedding.register_forward_hook(lambda *call: embedded.append(call[-1])), torch.enable_grad():
            together = caller.packed(ids, starts)
            second = together[:, CUT:]
            (gradient,) = torch.autograd.grad(second, embedded[0], torch.randn_like(second))
        with torch.no_grad():
            alone = torch.cat([caller.plain(ids[:, :CUT]), caller.plain(ids[:, CUT:])], 1)
        return _agree(together, alone) and bool(gradient[:, CUT:].any()) and not gradient[:, :CUT].any()

    return any(_holds(trial) for _ in range(ATTEMPTS))


@torch.no_grad()
def blocks_repeat(model: Model, caller: Caller, names: list[str]) -> bool:
    """Whether a block gives the same when it is called again, as recomputation calls it."""
    verdicts = []

    def again(block: nn.Module, inputs: tuple[Any, ...], keywords: dict[str, Any], output: Any) -> None:
        repeated = block.forward(*inputs, **keywords)
        verdicts.append(_agree(tree_leaves(repeated)[0], tree_leaves(output)[0]))

    def trial() -> bool:
        with ExitStack() as hooks:
            for name in names:
                hooks.enter_context(model.get_submodule(name).register_forward_hook(again, with_kwargs=True))
            caller.plain(drawn_ids(model))
        return all(verdicts)

    return _holds(trial)


@torch.no_grad()
def caching_of(model: Model, caller: Caller) -> Caching:
    def trial(takes_positions: bool) -> bool:
        ids = drawn_ids(model)
        cache = OwnCache(takes_positions)
        parts = [caller.cached(part, cache) for part in ids.split(LENGTH - 3, 1)]
        return _agree(torch.cat(parts, 1), caller.plain(ids))

    for _ in range(ATTEMPTS):
        if _holds(partial(trial, takes_positions=False)):
            return "own"
        if _holds(partial(trial, takes_positions=True)):
            return "own with positions"
    return "none"


def _agree(found: Tensor, expected: Tensor) -> bool:
    if found.shape != expected.shape:
        return False
    return bool((found - expected).abs().max() < TOLERANCE * expected.abs().max())


def _holds(trial: Callable[[], bool]) -> bool:
    """A model that cannot be called in some way may raise anything."""
    try:
        return trial()
    except Exception:
        return False
