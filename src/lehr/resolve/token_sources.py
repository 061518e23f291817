"""A source that needs no tokenizer: token files, prepared rows, random ids, or a Python program's own."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from lehr.config import Run
from lehr.config.sources import Source
from lehr.data.cache import key_of
from lehr.data.prepared_rows import Rows
from lehr.data.tokens.recognise import is_preset, open_files, token_paths
from lehr.data.tokens.sets import TokenSet
from lehr.data.tokens.unstored import GivenIds, RandomIds
from lehr.errors import Refusal, suggest
from lehr.resolve.sources import SourceData, about

log = logging.getLogger(__name__)

GIVEN = "the program's data"
_FOR_TOKENS = ("dtype", "eos_id", "ignore_id", "predict_starts", "max_tokens")
_NOT_FOR_ROWS = (*_FOR_TOKENS, "shuffle_window", "tokens_per_pass")


@dataclass(kw_only=True)
class TokenData(SourceData):
    """It has no segments, as nothing of it is stored."""

    content: TokenSet | Rows

    @classmethod
    def find_tokens(
        cls, key: str, source: Source, buckets: int, seed: int, given: Any, for_evaluation: bool = False
    ) -> "TokenData | None":
        """None for a source of text. `given` is what a program has passed for it."""
        with about(key):
            paths, passed_over = token_paths(source, for_evaluation) if source.path else ([], [])
            if passed_over:
                listed = ", ".join(map(str, passed_over[:5])) + f" and {len(passed_over) - 5:,} more" * (
                    len(passed_over) > 5
                )
                reason = (
                    "as meant for another use or a folder of its own" if paths else "as the source has text"
                )
                way_out = "Name them to read them." if paths else "`kind: tokens` reads them in its place."
                log.warning(f"{key}: token files are passed over, {reason}: {listed}. {way_out}")
            if not (paths or source.has_tokens):
                source.refuse_keys(_FOR_TOKENS, "is for token files, and this source is text", key)
                return None
            source = source.with_kind("tokens", key)
            content = _content(key, source, paths, seed, given)
            if isinstance(content, Rows):
                source.refuse_keys(_NOT_FOR_ROWS, "has no effect on prepared rows", key)
            data = cls(key, source, [], buckets, content=content)
            data._split(seed)
        return data

    @property
    def fingerprint(self) -> str:
        source = self.source
        content = source.random or self.content.fingerprint
        return key_of(content, source.max_tokens, source.eos_id, source.ignore_id, source.predict_starts)

    @property
    def is_exact(self) -> bool:
        return True

    @property
    def stores(self) -> list:
        return []

    @property
    def estimated_tokens(self) -> int:
        return self.size

    @property
    def counts(self) -> dict[str, int | None]:
        if isinstance(self.content, Rows):
            return {"documents": len(self.content.index), "tokens": int(self.content.index["length"].sum())}
        return {"documents": self.content.documents, "tokens": self.content.tokens}

    @property
    def vocab_size(self) -> int | None:
        """As its files record it."""
        parts = self.content.parts if isinstance(self.content, TokenSet) else []
        return max(filter(None, (part.vocab_size for part in parts)), default=None)

    def pass_tokens(self, chunk_length: int) -> int:
        return self.size if self.samples else super().pass_tokens(chunk_length)

    def admit(self, vocab_size: int, isolate: bool, eos_id: int | None) -> None:
        """Makes it ready to be read for a model. `eos_id` is that of the run's tokenizer."""
        content = self.content
        if isinstance(content, TokenSet):
            self._find_boundaries(content, isolate, eos_id)
            if isinstance(random := content.parts[0], RandomIds):
                random.below = content.vocab_size = vocab_size
                return
        with about(self.key):
            content.check(vocab_size)

    def _find_boundaries(self, content: TokenSet, isolate: bool, eos_id: int | None) -> None:
        unbounded = next((part.label for part in content.parts if not part.has_boundaries), None)
        if not unbounded and self.source.eos_id is not None:
            log.warning(f"{self.key}.eos_id has no effect, as the documents' boundaries are recorded.")
        if not unbounded or self.source.eos_id is not None or (self.source.predict_starts and not isolate):
            return
        if eos_id is None:
            raise Refusal(
                f"{unbounded} does not record where documents end, which this run needs to know. Name the id "
                f"that separates them with {self.key}.eos_id, or the tokenizer with --tokenizer.",
                self.key,
            )
        log.warning(f"{self.key} has no index, so a document ends at each of the tokenizer's end tokens.")
        content.eos_id = eos_id

    def _split(self, seed: int) -> None:
        if isinstance(self.content, Rows):
            self.samples = self.content.split(self.holdout_buckets, self.source.order_seed(seed))
            return
        self.splits = [split := self.content.split(self.holdout_buckets)]
        if not split.by_document and not self.source.random:
            log.warning(
                f"{self.key}: it records too few documents to hold some out, so {split.held_out.tokens:,} "
                "tokens in evenly spaced ranges are held out for evaluation."
            )


def _content(key: str, source: Source, paths: list[Path], seed: int, given: Any) -> TokenSet | Rows:
    if source.random:
        return TokenSet([RandomIds(source.random, seed if source.seed is None else source.seed)], source)
    if source.python:
        return _given(key, source, given)
    if not any(is_preset(path, source) for path in paths):
        return TokenSet(open_files(paths, source), source)
    from lehr.formats.preset_batches import read_preset

    for path in (path for path in paths if not is_preset(path, source)):
        raise Refusal(f"{path} is not a file of batches like the others. Give it a source of its own.")
    return Rows({str(path): read_preset(path) for path in paths})


def _given(key: str, source: Source, given: Any) -> TokenSet | Rows:
    if given is None:
        name = key.rpartition(".")[2]
        raise Refusal(
            f"comes from a Python program. Start it with lehr.Trainer(run, sources={{{name!r}: ...}})."
        )
    try:
        first = given[0] if len(given) and not isinstance(given, str) else None
    except (TypeError, LookupError):
        raise Refusal(
            "must have a length and take an index, so that any step can be read. Pass a list."
        ) from None
    if first is None:
        raise Refusal("holds neither ids nor samples. Check what the program passes.")
    is_flat = isinstance(first, int | np.integer) or getattr(first, "ndim", None) == 0
    return TokenSet([GivenIds(GIVEN, given)], source) if is_flat else Rows({GIVEN: given})


def with_own_sources(run: Run, given: Mapping[str, Any]) -> Run:
    """Each takes the place of the run's source of that name, in its order."""

    def own(source: Source) -> Source:
        kept = ("shuffle", "repeat", "shuffle_window", "tokens_per_pass", *_FOR_TOKENS[1:])
        seed = source.seed if source.shuffle else None
        return Source(python=True, seed=seed, **{key: getattr(source, key) for key in kept})

    for name in given.keys() - run.sources.keys() - run.eval.sources.keys():
        known = suggest(name, [*run.sources, *run.eval.sources])
        raise Refusal(
            f"The run has no source `{name}`. {known} Or add `{name}: {{python: true}}` to `sources`."
        )
    if not given:
        return run
    sources = {name: own(source) if name in given else source for name, source in run.sources.items()}
    held_out = {
        name: own(source) if name in given.keys() - sources.keys() else source
        for name, source in run.eval.sources.items()
    }
    # A template was for the samples that are gone.
    chat = (
        run.chat if any(source.path or source.hub or source.dataset for source in sources.values()) else None
    )
    return replace(run, sources=sources, eval=replace(run.eval, sources=held_out), chat=chat)
