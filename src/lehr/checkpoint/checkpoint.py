"""One checkpoint: weights, optimizer state, tokenizer and record, under checksums.

Data position, rate and phase follow from the step, so they are not saved. Format 1 has one file of
weights and one of optimizer state. Format 2, of a model that is split over devices, has both in parts.
Format 3 is either of them without a tokenizer. Format 4 is any of them with quantized tensors, or a thin
one: it names the run's base in place of holding the frozen weights.
"""

import json
from collections import ChainMap
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lehr.checkpoint.record import Record
from lehr.checkpoint.seals import CHECKSUMS, DESCRIPTION, checkpoint_damage
from lehr.checkpoint.shards import StoredTensors, origins, write_in_turn
from lehr.config.sharding import Shard
from lehr.data.tokenizer import Tokenizer
from lehr.distributed.team import Team
from lehr.errors import Refusal
from lehr.files import aside, check_format, file_checksum, read_json, sync_file, writing_folder
from lehr.values import MAX_DEVICES, decided

if TYPE_CHECKING:
    from torch import Tensor

WHOLE_FORMAT = 1
PARTS_FORMAT = 2
WITHOUT_TOKENIZER_FORMAT = 3
FORMAT = 4
WEIGHTS = "model.safetensors"
OPTIMIZER = "optimizer.safetensors"
FILES = {WEIGHTS, OPTIMIZER, DESCRIPTION, CHECKSUMS, *Tokenizer.FILES}


@dataclass(frozen=True)
class Checkpoint:
    path: Path

    @property
    def files(self) -> set[str]:
        """Those that belong to it, whether or not they are there."""
        files = FILES - {WEIGHTS, OPTIMIZER} | {*self._parts_of(WEIGHTS), *self._parts_of(OPTIMIZER)}
        return files if self.has_tokenizer else files - set(Tokenizer.FILES)

    @property
    def has_tokenizer(self) -> bool:
        return self._described("tokenizer") is not False

    @property
    def is_thin(self) -> bool:
        return self._described("base") is not None

    def damage(self, team: Team | None = None) -> str | None:
        """What is wrong with it, if anything. This reads every byte, with the help of a `team` that waits."""
        if damage := checkpoint_damage(self.path, [DESCRIPTION]):
            return damage
        self.description()  # a newer one may have other files, and must not be taken for damaged
        return checkpoint_damage(self.path, sorted(self.files - {CHECKSUMS}), team)

    def _described(self, key: str) -> object:
        try:
            return read_json(self.path / DESCRIPTION).get(key)
        except Refusal:
            return None

    def _parts_of(self, name: str) -> list[str]:
        parts = self._described("parts")
        if type(parts) is not int or not 0 < parts <= MAX_DEVICES:
            return [name]
        return [_part(name, number) for number in range(parts)]

    def describe(self) -> tuple[int, Record]:
        """The step and the record."""
        content = self.description()
        return content["step"], Record.from_json(content["record"], self.path / DESCRIPTION)

    def description(self) -> dict[str, Any]:
        content = read_json(self.path / DESCRIPTION)
        check_format(self.path / DESCRIPTION, content, FORMAT)
        return content

    def tensors(self, name: str) -> StoredTensors:
        """WEIGHTS or OPTIMIZER."""
        return StoredTensors([self.path / part for part in self._parts_of(name)])

    def load(
        self, name: str, into: Mapping[str, "Tensor"], shards: Mapping[str, Shard] | None = None
    ) -> None:
        """A tensor at a time. One that is named in `shards` gets that shard."""
        stored = self.tensors(name)
        for key, tensor in into.items():
            stored.read(key, tensor.detach(), (shards or {}).get(key))

    def write(
        self,
        step: int,
        record: Record,
        tokenizer: Tokenizer | None,
        weights: dict[str, "Tensor"],
        optimizer: dict[str, "Tensor"],
        team: Team | None = None,
        shards: Mapping[str, Shard] | None = None,
        is_thin: bool = False,
    ) -> None:
        """With `shards`, every process writes a part. The first alone makes the folder, and commits it."""
        team = team or Team()
        folder = aside(self.path)
        checksums = {}
        with writing_folder(self.path) if team.is_first else nullcontext():
            team.all_gather("the folder is there")
            for name, tensors in {WEIGHTS: weights, OPTIMIZER: optimizer}.items():
                if shards or team.is_first:
                    path = folder / (_part(name, team.rank) if shards else name)
                    metadata = ({"format": "pt"} | origins(tensors, shards)) if shards else None
                    save_tensors(tensors, path, metadata)
                    sync_file(path)
                    checksums[path.name] = file_checksum(path)
            checksums = dict(ChainMap(*team.all_gather(checksums)))
            if team.is_first:
                description = _description(step, record, team.size if shards else 0, bool(tokenizer), is_thin)
                _write_small_files(folder, description, tokenizer, checksums)
        team.all_gather("it is whole")


def _description(step: int, record: Record, parts: int, has_tokenizer: bool, is_thin: bool) -> str:
    """In the earliest format that can say it. A run folder is known by the record's place near the start."""
    head: dict[str, Any] = {"format": WHOLE_FORMAT}
    if parts:
        head |= {"format": PARTS_FORMAT, "parts": parts}
    if not has_tokenizer:
        head |= {"format": WITHOUT_TOKENIZER_FORMAT, "tokenizer": False}
    run = record.run
    if is_thin or run.optimizer.state == "8bit" or (run.lora and run.lora.base == "nf4"):
        head |= {"format": FORMAT}
    tail = ""
    if is_thin:
        base = {"reference": decided(run.model).base, "hash": decided(record.base).hash}
        tail = f',\n  "base": {json.dumps(base)}'
    opening = json.dumps(head | {"step": step}, indent=2).removesuffix("\n}")
    return f'{opening},\n  "record": {record.json_text}{tail}\n}}'


def _write_small_files(
    folder: Path, description: str, tokenizer: Tokenizer | None, of_tensors: dict[str, str]
) -> None:
    """The last of them has the checksums: their own, and those `of_tensors`."""
    names = [DESCRIPTION]
    if tokenizer:
        tokenizer.save(folder)
        names.extend(Tokenizer.FILES)
    (folder / DESCRIPTION).write_text(description, encoding="utf-8")
    checksums = of_tensors | {name: file_checksum(folder / name) for name in names}
    (folder / CHECKSUMS).write_text(json.dumps(checksums, indent=2, sort_keys=True), encoding="utf-8")


def _part(name: str, number: int) -> str:
    return name.replace(".", f"-{number:05}.")


def save_tensors(tensors: dict[str, "Tensor"], path: Path, metadata: dict[str, str] | None = None) -> None:
    write_in_turn(path, tensors, tensors.__getitem__, metadata)
