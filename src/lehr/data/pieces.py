"""Tokenizes a document of any length in bounded pieces, to the ids that it would get whole.

A cut falls between a word and the white space after it, where tokenizers start a new token anyway. Each
piece is encoded behind the end of the piece before it, so that none is taken for the start of a text.
Only a run of PIECE_CHARS characters without such a place is cut elsewhere, which may split one token.
"""

import re
from collections.abc import Iterable, Iterator

from lehr.data.tokenizer import Tokenizer

PIECE_CHARS = 2**15
CONTEXT_CHARS = 16

# In order of preference; the second is for scripts without spaces.
_CUTS = (re.compile(r".*\w(?=\s)", re.DOTALL), re.compile(r".*\w(?=[^\w\s'|>])", re.DOTALL))


def pieces(blocks: Iterable[str]) -> Iterator[tuple[str, str, bool]]:
    """(context, piece, whether it is the last). Even an empty document has one piece."""
    context = ""
    pending = ""
    for block in blocks:
        pending += block
        start = 0
        while len(pending) - start > PIECE_CHARS:
            limit = start + PIECE_CHARS
            matches = (cut.match(pending, start, limit) for cut in _CUTS)
            end = next((match.end() for match in matches if match), limit)
            piece = pending[start:end]
            yield context, piece, False
            context = piece[-CONTEXT_CHARS:]
            start = end
        pending = pending[start:]
    yield context, pending, True


def encode_pieces(tokenizer: Tokenizer, batch: list[tuple[str, str]]) -> Iterator[list[int]]:
    """The ids of each (context, piece). The library spreads the batch over all cores."""
    texts = [context + piece for context, piece in batch]
    encodings = tokenizer.encode_all(texts)
    for (context, piece), encoding in zip(batch, encodings, strict=True):
        ids = encoding.ids
        known = tokenizer.encode(context) if context else []
        yield ids[len(known) :] if ids[: len(known)] == known else tokenizer.encode(piece)
