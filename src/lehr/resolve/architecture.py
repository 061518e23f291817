"""The run's model: its own sizes, a file that describes one, weights to start from, or what suits it."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from lehr import saved
from lehr.config import PRESETS, ModelSpec, Run
from lehr.config.model import TRAINING_KEYS, Model, differences
from lehr.config.optimizer import Lora
from lehr.config.presets import MIXTURE_PRESETS
from lehr.config.refusals import about, within
from lehr.config.sources import MIN_TRAINED_VOCABULARY, Tokenizer
from lehr.corpus.listings import Listings
from lehr.corpus.vocabulary import Vocabulary
from lehr.errors import Refusal
from lehr.formats.peft.folder import PeftReader
from lehr.formats.trainer_checkpoint import STATE
from lehr.hardware import Hardware
from lehr.model.describe import described
from lehr.planning import sizing
from lehr.plugins import Plugins
from lehr.saved import SavedModel
from lehr.spec.general import is_general, names_transformers

log = logging.getLogger(__name__)

# Keys that trained weights leave free.
FREE_KEYS = (
    "rope_base",
    "rope_scaling",
    "rope_share",
    "norm_eps",
    "final_norm_eps",
    "window",
    *TRAINING_KEYS,
)
STAND_IN_VOCABULARIES = (509, 2053)  # for a plugin's model, which is really built; no one rounds to them


@dataclass(frozen=True)
class ChosenModel:
    """With all its sizes but that of the table, which the tokenizer may still decide."""

    model: Model
    draft: ModelSpec  # with a table of the usual size, where that is open
    base: SavedModel | None  # its trained weights, as long as the run needs them
    most_tokens: int | None  # bounds the budget, if lehr has sized the model


def read_architecture(model: Model) -> Model | None:
    """With the keys of the file that `base` names, if that describes a model without weights."""
    in_file = saved.read_architecture(Path(model.pretrained or ""), model.hidden_size)
    if in_file is None:
        return None
    with within("model"):
        return model.over(in_file)


def with_architecture(run: Run) -> Run:
    """As in a preset, a file's vocabulary is only the size of a tokenizer that is trained for it."""
    model = read_architecture(run.model) if run.model else None
    if not model or not run.model:
        return run
    tokenizer = run.tokenizer or Tokenizer()
    if not tokenizer.path and not tokenizer.train and not run.model.vocab_size:
        tokenizer = replace(tokenizer, train=max(MIN_TRAINED_VOCABULARY, model.vocab_size or 0))
    return replace(run, model=replace(model, vocab_size=run.model.vocab_size), tokenizer=tokenizer)


def choose_model(run: Run, listings: Listings, hardware: Hardware, is_begun: bool) -> ChosenModel:
    model = run.model or Model()
    if not model.has_size:
        return _suited(model, listings, hardware, run.plugins)
    base = None
    has_checkpoint = is_begun and bool(model.hidden_size or model.module)
    if model.pretrained and not has_checkpoint:
        base = open_base(model.pretrained, run, may_fetch=not listings.may_estimate)
        model = continuing(model, base, run)
        if base.is_on_hub and not is_begun:
            model = replace(model, base=base.reference)  # with its commit
    if names_transformers(model.module, model.module_options) and not model.pretrained:
        raise Refusal("a model of transformers starts from trained weights. Name them with `base`.", "model")
    if model.module:
        return _from_module(model, base, run.plugins)
    draft = described(model.spec(), run.plugins)
    _warn_of_idle_size(run.model or model, draft)
    return ChosenModel(model, draft, base, most_tokens=None)


def _warn_of_idle_size(asked: Model, spec: ModelSpec) -> None:
    inherits_size = not asked.expert_size and (asked.pretrained or asked.base in MIXTURE_PRESETS)
    if asked.ffn_size and inherits_size and len(spec.mixtures) == spec.layers:
        log.warning("`model.ffn_size` has no effect: no layer is dense, and the base sets `expert_size`.")


def _from_module(model: Model, base: SavedModel | None, plugins: Plugins) -> ChosenModel:
    """It may take the size of its vocabulary, round that up, or have one of its own."""
    small, larger = STAND_IN_VOCABULARIES
    draft = described(model.spec(small), plugins)
    if model.vocab_size and draft.vocab_size != model.vocab_size:
        problem = f"`{model.module}` gives {draft.vocab_size:,} logits."
        raise Refusal(f"{problem} Remove this key.", "model.vocab_size")
    if draft.vocab_size != small and described(model.spec(larger), plugins).vocab_size == draft.vocab_size:
        model = replace(model, vocab_size=draft.vocab_size)
    return ChosenModel(model, draft, base, most_tokens=None)


def _suited(model: Model, listings: Listings, hardware: Hardware, plugins: Plugins) -> ChosenModel:
    """The preset that the data and the device can feed."""
    flops = sizing.SECONDS[hardware.kind] * hardware.flops() * hardware.alone
    tokens = sum(listing.estimated_tokens for listing in listings.training.values())
    preset = sizing.choose_preset(tokens, flops)
    pattern_layers = len(model.pattern or ())
    layers = pattern_layers if pattern_layers > PRESETS[preset]["layers"] else None
    with within("model"):
        model = replace(model, base=preset, layers=layers)
    draft = described(model.spec(), plugins)
    return ChosenModel(model, draft, base=None, most_tokens=sizing.affordable_tokens(draft, flops))


def with_table(chosen: ChosenModel, asked: Run, vocabulary: Vocabulary, listings: Listings) -> Model:
    """Where the tokenizer alone does not tell the table's size."""
    model = chosen.model
    rows = model.vocab_size or 0
    if vocabulary.size:
        if not chosen.base or vocabulary.size <= rows or (asked.model and asked.model.vocab_size):
            return model
        # A larger tokenizer that cannot be compared with the model's own may be another one altogether.
        if not chosen.base.tokenizer_folder and vocabulary.size - vocabulary.added_tokens > rows:
            return model
        log.info(f"The model's tables grow from {rows:,} to {vocabulary.size:,} rows, for the new tokens.")
        return replace(model, vocab_size=vocabulary.size)
    if rows:
        return model
    if recorded := max(listing.recorded_vocab_size for listing in listings.all):
        return replace(model, vocab_size=recorded)
    if not (asked.model and asked.model.base):  # a preset that the user named has a size
        way_out = "Add it, like model.vocab_size=50257, or name the tokenizer with --tokenizer."
        raise Refusal(f"is not known, as token ids do not tell it. {way_out}", "model.vocab_size")
    return model


def open_base(reference: str, run: Run, may_fetch: bool = True) -> SavedModel:
    with about("model"):
        base = SavedModel.open(reference, run.plugins)
        if may_fetch:
            base = base.settled()
    if run.take_over and is_general(base.spec):
        problem = "lehr reads the Trainer's optimizer only for its own families."
        raise Refusal(f"{problem} Remove this key, and name the checkpoint as `model`.", "take_over")
    base.tell_notices()
    base = base_under(base, run.lora)
    if (base.folder / STATE).exists() and not run.take_over:
        hint = "" if isinstance(base.reader, PeftReader) else " `take_over` would carry its run on."
        log.warning(f"Only the weights of {base.reference} are used.{hint}")
    return base


def base_under(base: SavedModel, lora: Lora | None) -> SavedModel:
    return replace(base, reader=base.reader.under(lora))


def continuing(model: Model, base: SavedModel, run: Run) -> Model:
    """The weights' architecture, with the keys that may differ from it."""
    with within("model"):
        spec = model.over(Model.of(base.spec)).spec()
    spec = described(spec, run.plugins)
    with within("model"):
        for key, (theirs, _) in differences(base.spec, spec).items():
            is_free = {
                "vocab_size": spec.vocab_size > base.spec.vocab_size,
                "layers": run.init.surplus_layers == "drop" and spec.layers < base.spec.layers,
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
