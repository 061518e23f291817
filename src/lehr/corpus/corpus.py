"""A run's sources, opened for its model. Only a hub's text waits: it is stored as far as it will be read."""

import logging
from dataclasses import dataclass, replace

from lehr.config import Plan, Run
from lehr.config.objective import METHODS
from lehr.config.plan import PlannedPhase
from lehr.corpus.listings import Listings
from lehr.corpus.vocabulary import Vocabulary, check_table_size
from lehr.data.batch import ALL_ROWS, DataRank
from lehr.data.batches import Batches
from lehr.data.kinds.samples import measured_together
from lehr.data.kinds.tasks import StepTasks, TaskData, Tasks
from lehr.data.kinds.text import TextData
from lehr.data.source import Opening, SourceData
from lehr.data.stream import Portion
from lehr.data.tokenizer import Tokenizer
from lehr.errors import Refusal
from lehr.files import lack_of_disk
from lehr.values import decided

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class HeldOut:
    name: str
    portion: Portion
    seq_len: int
    weight: float  # in the overall loss


@dataclass(frozen=True)
class Corpus:
    listings: Listings
    vocabulary: Vocabulary
    training: dict[str, SourceData]
    evaluation: dict[str, SourceData]
    answers: dict[str, SourceData]  # the tasks of `eval.answers`
    warnings: list[str]  # of a plan, for what training would refuse

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self.vocabulary.tokenizer

    @property
    def all(self) -> list[SourceData]:
        return [*self.training.values(), *self.evaluation.values(), *self.answers.values()]

    def check_table_size(self, table_size: int) -> None:
        if self.tokenizer:
            check_table_size(self.tokenizer, table_size, self.all)

    def batches(self, run: Run, plan: Plan, data_rank: DataRank = ALL_ROWS) -> Batches:
        streams = {name: data.stream(name, plan, run.seed) for name, data in self.training.items()}
        return Batches(plan, streams, run.isolate_documents, run.seed, data_rank)

    def step_tasks(self, plan: Plan) -> StepTasks:
        return StepTasks(
            plan, {name: data for name, data in self.training.items() if isinstance(data, TaskData)}
        )

    def held_out_tasks(self, run: Run, phase: PlannedPhase) -> dict[str, Tasks]:
        """Those among the evaluation's own sources, or else the phase's validation splits or holdouts."""
        found = {}
        for name in (run.eval.sources or phase.mix.names) if run.eval.enabled else ():
            data = self.evaluation.get(name) or self.training[name]
            if isinstance(data, TaskData):
                found[name] = data.training_samples if name in self.evaluation else data.held_out_samples
        return {name: tasks for name, tasks in found.items() if tasks}

    def held_out(self, run: Run, plan: Plan) -> list[HeldOut]:
        """The evaluation's own sources or, at the first phase's mix, each training source's validation
        split, or else a part of it."""
        if not run.eval.enabled:
            return []
        sets = []
        of_feedback = (run.method_of(phase) for phase in run.phases if run.learns_from_feedback(phase))
        judged_by_feeds = {kind for method in of_feedback for kind in METHODS[decided(method)].data}
        for name in run.eval.sources or self.training:
            data = self.evaluation.get(name) or self.training[name]
            if isinstance(data, TaskData):
                continue  # they have no loss
            if data.listing.source.kind in judged_by_feeds:
                continue
            portion = data.training if name in self.evaluation else data.held_out
            usual = {name: portion.tokens} if run.eval.sources else plan.phases[0].weights
            weight = (run.eval.mix or usual).get(name, 0)
            sets.append(HeldOut(name, portion, data.held_out_seq_len(name, plan), weight))
        usable = [each for each in sets if each.portion.tokens > 1 and each.portion.row_count(each.seq_len)]
        if lacking := {each.name for each in sets} - {each.name for each in usable}:
            log.warning(f"Too little text to evaluate on: {', '.join(sorted(lacking))}.")
        total = sum(each.weight for each in usable)
        return [replace(each, weight=each.weight / total if total else 1 / len(usable)) for each in usable]


def open_corpus(
    run: Run, listings: Listings, vocabulary: Vocabulary, table_size: int, begun: Run | None = None
) -> Corpus:
    """Stores samples and local text, and checks the ids that are there already against the model's table.

    `begun` is the run as it has been trained so far, where `run` may be an edit of it.
    """
    warnings = listings.warnings
    if vocabulary.encoder:
        tokens = sum(text.tokens_to_store(vocabulary.encoder.preparer) for text in listings.texts)
        warnings += _check_room(tokens, listings, vocabulary)
    opening = Opening(table_size, vocabulary.encoder, run.isolate_documents, run.seed, listings.may_estimate)
    training = {name: listing.open(opening) for name, listing in listings.training.items()}
    training = measured_together(training, begun or run)
    evaluation = {name: listing.open(opening) for name, listing in listings.evaluation.items()}
    answers = {name: listing.open(opening) for name, listing in listings.answers.items()}
    return Corpus(listings, vocabulary, training, evaluation, answers, warnings)


def stored_for_epochs(corpus: Corpus, run: Run) -> Corpus:
    """A source whose epochs are counted is stored whole, so that the count is exact."""
    counted = {name for phase in run.phases if phase.epochs for name in phase.mix or ()}
    training = dict(corpus.training)
    for name, text in _unstored(training).items():
        if name not in counted:
            continue
        if text.listing.unreachable:
            raise Refusal("its epochs cannot be counted without the hub.", text.listing.key)
        training[name] = _stored(corpus, text, tokens=None)
    return replace(corpus, training=training)


def stored_for_plan(corpus: Corpus, plan: Plan) -> Corpus:
    """With the sources on a hub as far as the plan reads them, and the first segment of evaluation's."""
    taken = plan.taken(plan.steps)
    remote = {name: text for name, text in _unstored(corpus.training).items() if text.listing.source.hub}
    missing = sum(text.missing_tokens(taken[name], plan.chunk_length) for name, text in remote.items())
    warnings = corpus.warnings + _check_room(missing, corpus.listings, corpus.vocabulary)
    training = dict(corpus.training)
    for name, text in remote.items():
        training[name] = _stored(corpus, text, taken[name], plan.chunk_length)
    evaluation = dict(corpus.evaluation)
    for name, text in _unstored(evaluation).items():
        evaluation[name] = _stored(corpus, text, tokens=0)
    return replace(corpus, training=training, evaluation=evaluation, warnings=warnings)


def check_use(corpus: Corpus, plan: Plan) -> None:
    """Of what the plan takes of each source."""
    taken = plan.taken(plan.steps)
    for name, data in corpus.training.items():
        key = data.listing.key
        if not taken[name]:
            log.warning(f"{key}: the run takes no rows from it. Check the weights in `mix`.")
        elif data.is_exact and not data.listing.source.repeat:
            epoch = data.planned_epoch_tokens(name, plan)
            if taken[name] > epoch:
                raise Refusal(
                    f"the run takes {taken[name]:,} tokens, and one epoch has {epoch:,}. "
                    "Lower the budget or this source's weight, or allow repeats.",
                    f"{key}.repeat",
                )
    texts = [name for name, data in corpus.training.items() if data.sample_sizes is None]
    longest = max((phase.seq_len for name in texts for phase in plan.phases_of(name)), default=0)
    if longest > plan.chunk_length:
        log.warning(
            f"Text is shuffled in chunks of {plan.chunk_length:,} tokens; a row of {longest:,} joins "
            "several. For unbroken rows, start the run with a larger `chunk_length`."
        )


def _unstored(sources: dict[str, SourceData]) -> dict[str, TextData]:
    return {name: data for name, data in sources.items() if isinstance(data, TextData) and not data.is_exact}


def _stored(corpus: Corpus, text: TextData, tokens: int | None, chunk_length: int = 1) -> TextData:
    encoder = corpus.vocabulary.encoder
    if corpus.listings.may_estimate or encoder is None:
        return text
    return text.stored(encoder.preparer, tokens, chunk_length)


def _check_room(tokens: int, listings: Listings, vocabulary: Vocabulary) -> list[str]:
    """For so many more tokens in the cache. A plan only gets a warning."""
    bytes_per_token = 2 if (vocabulary.size or 0) <= 2**16 else 4
    problem = lack_of_disk(listings.cache.folder, tokens * bytes_per_token)
    if not problem:
        return []
    way_out = "Make room with `lehr cache`, or choose another folder with `cache` or LEHR_CACHE."
    if not listings.may_estimate:
        raise Refusal(f"the token stores {problem} {way_out}", "cache")
    return [f"The token stores {problem} {way_out}"]
