"""Which tokenizer a run has: its folder's own, a named one, its base's, its teacher's or a new one."""

from dataclasses import replace
from pathlib import Path

from lehr.checkpoint.folder import RunFolder
from lehr.config import Run
from lehr.config.refusals import about
from lehr.config.sources import MIN_TRAINED_VOCABULARY
from lehr.config.sources import Tokenizer as TokenizerSetting
from lehr.corpus.listings import Listings
from lehr.corpus.vocabulary import Vocabulary, open_vocabulary
from lehr.data.tokenizer import Tokenizer
from lehr.errors import Refusal
from lehr.formats import hf_hub
from lehr.history.edits import check_tokenizer
from lehr.history.past import Past
from lehr.resolve.architecture import ChosenModel
from lehr.saved import SavedModel, locate_tokenizer


def choose_tokenizer(
    run: Run, chosen: ChosenModel, listings: Listings, is_begun: bool, teacher: SavedModel | None = None
) -> TokenizerSetting:
    """It stays empty where there is no text."""
    given = run.tokenizer or TokenizerSetting()
    base = chosen.base or (None if is_begun else teacher)
    if given.path:
        return given if is_begun else replace(given, path=_pinned(given.path))
    if given.train:
        if run.take_over and chosen.base:
            raise Refusal("a newly trained one would not fit the checkpoint. Name its own.", "tokenizer")
        _check_trainable(listings)
        return given
    if not listings.has_text and not (base and base.tokenizer_folder):
        if given != TokenizerSetting():
            raise Refusal("has no effect without its `path`, as no source is text. Remove it.", "tokenizer")
        return given
    if base:
        return replace(given, path=_path_of(base))
    _check_trainable(listings)
    return replace(given, train=_size_to_train(chosen))


def open_checked_vocabulary(
    run: Run, listings: Listings, base: SavedModel | None, folder: RunFolder, past: Past | None
) -> Vocabulary:
    """It must be the one that the weights have been trained with."""
    if run.chat and not listings.takes_template:
        raise Refusal("has no effect, as no source has samples. Remove it.", "chat")
    vocabulary = _open_begun(run, listings, folder, past) if past else open_vocabulary(run, listings, None)
    if past:
        fingerprint = vocabulary.tokenizer_fingerprint
        check_tokenizer(fingerprint, vocabulary.template_fingerprint, vocabulary.chat, past)
    if base and base.tokenizer_folder and vocabulary.tokenizer and not past:
        _check_belongs(vocabulary.tokenizer, base)
    return vocabulary


def _pinned(reference: str) -> str:
    if reference == "bytes":
        return reference
    with about("tokenizer"):
        return hf_hub.pinned(reference, hf_hub.locate(reference, hf_hub.SETTINGS))


def _open_begun(run: Run, listings: Listings, folder: RunFolder, past: Past) -> Vocabulary:
    """From the run's own copy where it can, for a later lehr may make other ids of the same files."""
    copy = folder.whole_tokenizer() if past.record.tokenizer else None
    if copy and _names_origin_of(copy, run, past):
        return open_vocabulary(replace(run, tokenizer=TokenizerSetting(str(copy))), listings, copy)
    is_unchanged = run.tokenizer in (past.record.run.tokenizer, past.record.request.tokenizer)
    return open_vocabulary(run, listings, copy if is_unchanged else None)


def _names_origin_of(copy: Path, run: Run, past: Past) -> bool:
    setting = run.tokenizer
    begun = past.record.request.tokenizer
    if not (setting and begun and setting.path and Path(setting.path).exists()):
        return False
    if replace(setting, path=begun.path) != begun:
        return False
    origin = locate_tokenizer(setting.path)
    file = origin / "tokenizer.json" if origin.is_dir() else origin
    return file.is_file() and Tokenizer.load(copy).stems_from(file)


def _check_trainable(listings: Listings) -> None:
    if listings.tokenized_elsewhere:
        problem = f"a newly trained one would not fit the ids of {listings.tokenized_elsewhere[0]}."
    elif not listings.has_text:
        problem = "no source is text."
    else:
        return
    if listings.has_text:
        raise Refusal(f"{problem} Name the one that they were made with.", "tokenizer")
    raise Refusal(f"{problem} Leave it out, and set model.vocab_size.", "tokenizer")


def _path_of(base: SavedModel) -> str:
    if base.needs_named_tokenizer:
        raise Refusal(f"{base.reference} comes without one. Name it with --tokenizer.", "tokenizer")
    return base.reference if base.is_on_hub else str(base.tokenizer_folder or base.folder)


def _size_to_train(chosen: ChosenModel) -> int:
    model = chosen.model
    if model.vocab_size and model.vocab_size < MIN_TRAINED_VOCABULARY:
        raise Refusal("is too small to train a tokenizer for. Set `tokenizer: bytes`.", "model.vocab_size")
    if model.vocab_size or model.base:
        return chosen.draft.vocab_size
    width = chosen.draft.hidden_size
    return max(1024, 32 * width) if width < 640 else 32_000  # or the table outweighs the layers


def _check_belongs(tokenizer: Tokenizer, base: SavedModel) -> None:
    if not base.tokenizer().backend.get_vocab().items() <= tokenizer.backend.get_vocab().items():
        raise Refusal(
            f"gives other ids than the tokenizer that {base.reference} was trained with. "
            "Leave `tokenizer` out to use the model's own.",
            "tokenizer",
        )
