"""An adapter as lehr's own LoRA, so that it goes on training, or stays apart from a base in few bits."""

from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from lehr.config.optimizer import Lora
from lehr.config.schema import filled
from lehr.config.start import Init
from lehr.config.trainable import adapted, adapter, condensed
from lehr.formats.peft.folder import PeftReader
from lehr.model.initialise import USUAL, initial_weights
from lehr.spec.parameters import within


def lora_of(reader: PeftReader, given: Lora, keeps_rank: bool) -> Lora:
    """The adapter's settings stand for what is left open."""
    parameters = reader.spec.parameters()
    changes = reader.adapter.changes
    adaptable = {name for name, part in parameters.items() if part.role == "hidden" and part.takes_adapter}
    pairs = {name: pair for name, pair in changes.pairs.items() if name in adaptable}
    lora = given
    if pairs:
        if not keeps_rank:
            lora = replace(lora, rank=max(pair.rank for pair in pairs.values()))
        if not lora.targets and pairs.keys() != {f"{layer}.weight" for layer in adapted(lora, reader.spec)}:
            lora = replace(lora, targets=tuple(condensed(pairs.keys(), parameters)))
        lora = filled(lora, alpha=next(iter(pairs.values())).scale * lora.rank)
    trained = {name for name in changes.trained if parameters[name].is_trainable}
    return filled(lora, train=tuple(condensed(trained, parameters)) or None)


def unmerged_factors(
    reader: PeftReader, lora: Lora, seed: int = 0, init: Init = USUAL
) -> Iterator[tuple[str, Tensor]]:
    """Of the pairs that `lora` takes over. Further ranks start as those of a new adapter do."""
    parameters = reader.spec.parameters()
    for name, pair in reader.under(lora).continued_pairs.items():
        factors = within(name.removesuffix(".weight"), adapter(parameters[name], lora.rank))
        name_a, name_b = factors
        values = dict(initial_weights(factors, seed, init))
        values[name_a][..., : pair.rank, :] = pair.a
        values[name_b][..., : pair.rank] = pair.at_scale(lora.scale).b
        yield from values.items()
