"""The run file's sections on text: where it is, how it is read, and how it becomes tokens."""

import codecs
import dataclasses
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from lehr.config.values import (
    Count,
    FilePath,
    Reference,
    whole_number,
)
from lehr.errors import Refusal, suggest

Format = Literal["text", "jsonl", "json", "csv", "tsv", "parquet", "arrow", "hermes"]
MIN_TRAINED_VOCABULARY = 266  # the bytes and the special tokens
SAMPLE_FIELDS = (
    "instruction",
    "input",
    "history",
    "output",
    "prompt",
    "completion",
    "messages",
    "conversations",
    "system",
    "tools",
)


@dataclass(frozen=True)
class Tokenizer:
    shorthand: ClassVar[str] = "path"

    path: Reference | None = None  # a tokenizer.json, a Hugging Face folder or hub id, or `bytes`
    train: Annotated[int, whole_number(MIN_TRAINED_VOCABULARY, 2**22)] | None = (
        None  # ids of a BPE trained on the sources
    )
    eos: str | None = None
    bos: str | None = None
    add: tuple[str, ...] = ()  # new tokens

    def __post_init__(self) -> None:
        if self.path and self.train:
            raise Refusal("give either a tokenizer or `train`, not both.", "train")


@dataclass(frozen=True)
class Source:
    shorthand: ClassVar[str] = "path"

    path: tuple[FilePath, ...] | None = None  # files, folders and globs
    hub: str | None = None  # or a data set on the Hugging Face hub, with the next three keys
    config: str | None = None
    split: str | None = None
    revision: str | None = None
    format: Format | None = None  # by default each file's suffix decides
    field: str = "text"
    encoding: str = "utf-8"
    strip: bool = False  # drop white space around each text; a record left with none is a bad record
    bad_records: Literal["refuse", "skip"] = "refuse"
    shuffle: bool = True
    repeat: bool = True  # whether the plan may take more than one pass
    shuffle_window: Count | None = None  # chunks move only within groups of this many
    tokens_per_pass: Count | None = None  # a pass ends here, and leaves out the rest of its order
    kind: Literal["text", "samples"] | None = None  # by default the first records' fields decide
    fields: dict[str, str] = dataclasses.field(default_factory=dict)  # a sample's field → its name here

    def __post_init__(self) -> None:
        if bool(self.path) == bool(self.hub):
            raise Refusal("a source needs either `path` or `hub`.")
        for name in ("config", "split", "revision"):
            if getattr(self, name) and not self.hub:
                raise Refusal("has no effect without `hub`. Remove it.", name)
        if self.shuffle_window and not self.shuffle:
            raise Refusal("has no effect with `shuffle: false`. Remove it.", "shuffle_window")
        for name in (name for name in self.fields if name not in SAMPLE_FIELDS):
            raise Refusal(f"a sample has no such field. {suggest(name, SAMPLE_FIELDS)}", f"fields.{name}")
        if self.fields and self.kind == "text":
            raise Refusal("has no effect on text, whose field is named with `field`. Remove it.", "fields")
        for name in ("field", "strip", "shuffle_window", "tokens_per_pass") if self.has_samples else ():
            if getattr(self, name) != getattr(Source, name):
                raise Refusal("has no effect on samples. Remove it.", name)
        try:
            "".encode(codecs.lookup(self.encoding).name)
        except LookupError:
            raise Refusal("unknown encoding. Try utf-8, utf-16 or cp1252.", "encoding") from None

    @property
    def has_samples(self) -> bool:
        return self.kind == "samples" or bool(self.fields)


@dataclass(frozen=True)
class Chat:
    """How samples become rows."""

    shorthand: ClassVar[str] = "template"

    template: Literal["own", "roles", "chatml", "bare", "human"] | None = None
    template_file: FilePath | None = None  # in Jinja
    loss: Literal["answers", "all"] = "answers"
    overlong: Literal["truncate", "drop", "refuse"] = "truncate"

    def __post_init__(self) -> None:
        if self.template and self.template_file:
            raise Refusal("give either `template` or `template_file`, not both.", "template_file")
