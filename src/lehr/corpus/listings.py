"""A run's sources as far as they are known without a tokenizer: their files, kinds and fingerprints."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from lehr.config import Run
from lehr.config.refusals import about
from lehr.corpus.recognise import list_source
from lehr.corpus.tasks import as_tasks, first_of_twins, is_all_rewarded, open_to_tasks, rewarded_sources
from lehr.data.cache import Cache
from lehr.data.choices import Question, read_questions
from lehr.data.kinds.samples import ListedDocuments
from lehr.data.kinds.tasks import ListedTasks
from lehr.data.kinds.text import ListedText
from lehr.data.source import Listing, Lookup
from lehr.data.splits import warn_of_named_splits
from lehr.errors import Refusal

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Listings:
    training: dict[str, Listing]
    evaluation: dict[str, Listing]  # those of `eval.sources`, or else the training sources' validation splits
    questions: dict[str, list[Question]]
    answers: dict[str, Listing]  # the tasks of `eval.answers`
    takes_template: bool  # whether some source has samples, or may have
    cache: Cache
    may_estimate: bool  # in place of downloading or tokenizing much

    @property
    def all(self) -> list[Listing]:
        return [*self.training.values(), *self.evaluation.values(), *self.answers.values()]

    @property
    def texts(self) -> list[ListedText]:
        """Those that need a tokenizer."""
        return [listing for listing in self.all if isinstance(listing, ListedText)]

    @property
    def training_texts(self) -> list[ListedText]:
        return [listing for listing in self.training.values() if isinstance(listing, ListedText)]

    @property
    def training_tasks(self) -> list[ListedTasks]:
        return [listing for listing in self.training.values() if isinstance(listing, ListedTasks)]

    @property
    def has_text(self) -> bool:
        return bool(self.texts or self.questions)

    @property
    def tokenized_elsewhere(self) -> list[str]:
        """The keys of the sources whose ids come from a tokenizer that lehr does not know."""
        return [each.key for each in self.all if each.source.has_tokens and not each.source.random]

    @property
    def fingerprints(self) -> dict[str, str]:
        return {name: listing.training_fingerprint for name, listing in self.training.items()}

    @property
    def warnings(self) -> list[str]:
        return [
            f"{listing.key}: its files, size and fields are not checked: {listing.unreachable}"
            for listing in self.all
            if listing.unreachable
        ]

    def pinned(self, run: Run) -> Run:
        """With each source's kind, and each hub source at the commit that was listed."""
        sources = {name: listing.source for name, listing in self.training.items()}
        held_out = {name: self.evaluation[name].source for name in run.eval.sources if run.eval.enabled}
        answers = run.eval.answers | {name: listing.source for name, listing in self.answers.items()}
        evaluation = replace(run.eval, sources=run.eval.sources | held_out, answers=answers)
        return replace(run, sources=sources, eval=evaluation)


def list_sources(run: Run, given: Mapping[str, Any], may_estimate: bool) -> Listings:
    """`given` has the sources that a program passes."""
    for_tasks = open_to_tasks(run)
    lookup = Lookup(
        Cache(run.cache),
        run.seed,
        patient=not may_estimate,
        expects_samples=bool(run.model and run.model.pretrained),
        may_be_tasks=bool(for_tasks),
    )
    rewarded = rewarded_sources(run)
    judged = _judged_sources(run)
    training = {}
    for name in run.sources:
        own = replace(lookup, expects_labels=name in judged, may_be_tasks=name in for_tasks)
        training[name] = _list_for_training(run, name, name in rewarded, given, own)
    warn_of_named_splits(run.sources.values())
    evaluation = {}
    questions = {}
    answers = {}
    if run.eval.enabled:
        for name, source in run.eval.sources.items():
            own = replace(lookup, for_evaluation=True, given=given.get(name))
            key = f"eval.sources.{name}"
            evaluation[name] = list_source(
                key, as_tasks(source, key) if is_all_rewarded(run) else source, own
            )
        if not run.eval.sources:
            with_split = {name: listing for name, listing in training.items() if listing.validation}
            evaluation = {name: _list_validation(listing, lookup) for name, listing in with_split.items()}
        for name, source in run.eval.choices.items():
            with about(f"eval.choices.{name}"):
                questions[name] = read_questions(source)
        for name, source in run.eval.answers.items():
            key = f"eval.answers.{name}"
            own = replace(lookup, for_evaluation=True, given=given.get(name))
            answers[name] = list_source(key, as_tasks(source, key), own)
    may_have_samples = any(source.kind == "instructions" for source in run.sources.values())
    listed = [*training.values(), *evaluation.values()]
    takes_template = may_have_samples or any(each.needs_template or each.unreachable for each in listed)
    takes_template |= any(isinstance(each, ListedTasks) for each in training.values())
    return Listings(training, evaluation, questions, answers, takes_template, lookup.cache, may_estimate)


def _judged_sources(run: Run) -> set[str]:
    phases = (phase for phase in run.phases if run.method_of(phase) == "kto")
    return {name for phase in phases for name in phase.source_names or run.sources}


def _list_validation(training: Listing, lookup: Lookup) -> Listing:
    """It is read as the training files are, but whole."""
    paths = tuple(map(str, training.validation))
    kind = training.source.kind or "text"
    source = replace(training.source, path=paths, kind=kind, first=None, max_tokens=None)
    lookup = replace(lookup, for_evaluation=True, counted_in_samples=isinstance(training, ListedDocuments))
    return list_source(training.key, source, lookup)


def _list_for_training(
    run: Run, name: str, is_rewarded: bool, given: Mapping[str, Any], lookup: Lookup
) -> Listing:
    lookup = replace(
        lookup,
        holdout_buckets=run.eval.holdout_buckets,
        counted_in_samples=name in run.sources_of(by_sample=True),
        given=given.get(name, given.get(first_of_twins(name))),
    )
    source = run.sources[name]
    if is_rewarded:
        source = as_tasks(source, f"sources.{name}")
    listing = list_source(f"sources.{name}", source, lookup)
    if isinstance(listing, ListedDocuments) and name in run.sources_of(by_sample=False):
        problem = "is text, which steps cannot take both by samples and by tokens."
        raise Refusal(f"{problem} Name its files a second time for the other phases.", listing.key)
    if listing.validation and run.eval.holdout:
        log.warning(
            f"{listing.key}: `eval.holdout` has no effect on it, as it has a validation split. "
            "To hold out a share, name only the training files."
        )
    return listing
