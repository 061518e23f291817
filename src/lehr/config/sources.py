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
Kind = Literal["text", "samples", "instructions", "tokens", "pairs", "labelled", "tasks"]
FORMATS: dict[str, Format] = {
    **dict.fromkeys((".txt", ".text", ".md", ".markdown", ".rst", ".tex", ".org", ".adoc"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather", ".ipc"), "arrow"),
    ".json": "json",
}
COMPRESSIONS = {".zst": "zstd", ".zstd": "zstd", ".gz": "gzip", ".bz2": "bz2", ".xz": "xz"}
RULES = 2
MIN_TRAINED_VOCABULARY = 266  # the bytes and the special tokens
ID_KEYS = ("dtype", "eos_id", "ignore_id", "predict_starts", "max_tokens")  # for token ids alone
SAMPLE_FIELDS = (
    "instruction",
    "input",
    "context",
    "history",
    "output",
    "prompt",
    "completion",
    "messages",
    "conversations",
    "system",
    "tools",
    "chat_template_kwargs",
    "weight",
)
PREFERENCE_FIELDS: dict[Kind, tuple[str, ...]] = {"pairs": ("chosen", "rejected"), "labelled": ("label",)}


@dataclass(frozen=True)
class Tokenizer:
    shorthand: ClassVar[str] = "path"

    # A tokenizer.json, a Hugging Face folder, a hub's `name` or `name@revision`, or `bytes`.
    path: Reference | None = None
    # The vocabulary size of a BPE that is trained on the sources.
    train: Annotated[int, whole_number(MIN_TRAINED_VOCABULARY, 2**22)] | None = None
    eos: str | None = None  # the token that ends a document
    bos: str | None = None  # the token that starts a document
    add: tuple[str, ...] = ()  # tokens that are added to the vocabulary

    def __post_init__(self) -> None:
        if self.path and self.train:
            raise Refusal("give either a tokenizer or `train`, not both.", "train")


@dataclass(frozen=True)
class Source:
    shorthand: ClassVar[str] = "path"

    path: tuple[FilePath, ...] | None = None  # the source's files, folders and globs
    hub: str | None = None  # a data set on the Hugging Face hub, in place of `path`
    config: str | None = None  # the data set's configuration (subset), with `hub` or `dataset`
    split: str | None = None  # the data set's split, with `hub` or `dataset`; by default train
    revision: str | None = None  # the branch, tag or commit of a data set on the hub
    # The files' format; by default each file's suffix decides.
    format: Literal[Format, TokenFormat] | None = None
    # The field or column that has the text. Of several, the first that a record has counts.
    field: tuple[str, ...] | str = "text"
    encoding: str = "utf-8"  # the encoding of text files; it is never guessed
    # Whether white space around each text is dropped; a record left with none is a bad record.
    strip: bool = False
    # Whether a bad record is refused, or skipped and counted.
    bad_records: Literal["refuse", "skip"] = "refuse"
    shuffle: bool = True  # whether each epoch has a new, shuffled order
    repeat: bool = True  # whether the run may take more than one epoch of the source
    shuffle_window: Count | None = None  # the shuffle moves chunks only within groups of this many
    tokens_per_pass: Count | None = None  # an epoch ends after this many tokens, and leaves out the rest
    kind: Kind | None = None  # what the source holds; by default the first records' fields decide
    # The records' own names for a sample's fields, like `{prompt: question}`.
    fields: dict[str, str] = dataclasses.field(default_factory=dict)
    # Fields of records and keys of messages that are passed over without a notice, whatever they may mean.
    ignore_fields: tuple[str, ...] = ()
    dataset: FilePath | None = None  # a folder that is laid out like a data set on the hub
    # A number of seeded, uniform token ids, in place of `path`.
    random: Annotated[int, whole_number(2, 10**15)] | None = None
    python: bool = False  # whether a program passes the data in `sources=`, in place of `path`
    seed: Natural | None = None  # the seed of the source's order; by default the run's
    first: Span | None = None  # only so many of the source's first records are used, or such a share
    # The type of the ids in token files that do not record it.
    dtype: Literal["uint16", "uint32", "int32", "int64"] | None = None
    max_tokens: Count | None = None  # only so many of the first tokens in token files are used
    eos_id: Natural | None = None  # the id that ends a document, in token files that do not record documents
    ignore_id: Natural | None = None  # an id of token files that is never a target
    predict_starts: bool = True  # whether a document's first token is a target
    data_dir: str | None = None  # the folder of a data set that is read, with `hub` or `dataset`
    data_files: tuple[str, ...] | None = None  # patterns of a data set's files, with `hub` or `dataset`
    # The version of the rules by which files are chosen and records read; a run keeps that of its start.
    rules: Annotated[int, whole_number(1, RULES)] = RULES

    def __post_init__(self) -> None:
        names = self.text_fields
        object.__setattr__(self, "field", names if len(names) > 1 else names[0])  # as fingerprints have it
        if sum(map(bool, (self.path, self.hub, self.dataset, self.random, self.python))) != 1:
            raise Refusal(
                "a source needs either `path` or `hub`, or one of `dataset`, `random` and `python`."
            )
        hub_keys = (
            ("revision",) if self.dataset else ("config", "split", "revision", "data_dir", "data_files")
        )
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
        self._check_fields()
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
    def text_fields(self) -> tuple[str, ...]:
        names = self.field or "text"
        return (names,) if isinstance(names, str) else tuple(names)

    @property
    def string_field(self) -> str:
        """The field of a record that is given as a bare string."""
        return "prompt" if self.kind == "tasks" else self.text_fields[0]

    @property
    def has_samples(self) -> bool:
        return self.kind in ("samples", "tasks") or self.has_preferences or bool(self.fields)

    @property
    def has_preferences(self) -> bool:
        return self.kind in PREFERENCE_FIELDS

    @property
    def kind_by_fields(self) -> Kind | None:
        """The kind of preferences to which its `fields` belong, if any."""
        return next((kind for kind, names in PREFERENCE_FIELDS.items() if self.fields.keys() & names), None)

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

    def _check_fields(self) -> None:
        kind = self.kind or self.kind_by_fields
        owners = {name: owner for owner, names in PREFERENCE_FIELDS.items() for name in names}
        owners["answer"] = "tasks"
        for name in self.fields:
            if name not in (*SAMPLE_FIELDS, *owners):
                way_out = suggest(name, (*SAMPLE_FIELDS, *owners))
                raise Refusal(f"a sample has no such field. {way_out}", f"fields.{name}")
            if kind and owners.get(name, kind) != kind:
                problem = f"is for `kind: {owners[name]}`, and this source has `kind: {kind}`."
                way_out = "To imitate it, map `completion`." if name == "answer" else "Remove one of them."
                raise Refusal(f"{problem} {way_out}", f"fields.{name}")
        if kind in (*PREFERENCE_FIELDS, "tasks") and self.rules == 1:
            raise Refusal("the first rules know no preferences or tasks. Remove it.", "rules")

    def _check_tokens(self) -> None:
        for_text = ["hub", "dataset", "encoding", "strip", "bad_records", "first"]
        for_text += ["field", "fields", "ignore_fields"]
        if self.kind != "tokens":
            for_text.append("kind")
        if self.format in get_args(Format):
            for_text.append("format")
        self.refuse_keys(for_text, "is for text, and this source has token ids")
        if not self.path:
            self.refuse_keys(("format", "dtype"), "has no effect without `path`")
