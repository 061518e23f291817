"""What every kind of saved model offers. `lehr.saved` has the table of the kinds."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from lehr.checkpoint.seals import CARD
from lehr.config import ModelSpec
from lehr.config.model import Model
from lehr.config.optimizer import Lora
from lehr.config.sharding import Shard
from lehr.data.tokenizer import Tokenizer
from lehr.files import read_text
from lehr.formats import hf_hub
from lehr.formats.heritage import MAX_CARD_MB, Heritage, read_heritage
from lehr.formats.stored_types import StoredTypes, types_in

if TYPE_CHECKING:
    from torch import Tensor

log = logging.getLogger(__name__)

USUAL_CONTEXT_LENGTH = 2048


@dataclass(frozen=True)
class Reader(ABC):
    """A kind needs `open` and `tensors`. Opening reads only settings, and imports no torch."""

    reference: str  # as the user named it; a hub id with its commit
    folder: Path
    spec: ModelSpec
    context_length: int
    packing: dict[str, Any]  # `separators` and `isolate_documents`, if lehr trained it
    notices: tuple[str, ...] = field(default=(), kw_only=True)  # on how it is read, for whoever runs it

    dtype: ClassVar[str | None] = None  # of every tensor, where that is known without reading them
    keeps_tokenizer_apart: ClassVar[bool] = False  # so it has one, though there is none in the folder

    @property
    def is_lasting(self) -> bool:
        """Whether its tensors stay in place, and read back bit for bit on any machine, as a base's must."""
        return True

    @classmethod
    @abstractmethod
    def open(cls, reference: str, path: Path) -> "Reader | None":
        """None if what lies at `path` is of another kind."""

    @abstractmethod
    def tensors(self) -> Iterator[tuple[str, "Tensor"]]:
        """Under lehr's names and in the type that they are stored in, one at a time."""

    def with_base(self, open_model: Callable[[str], "Reader"], named: str | None) -> "Reader":
        """For a kind that leaves weights to another model. The user may have `named` where that lies."""
        if named:
            log.warning(f"--base has no effect, as {self.reference} has all its weights.")
        return self

    def check_base(self) -> None:  # noqa: B027, most kinds have none
        """Reads all of the model that it leaves weights to, and refuses one that has changed."""

    def under(self, lora: Lora | None) -> "Reader":
        """As the base of a run with this LoRA, which may take over adapters that are otherwise merged."""
        return self

    def weights(self) -> Mapping[str, "Tensor"]:
        return dict(self.tensors())

    def tensors_named(self, names: Collection[str]) -> dict[str, "Tensor"]:
        weights = self.weights()
        return {name: weights[name] for name in names}

    def shards(self, wanted: Mapping[str, Shard]) -> Iterator[tuple[str, "Tensor"]]:
        """Those slices, of the named tensors that it has."""
        return ((name, tensor[wanted[name]]) for name, tensor in self.tensors() if name in wanted)

    def stored_types(self, may_fetch: bool) -> StoredTypes:
        """Of the tensors that it gives. A hub's weights that are not here are fetched, or else guessed at."""
        if self.dtype == "fp32":
            return StoredTypes()
        if may_fetch:
            hf_hub.locate(self.reference, hf_hub.SETTINGS + hf_hub.WEIGHTS)
        return types_in(self.folder, self.spec)

    def tokenizer_folders(self) -> list[Path]:
        """Where to look, in order."""
        return [self.folder]

    def as_trained(self, tokenizer: Tokenizer) -> Tokenizer:
        """The tokenizer as the program that trained the model applied it."""
        return tokenizer

    def heritage(self) -> Heritage:
        return read_heritage(self.folder)

    def card(self, in_transformers: bool) -> str | None:
        """The README.md of an export."""
        path = self.folder / CARD
        return read_text(path, MAX_CARD_MB) if path.is_file() else None

    # For a program that also has files which describe a model without weights, or an output folder.

    @classmethod
    def architecture_language(cls, reference: str) -> str | None:
        """That of a file which, by its name alone, has no weights."""
        return None

    @classmethod
    def read_architecture(cls, path: Path, hidden_size: int | None) -> Model | None:
        """With another `hidden_size`, the sizes that the file leaves open follow it."""
        return None

    @classmethod
    def run_inside(cls, output: Path) -> Path | None:
        """Where lehr keeps its own run folder, when it writes this program's output."""
        return None
