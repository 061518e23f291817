"""One job for all ranks. The first resolves the run and prepares the data; the others follow it."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from lehr.config import Run, run_to_mapping
from lehr.corpus.corpus import Corpus, open_corpus, stored_for_plan
from lehr.corpus.listings import list_sources
from lehr.corpus.vocabulary import open_vocabulary
from lehr.distributed.team import Team
from lehr.errors import Refusal
from lehr.resolve.inputs import Devices, Inputs
from lehr.resolve.job import Decisions, Job
from lehr.resolve.resolver import resolve


def resolve_in_team(run: Run, team: Team, sources: Mapping[str, Any] | None = None) -> Job:
    """`sources` has a program's own data. Each takes the place of the run's source of that name."""
    inputs = Inputs("train", Devices(team.size, team.local_size), sources or {}, team)
    if not team.is_first:
        logging.getLogger("lehr").setLevel(logging.ERROR)  # the first gives every notice
    if team.size > 1:
        _check_same_command(run, team)
    first_job = cache(lambda: resolve(run, inputs))
    decisions = team.run_on_first(lambda: first_job().without_corpus())

    def own_corpus() -> Corpus:
        return first_job().corpus if team.is_first else _same_corpus(decisions, run.cache, inputs, team.rank)

    with team.reporting():
        _check_same_plugins(decisions, run, team.rank)
        # A node may have a cache of its own. Its first rank fills it, and the others find it full.
        corpus = own_corpus() if team.local_rank == 0 else None
        team.all_gather("each node has stored the text")
        corpus = corpus or own_corpus()
        team.all_gather("each rank has opened it")
    return decisions.with_corpus(corpus)


def _check_same_command(run: Run, team: Team) -> None:
    first, *others = team.all_gather(run_to_mapping(replace(run, cache=None)))
    for rank, settings in enumerate(others, 1):
        for key in settings | first:
            if settings.get(key) != first.get(key):
                problem = f"process {rank} has another than the first."
                raise Refusal(f"{problem} Start all with the same command.", key)


def _check_same_plugins(decisions: Decisions, run: Run, rank: int) -> None:
    for name, digest in decisions.record.plugins.items():
        if run.plugins.find(name).digest != digest:
            raise Refusal(
                f"Process {rank} has another plugin `{name}` than the first. Give all nodes the same."
            )


def _same_corpus(decisions: Decisions, cache_folder: str | None, inputs: Inputs, rank: int) -> Corpus:
    run = replace(decisions.run, cache=cache_folder)
    record = decisions.record
    listings = list_sources(run, inputs.sources, may_estimate=False)
    for name, fingerprint in listings.fingerprints.items():
        if fingerprint != record.data[name]:
            raise _differs(rank, f"sources.{name}", "items" if run.sources[name].python else "files")
    kept = decisions.folder.whole_tokenizer() if decisions.step else None
    vocabulary = open_vocabulary(run, listings, kept)
    is_same = vocabulary.tokenizer_fingerprint == record.tokenizer
    if not is_same or vocabulary.template_fingerprint != record.template:
        raise _differs(rank, "tokenizer", "files")
    return stored_for_plan(open_corpus(run, listings, vocabulary, decisions.spec.vocab_size), decisions.plan)


def _differs(rank: int, key: str, content: str) -> Refusal:
    return Refusal(f"process {rank} finds other {content} than the first. Give all nodes the same.", key)
