"""The tokens that a run needs and its base has never learnt. `NewTokens` says how their rows start.

Such a token is added by the run, or it lay reserved in the tokenizer while the base was trained.
"""

import numpy as np
import torch

from lehr.checkpoint.base import NewTokens
from lehr.config import Run
from lehr.corpus.corpus import Corpus
from lehr.data.kinds.samples import StoredSamples
from lehr.data.tokenizer import END_TOKENS, Tokenizer
from lehr.formats.base_weights import token_tables
from lehr.saved import SavedModel

# Of a usual row's length. SmolLM2's unused tokens lie within 0.02% of each other, and the others 12% apart.
ALIKE = 0.01
COMPARED_ROWS = 4096
SEARCHED_TOKENS = 1 << 24  # at the start of each store of samples


def find_new_tokens(run: Run, base: SavedModel, corpus: Corpus, may_fetch: bool = True) -> NewTokens:
    tokenizer = corpus.tokenizer
    rows = base.spec.vocab_size
    if tokenizer is None or run.take_over:
        return NewTokens(known_rows=rows)
    own = base.tokenizer() if base.tokenizer_folder else tokenizer
    own_size = own.size if base.tokenizer_folder else tokenizer.size - corpus.vocabulary.added_tokens
    known_rows = min(rows, own_size)
    in_use = _added_tokens_in_use(run, tokenizer, corpus)
    # The base's own tokenizer may have tokens past its table, as the small Gemma 3s have one for images.
    idle = own.backend.get_added_tokens_decoder().keys() - in_use - set(tokenizer.stop_ids)
    new = {token for token in range(known_rows, tokenizer.size) if token >= own_size or token not in idle}
    reserved = {token for token in in_use if token < known_rows}
    if reserved and (may_fetch or _has_weights_here(base)):
        new |= _untrained(sorted(reserved), base, own, known_rows)
    old_stops = (own.eos_id, *map(own.backend.token_to_id, END_TOKENS))
    return NewTokens(
        known_rows=known_rows,
        ids=tuple(sorted(new)),
        stops=tuple(token for token in tokenizer.stop_ids if token in new),
        old_stop=next((token for token in old_stops if token is not None and token not in new), None),
    )


def _has_weights_here(base: SavedModel) -> bool:
    """A plan needs only the config and the tokenizer."""
    return not base.is_on_hub and any(base.reader.folder.glob("*.safetensors"))


def _added_tokens_in_use(run: Run, tokenizer: Tokenizer, corpus: Corpus) -> set[int]:
    """Those that the run asks for, and those in its samples, where the template has put its own."""
    in_use = {tokenizer.backend.token_to_id(token) for token in (run.tokenizer.add if run.tokenizer else ())}
    for data in corpus.training.values():
        if isinstance(data, StoredSamples):
            for store in data.stores:
                if count := min(store.manifest.tokens, SEARCHED_TOKENS):
                    in_use.update(np.flatnonzero(np.bincount(store.tokens(0, count))).tolist())
    return {token for token in tokenizer.backend.get_added_tokens_decoder() if token in in_use}


def _untrained(tokens: list[int], base: SavedModel, own: Tokenizer, known_rows: int) -> set[int]:
    """Rows that no text has moved are alike: all zero, the table's mean, or pushed the same way."""
    added = [token for token in own.backend.get_added_tokens_decoder() if token < known_rows]
    # A copy of the end token's row is a good start, and no sign that the end token is untrained.
    peers = [token for token in (*added, *range(known_rows, base.spec.vocab_size)) if token != own.eos_id]
    peers = peers[:COMPARED_ROWS]
    is_itself = torch.tensor(tokens)[:, None] == torch.tensor([*peers, -1, -1])
    untrained = set()
    parameters = base.spec.parameters()
    for name, table in base.reader.tensors_named(token_tables(base.spec)).items():
        known = table[:known_rows]
        usual_length = known[:: 1 + known_rows // COMPARED_ROWS].float().norm(dim=1).median()
        mean = known.mean(0, keepdim=True).float()
        others = torch.cat([table[peers].float(), mean, torch.zeros_like(mean)])
        distances = torch.cdist(table[tokens].float(), others).masked_fill(is_itself, torch.inf)
        is_alike = distances.amin(1) < ALIKE * usual_length
        found = {token for token, alike in zip(tokens, is_alike, strict=True) if alike}
        if parameters[name].role == "embedding":  # a model may be trained with zeros as the input for padding
            found -= {own.eos_id, own.id_of("pad")}
        untrained |= found
    return untrained
