"""The run's model from what was named: a MAL or JSON file that describes one, or weights to start from."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from lehr.compat.hermes.definition import (
    is_hermes_config,
    is_mal,
    read_definition,
    report_surprises,
    to_model,
)
from lehr.config import ModelSpec, Run
from lehr.config.model import DROPOUTS, Model, differences
from lehr.config.run import MIN_TRAINED_VOCABULARY, Tokenizer
from lehr.errors import Refusal
from lehr.saved import SavedModel

log = logging.getLogger(__name__)

# Keys that trained weights leave free.
FREE_KEYS = ("rope_base", "rope_scaling", "rope_share", "norm_eps", "final_norm_eps", "window", *DROPOUTS)


@contextmanager
def in_model() -> Iterator[None]:
    """Puts a refusal's key under `model`."""
    try:
        yield
    except Refusal as refusal:
        raise Refusal(str(refusal), ".".join(filter(None, ("model", refusal.key)))) from None


def read_architecture(model: Model) -> Model | None:
    """With the keys of the file that `base` names, if that is one of hermes's."""
    path = Path(model.pretrained or "")
    if not is_mal(path) and not (path.suffix.lower() == ".json" and path.is_file()):
        return None
    definition = read_definition(path)
    if not is_mal(path) and not is_hermes_config(definition):
        return None
    described = to_model(definition, model.hidden_size)
    report_surprises(definition)
    with in_model():
        return model.over(described)


def with_architecture(run: Run) -> Run:
    """As in a preset, a file's vocabulary is only the size of a tokenizer that is trained for it."""
    model = run.model and read_architecture(run.model)
    if not model or not run.model:
        return run
    tokenizer = run.tokenizer or Tokenizer()
    if not tokenizer.path and not tokenizer.train and not run.model.vocab_size:
        tokenizer = replace(tokenizer, train=max(MIN_TRAINED_VOCABULARY, model.vocab_size or 0))
    return replace(run, model=replace(model, vocab_size=run.model.vocab_size), tokenizer=tokenizer)


def continuing(model: Model, base: SavedModel, may_drop_layers: bool = False) -> Model:
    """The weights' architecture, with the keys that may differ from it."""
    with in_model():
        spec = model.over(Model.of(base.spec)).spec()
        for key, (theirs, _) in differences(base.spec, spec).items():
            is_free = {
                "vocab_size": spec.vocab_size > base.spec.vocab_size,
                "layers": may_drop_layers and spec.layers < base.spec.layers,
            }
            if not is_free.get(key, key in FREE_KEYS):
                raise Refusal(f"the weights of {base.reference} have {theirs}. Remove this key.", key)
    if spec.layers < base.spec.layers:
        log.warning(
            f"Only the first {spec.layers} of the {base.spec.layers} layers of {base.reference} are used."
        )
    return Model.of(spec, model.base)


def warn_of_architecture(spec: ModelSpec) -> None:
    if not all(mixer.causal for mixer in spec.attentions):
        log.warning("Attention that is not causal sees the token to be predicted, so the loss will mislead.")
