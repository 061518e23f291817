"""A saved model's tensors as a teacher holds them, and the hash by which a run knows that teacher again."""

import json
from collections.abc import Iterator
from itertools import chain

from torch import Tensor
from xxhash import xxh3_128_hexdigest

from lehr.config.model import Model
from lehr.config.optimizer import Lora
from lehr.config.schema import flattened, to_plain
from lehr.config.trainable import all_parameters
from lehr.formats.base_weights import hash_of
from lehr.formats.peft.folder import PeftReader
from lehr.formats.peft.unmerged import lora_of, unmerged_factors
from lehr.formats.reader import Reader
from lehr.formats.run_folder import CheckpointReader
from lehr.spec.model import LABELS


class TeacherWeights:
    """They can be read once. Adapters stay apart, as rounding merged weights would lose what they learnt."""

    def __init__(self, reader: Reader) -> None:
        self.lora, self._tensors = _with_adapters_apart(reader)
        keys = flattened(to_plain(Model.of(reader.spec), brief=True))
        self._settings = {key: value for key, value in keys if key not in LABELS and "dropout" not in key}
        self._hashes: dict[str, str] = {}

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in self._tensors:
            self._hashes[name] = hash_of(tensor)
            yield name, tensor

    def identity(self) -> str:
        """Of its architecture and its values, so no path or file changes it. It reads those that are left."""
        self._hashes |= {name: hash_of(tensor) for name, tensor in self._tensors}
        parts = [self._settings, self.lora.scale if self.lora else None, self._hashes]
        return xxh3_128_hexdigest(json.dumps(parts, sort_keys=True).encode())


def _with_adapters_apart(reader: Reader) -> tuple[Lora | None, Iterator[tuple[str, Tensor]]]:
    if isinstance(reader, CheckpointReader) and (run := reader.record().run).lora:
        fetch = reader.fetch()
        return run.lora, ((name, fetch(name)) for name in all_parameters(run, reader.spec))
    if isinstance(reader, PeftReader):
        lora = lora_of(reader, Lora(), keeps_rank=False)
        apart = reader.under(lora)
        if apart.continued_pairs:
            adapter = reader.adapter
            base = adapter.applied_to(reader.base.weights(), apart.merged_pairs, adapter.frozen_types)
            return lora, chain(base.items(), unmerged_factors(reader, lora))
    return None, iter(reader.tensors())
