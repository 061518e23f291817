"""The run's tokenizer, loaded or trained, with its new tokens and its chat template."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from lehr.config import Run
from lehr.config.chat import Chat
from lehr.config.refusals import about
from lehr.config.sources import RULES
from lehr.config.sources import Tokenizer as TokenizerSetting
from lehr.corpus.listings import Listings
from lehr.data.chat import usual_template, with_template
from lehr.data.prepare import Preparer, trained_tokenizer
from lehr.data.source import Encoder, SourceData
from lehr.data.tokenizer import Tokenizer, byte_definition
from lehr.errors import Refusal
from lehr.saved import locate_tokenizer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Vocabulary:
    encoder: Encoder | None  # none without text, or in a plan whose tokenizer is yet to be trained
    size: int | None  # none without text
    chat: Chat | None  # with its template chosen, if there are samples
    added_tokens: int = 0
    rules: int = RULES  # the oldest of its sources': a run keeps the template of its start
    has_plain_prompts: bool = False  # its tasks have no template, and a later edit must not bring one

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self.encoder.tokenizer if self.encoder else None

    @property
    def tokenizer_fingerprint(self) -> str:
        return self.encoder.tokenizer.fingerprint if self.encoder else ""

    @property
    def template_fingerprint(self) -> str:
        if self.has_plain_prompts:
            return "plain"
        if not (self.encoder and self.chat):
            return ""
        return self.encoder.preparer.chats[self.rules].fingerprint


def open_vocabulary(run: Run, listings: Listings, kept: Path | None) -> Vocabulary:
    """`kept` is the copy of the tokenizer in a run folder whose setting is unchanged."""
    setting = run.tokenizer or TokenizerSetting()
    own = _open_tokenizer(setting, listings, kept)
    if own is None:
        return Vocabulary(None, setting.train, run.chat if setting.train else None)
    own = _with_separators(own, run, listings)
    tokenizer = own.with_tokens(setting.add)
    rules = min(listing.source.rules for listing in listings.all)
    chat = None
    if _trains_on_chats(run, listings, tokenizer):
        tokenizer, chat = _with_chat(tokenizer, run.chat or Chat(), rules, is_kept=kept is not None)
    storing = tokenizer
    if chat is None and any(listing.needs_template for listing in listings.evaluation.values()):
        storing, chat = for_scoring(tokenizer, run.chat or Chat(), rules)
    bos = [] if run.separators == "eos" else tokenizer.leading_ids
    encoder = Encoder(tokenizer, Preparer(listings.cache, storing, bos), chat or run.chat or Chat())
    is_plain = bool(listings.training_tasks) and not tokenizer.chat_template
    chosen = run.chat if is_plain else chat  # a template that was recorded would hold for tasks on a resume
    return Vocabulary(encoder, tokenizer.size, chosen, tokenizer.size - own.size, rules, is_plain)


def _trains_on_chats(run: Run, listings: Listings, tokenizer: Tokenizer) -> bool:
    """Tasks that are mere texts stay plain, unless the model has a template or the run names one."""
    if any(listing.needs_template for listing in listings.training.values()):
        return True
    names_one = run.chat and (run.chat.template or run.chat.template_file or run.chat.variables)
    has_one = bool(names_one or tokenizer.chat_template)
    return any(has_one or tasks.has_chats(listings.may_estimate) for tasks in listings.training_tasks)


def for_scoring(tokenizer: Tokenizer, chat: Chat, rules: int = RULES) -> tuple[Tokenizer, Chat]:
    """With a template for samples that a model is not trained on, and so cannot get new tokens for."""
    if not (chat.template or chat.template_file) and usual_template(tokenizer) == "chatml":
        log.warning("The model has no chat template, so samples are scored in the form `human`.")
        chat = replace(chat, template="human")
    scoring, chat = _with_chat(tokenizer, chat, rules, is_kept=False)
    if scoring.size > tokenizer.size:
        raise Refusal(
            f"The model lacks the tokens of the template `{chat.template}`. Choose `human` or `bare`."
        )
    return scoring, chat


def check_table_size(tokenizer: Tokenizer, table_size: int, sources: list[SourceData]) -> None:
    way_out = (
        f"but the model's table has {table_size} rows. Set model.vocab_size to {tokenizer.size} or more."
    )
    for data in sources:
        if data.largest_id >= table_size:
            raise Refusal(f"holds the token id {data.largest_id}, {way_out}", data.listing.key)
    if tokenizer.size > table_size:
        names = ", ".join(data.listing.key for data in sources)
        raise Refusal(f"the tokenizer of {names} has ids up to {tokenizer.size - 1}, {way_out}", "model")


def _open_tokenizer(setting: TokenizerSetting, listings: Listings, kept: Path | None) -> Tokenizer | None:
    if not (setting.path or setting.train):
        return None
    if kept and not (setting.path and Path(setting.path).exists()):
        return Tokenizer.load(kept)
    if setting.path and setting.path != "bytes":
        with about("tokenizer"):
            return Tokenizer.load(locate_tokenizer(setting.path), setting.eos, setting.bos)
    definition = _trained(setting.train, listings) if setting.train else byte_definition()
    if definition is None:
        return None
    tokenizer = Tokenizer.parse(definition, eos=setting.eos, bos=setting.bos)
    if setting.train and tokenizer.size < setting.train:
        log.info(f"The text has enough for a tokenizer of {tokenizer.size:,} tokens, not {setting.train:,}.")
    return tokenizer


def _trained(size: int, listings: Listings) -> str | None:
    """Its definition. A plan goes without one that would take long to train."""
    texts = listings.training_texts
    if not all(text.segments for text in texts):
        return None
    may_train = not listings.may_estimate or all(text.is_quick_to_store for text in texts)
    with about("sources"):
        return trained_tokenizer([text.segments[0] for text in texts], size, listings.cache, may_train)


def _with_separators(tokenizer: Tokenizer, run: Run, listings: Listings) -> Tokenizer:
    if run.separators == "bos_eos":
        return tokenizer.with_leading_bos()
    has_documents = not all(text.source.has_samples for text in listings.training_texts)
    if run.separators == "eos" and tokenizer.leading_ids and has_documents:
        log.warning(
            "This tokenizer starts every prompt with a token that training does not add. "
            "`separators: bos_eos` trains on it too."
        )
    return tokenizer


def _with_chat(tokenizer: Tokenizer, chat: Chat, rules: int, is_kept: bool) -> tuple[Tokenizer, Chat]:
    if not chat.template_file:
        template = chat.template or usual_template(tokenizer)
        return with_template(tokenizer, template, chat.variables, rules), replace(chat, template=template)
    # A run folder's own tokenizer has the template of a file that is gone since.
    is_gone = is_kept and not Path(chat.template_file).exists()
    return with_template(tokenizer, "own" if is_gone else chat.template_file, chat.variables, rules), chat
