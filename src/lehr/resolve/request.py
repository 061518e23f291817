"""Fills in all that decides a run's result: tokenizer, model, rows, budget and recipe, in that order."""

import logging
from dataclasses import dataclass, replace

from lehr.checkpoint.folder import RunFolder
from lehr.config import ModelSpec, Run
from lehr.config.model import Model
from lehr.config.parameter_groups import parameter_groups
from lehr.corpus.corpus import Corpus, open_corpus, stored_for_epochs
from lehr.corpus.listings import Listings
from lehr.errors import Refusal
from lehr.history.past import Past
from lehr.model.describe import described
from lehr.planning import sizing
from lehr.resolve.architecture import ChosenModel, with_table
from lehr.resolve.fine_tuning import fit_for_tuning, with_tables_to_learn
from lehr.resolve.objective import fill_objectives
from lehr.resolve.recipe import fill_recipe
from lehr.resolve.tokenizer import choose_tokenizer, open_checked_vocabulary
from lehr.saved import SavedModel

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    run: Run  # only its settings for speed are still open
    spec: ModelSpec
    corpus: Corpus
    base: SavedModel | None


def fill_request(
    run: Run,
    asked: Run,
    chosen: ChosenModel,
    listings: Listings,
    folder: RunFolder,
    past: Past | None,
    teacher: SavedModel | None = None,
) -> Request:
    """`run` is `asked` with the choices that its folder has made before."""
    tokenizer = choose_tokenizer(run, chosen, listings, is_begun=past is not None, teacher=teacher)
    run = fill_objectives(replace(listings.pinned(run), tokenizer=tokenizer), asked)
    vocabulary = open_checked_vocabulary(run, listings, chosen.base, folder, past)
    run = replace(run, chat=vocabulary.chat)

    model = with_table(chosen, asked, vocabulary, listings)
    spec = described(model.spec(vocabulary.size), run.plugins)
    if (run.padding_id or 0) >= spec.vocab_size:
        raise Refusal(f"the model's table has only {spec.vocab_size} rows. Correct it.", "padding_id")
    run = fit_for_tuning(run, spec)
    run = replace(_without_unused(run, asked), model=Model.of(spec, model.pretrained))

    corpus = open_corpus(run, listings, vocabulary, spec.vocab_size, past.record.run if past else None)
    run = with_tables_to_learn(run, spec, chosen.base, corpus)
    run = sizing.fill_phases(run, spec, corpus.training, chosen.most_tokens)
    sizing.check_rows(run, corpus.training)
    corpus = stored_for_epochs(corpus, run)
    run = fill_recipe(sizing.in_steps(run, corpus.training), spec)
    parameter_groups(run, spec)  # refuses a rule that cannot apply
    return Request(run, spec, corpus, chosen.base)


def _without_unused(run: Run, asked: Run) -> Run:
    """A top-level key is only the default of the phases, which may all have their own."""
    if all(phase.lr for phase in run.phases):
        _warn_of_unused(asked, "lr")
        run = replace(run, lr=None)
    if all(phase.tokens_per_step or phase.samples_per_step for phase in run.phases):
        _warn_of_unused(asked, "tokens_per_step")
        _warn_of_unused(asked, "samples_per_step")
        run = replace(run, tokens_per_step=None, samples_per_step=None)
    return run


def _warn_of_unused(asked: Run, key: str) -> None:
    if getattr(asked, key):
        log.warning(f"The top-level `{key}` has no effect, since every phase has its own.")
