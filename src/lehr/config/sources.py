"""The run file's sections on text: where it is, how it is read, and how it becomes tokens."""

import codecs
import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal, get_args

from lehr.errors import Refusal, suggest
from lehr.values import Count, FilePath, Natural, Reference, Span, whole_number

Format = Literal["text", "jsonl", "json", "csv", "tsv", "parquet", "arrow", "hermes"]
TokenFormat = Literal["megatron", "datatrove", "bin", "preset_pt"]
Kind = Literal["text", "samples", "instructions", "tokens"]
FORMATS: dict[str, Format] = {
    **dict.fromkeys((".txt", ".text", ".md", ".markdown", ".rst", ".tex", ".org", ".adoc"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather", ".ipc"), "arrow"),
    ".json": "json",
}
COMPRESSIONS = {".zst": "zstd", ".zstd": "zstd", ".gz": "gzip", ".bz2": "bz2"}
MIN_TRAINED_VOCABULARY = 266  # the bytes and the special tokens
ID_KEYS = ("dtype", "eos_id", "ignore_id", "predict_starts", "max_tokens")  # for token ids alone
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
    # The size of a BPE that is trained on the sources.
    train: Annotated[int, whole_number(MIN_TRAINED_VOCABULARY, 2**22)] | None = None
    eos: str | None = None  # the token that ends a document
    bos: str | None = None  # the token that starts one
    add: tuple[str, ...] = ()  # new tokens

    def __post_init__(self) -> None:
        if self.path and self.train:
            raise Refusal("give either a tokenizer or `train`, not both.", "train")


@dataclass(frozen=True)
class Source:
    shorthand: ClassVar[str] = "path"

    path: tuple[FilePath, ...] | None = None  # files, folders and globs
    hub: str | None = None  # a data set on the Hugging Face hub, in place of `path`
    config: str | None = None  # of a data set
    split: str | None = None  # of a data set; by default train
    revision: str | None = None  # of a data set on the hub
    format: Literal[Format, TokenFormat] | None = None  # by default each file's suffix decides
    field: str = "text"  # the one with the text
    encoding: str = "utf-8"  # of text files; it is never guessed
    strip: bool = False  # drop white space around each text; a record left with none is a bad record
    bad_records: Literal["refuse", "skip"] = "refuse"  # skipped ones are counted
    shuffle: bool = True  # each pass has a new order
    repeat: bool = True  # whether the plan may take more than one pass
    shuffle_window: Count | None = None  # chunks move only within groups of this many
    tokens_per_pass: Count | None = None  # a pass ends here, and leaves out the rest of its order
    kind: Kind | None = None  # by default the first records' fields decide
    fields: dict[str, str] = dataclasses.field(default_factory=dict)  # a sample's field → its name here
    dataset: FilePath | None = None  # a folder that is laid out like a data set on the hub
    random: Annotated[int, whole_number(2, 10**15)] | None = None  # so many uniform ids, in place of `path`
    python: bool = False  # a program passes it to the Trainer
    seed: Natural | None = None  # of its order, if not the run's
    first: Span | None = None  # only so many of its first records, or such a share
    dtype: Literal["uint16", "uint32", "int32", "int64"] | None = None  # of bare ids
    max_tokens: Count | None = None  # only the first of token files
    eos_id: Natural | None = None  # ends a document, where the files do not record them
    ignore_id: Natural | None = None  # an id of token files that is never a target
    predict_starts: bool = True  # whether a document's first token is a target

    def __post_init__(self) -> None:
        if sum(map(bool, (self.path, self.hub, self.dataset, self.random, self.python))) != 1:
            raise Refusal(
                "a source needs either `path` or `hub`, or one of `dataset`, `random` and `python`."
            )
        hub_keys = ("revision",) if self.dataset else ("config", "split", "revision")
        for name in hub_keys:
            if getattr(self, name) and not self.hub:
                raise Refusal("has no effect without `hub`. Remove it.", name)
        if self.has_tokens:
            self._check_tokens()
        if self.python:
            self.refuse_keys(("format", "dtype", "encoding"), "has no effect without `path`")
        if self.first == Span():
            raise Refusal("leaves nothing to read. Raise it.", "first")
        if self.seed is not None and not (self.shuffle or self.random):
            raise Refusal("has no effect with `shuffle: false`. Remove it.", "seed")
        if self.shuffle_window and not self.shuffle:
            raise Refusal("has no effect with `shuffle: false`. Remove it.", "shuffle_window")
        for name in self.fields:
            if name not in SAMPLE_FIELDS:
                raise Refusal(f"a sample has no such field. {suggest(name, SAMPLE_FIELDS)}", f"fields.{name}")
        if self.fields and self.kind == "text":
            raise Refusal("has no effect on text, whose field is named with `field`. Remove it.", "fields")
        if self.has_samples:
            self.refuse_keys(
                ("field", "strip", "shuffle_window", "tokens_per_pass"), "has no effect on samples"
            )
        try:
            "".encode(codecs.lookup(self.encoding).name)
        except LookupError:
            raise Refusal("unknown encoding. Try utf-8, utf-16 or cp1252.", "encoding") from None

    @property
    def has_samples(self) -> bool:
        return self.kind == "samples" or bool(self.fields)

    @property
    def has_tokens(self) -> bool:
        """As far as its keys tell. Those of a resolved run do."""
        return self.kind == "tokens" or self.format in get_args(TokenFormat) or bool(self.random)

    def order_seed(self, run_seed: int) -> int | None:
        if not self.shuffle:
            return None
        return run_seed if self.seed is None else self.seed

    def with_kind(self, kind: Kind, key: str) -> "Source":
        """`key` is the source's own in the run file."""
        try:
            return dataclasses.replace(self, kind=kind)
        except Refusal as refusal:
            raise Refusal(str(refusal), f"{key}.{refusal.key}") from None

    def refuse_keys(self, names: Iterable[str], reason: str, key: str = "") -> None:
        """Any of them that is set."""
        for name in names:
            if getattr(self, name) != getattr(Source, name, {}):
                raise Refusal(f"{reason}. Remove it.", f"{key}.{name}".lstrip("."))

    def _check_tokens(self) -> None:
        for_text = ["hub", "dataset", "field", "fields", "encoding", "strip", "bad_records", "first"]
        if self.kind != "tokens":
            for_text.append("kind")
        if self.format in get_args(Format):
            for_text.append("format")
        self.refuse_keys(for_text, "is for text, and this source has token ids")
        if not self.path:
            self.refuse_keys(("format", "dtype"), "has no effect without `path`")


@dataclass(frozen=True)
class Chat:
    """How samples become rows."""

    shorthand: ClassVar[str] = "template"

    # By default the tokenizer's.
    template: Literal["own", "roles", "chatml", "bare", "human", "apart"] | None = None
    template_file: FilePath | None = None  # a template in Jinja
    loss: Literal["answers", "all"] = "answers"  # which tokens count
    # For a sample that is longer than a row.
    overlong: Literal["truncate", "drop", "refuse", "end", "proportional"] = "truncate"

    def __post_init__(self) -> None:
        if self.template and self.template_file:
            raise Refusal("give either `template` or `template_file`, not both.", "template_file")
