"""The run's tokenizer: the run folder's own, a named one, a pretrained model's, or a newly trained one."""

import logging
from dataclasses import replace
from pathlib import Path

from lehr.config import Run
from lehr.config import run as settings
from lehr.config.model import Model
from lehr.data.cache import Cache
from lehr.data.chat import usual_template, with_template
from lehr.data.prepare import trained_tokenizer
from lehr.data.tokenizer import Tokenizer, byte_definition
from lehr.errors import Refusal
from lehr.resolve.sources import SourceData, about
from lehr.saved import SavedModel, locate_tokenizer

log = logging.getLogger(__name__)


def choose_tokenizer(
    given: settings.Tokenizer | None,
    model: Model,
    base: SavedModel | None,
    has_text: bool = True,
    written: str | None = None,
) -> settings.Tokenizer:
    """It stays empty where there is no text. `written` is the key of a source of token ids."""
    given = given or settings.Tokenizer()
    if given.path or (given.train and has_text and not written):
        return given
    if not (has_text or given.train or (base and base.tokenizer_folder)):
        if given != settings.Tokenizer():
            raise Refusal("has no effect without its `path`, as no source is text. Remove it.", "tokenizer")
        return given
    if given.train or (written and not base):
        problem = (
            f"a newly trained one would not fit the ids of {written}" if written else "no source is text"
        )
        way_out = (
            "Name the one that they were made with" if has_text else "Leave it out, and set model.vocab_size"
        )
        raise Refusal(f"{problem}. {way_out}.", "tokenizer")
    if base:
        if base.hermes_weights and not base.tokenizer_folder:
            raise Refusal(f"{base.reference} comes without one. Name it with --tokenizer.", "tokenizer")
        folder = base.tokenizer_folder or base.folder
        return replace(given, path=str(folder) if Path(base.reference).exists() else base.reference)
    if model.vocab_size and model.vocab_size < settings.MIN_TRAINED_VOCABULARY:
        raise Refusal("is too small to train a tokenizer for. Set `tokenizer: bytes`.", "model.vocab_size")
    spec = model.spec()
    fitting = (
        max(1024, 32 * spec.hidden_size) if spec.hidden_size < 640 else 32_000
    )  # or the table outweighs the layers
    return replace(given, train=spec.vocab_size if model.vocab_size or model.base else fitting)


def open_tokenizer(
    run: Run, kept: Path | None, sources: list[SourceData], cache: Cache, may_train: bool
) -> Tokenizer | None:
    """`kept` is the copy in a run folder whose setting is unchanged. None if it is yet to be trained."""
    chosen = run.tokenizer
    assert chosen
    if not (chosen.path or chosen.train):
        return None
    if kept and not (chosen.path and Path(chosen.path).exists()):
        tokenizer = Tokenizer.load(kept)
    elif chosen.path and chosen.path != "bytes":
        with about("tokenizer"):
            tokenizer = Tokenizer.load(locate_tokenizer(chosen.path), chosen.eos, chosen.bos)
    elif definition := byte_definition() if chosen.path else _trained(chosen, sources, cache, may_train):
        tokenizer = Tokenizer.parse(definition, eos=chosen.eos, bos=chosen.bos)
        if tokenizer.size < (chosen.train or 0):
            log.info(
                f"The text has enough for a tokenizer of {tokenizer.size:,} tokens, not {chosen.train:,}."
            )
    else:
        return None
    if run.separators == "bos_eos":
        return tokenizer.with_leading_bos()
    if (
        run.separators == "eos"
        and tokenizer.leading_ids
        and not all(data.source.has_samples for data in sources)
    ):
        log.warning(
            "This tokenizer starts every prompt with a token that training does not add. "
            "`separators: bos_eos` trains on it too."
        )
    return tokenizer


def with_chat(tokenizer: Tokenizer, chat: settings.Chat, is_kept: bool) -> tuple[Tokenizer, settings.Chat]:
    """A run folder's own tokenizer has the template of a file that is gone since."""
    if not chat.template_file:
        chat = replace(chat, template=chat.template or usual_template(tokenizer))
    is_gone = is_kept and chat.template_file and not Path(chat.template_file).exists()
    return with_template(tokenizer, "own" if is_gone else chat.template or chat.template_file or ""), chat


def for_scoring(tokenizer: Tokenizer, chat: settings.Chat) -> tuple[Tokenizer, settings.Chat]:
    """With a template for samples that a model is not trained on, and so cannot get new tokens for."""
    if not (chat.template or chat.template_file) and usual_template(tokenizer) == "chatml":
        log.warning("The model has no chat template, so samples are scored in the form `human`.")
        chat = replace(chat, template="human")
    scoring, chat = with_chat(tokenizer, chat, is_kept=False)
    if scoring.size > tokenizer.size:
        raise Refusal(
            f"The model lacks the tokens of the template `{chat.template}`. Choose `human` or `bare`."
        )
    return scoring, chat


def check_vocabulary(tokenizer: Tokenizer, table_size: int, sources: list[SourceData]) -> None:
    way_out = (
        f"but the model's table has {table_size} rows. Set model.vocab_size to {tokenizer.size} or more."
    )
    for data in sources:
        largest = max((store.manifest.largest_id for store in data.stores), default=0)
        if largest >= table_size:
            raise Refusal(f"holds the token id {largest}, {way_out}", data.key)
    if tokenizer.size > table_size:
        names = ", ".join(data.key for data in sources)
        raise Refusal(f"the tokenizer of {names} has ids up to {tokenizer.size - 1}, {way_out}", "model")


def check_belongs(tokenizer: Tokenizer, base: SavedModel) -> None:
    if base.tokenizer_folder:
        own = base.tokenizer().backend.get_vocab()
        if not own.items() <= tokenizer.backend.get_vocab().items():
            raise Refusal(
                f"gives other ids than the tokenizer that {base.reference} was trained with. "
                "Leave `tokenizer` out to use the model's own.",
                "tokenizer",
            )


def _trained(
    chosen: settings.Tokenizer, sources: list[SourceData], cache: Cache, may_train: bool
) -> str | None:
    assert chosen.train
    if not all(data.segments for data in sources):
        return None
    with about("sources"):
        return trained_tokenizer([data.segments[0] for data in sources], chosen.train, cache, may_train)
