"""One job for all processes. The first resolves the run and prepares the data; the others follow it."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lehr.config import Run, run_to_mapping
from lehr.distributed.team import Team
from lehr.errors import Refusal
from lehr.resolve.corpus import Corpus
from lehr.resolve.job import Devices, Job
from lehr.resolve.resolver import resolve


def resolve_in_team(run: Run, team: Team, given: Mapping[str, Any] | None = None) -> Job:
    corpora: list[Corpus] = []
    if not team.is_first:
        logging.getLogger("lehr").setLevel(logging.ERROR)  # the first gives every notice
    asked = team.all_gather(run_to_mapping(replace(run, cache=None))) if team.size > 1 else []
    for rank, settings in enumerate(asked):
        for key in (key for key in settings | asked[0] if settings.get(key) != asked[0].get(key)):
            raise Refusal(f"process {rank} has another than the first. Start all with the same command.", key)

    def decide() -> Job:
        job = resolve(run, "train", Devices(team.size, team.local_size), given)
        corpora.append(job.corpus)
        return replace(job, corpus=None)  # type: ignore[arg-type]  # its open files cannot be sent

    job = team.run_on_first(decide)
    with team.reporting():
        # A node may have a cache of its own. Its first process fills it, and the others find it full.
        for is_turn in (team.local_rank == 0, True):
            if is_turn and not corpora:
                corpora.append(_same_corpus(job, run.cache, team.rank, given))
            team.all_gather("the text is stored")
    return replace(job, corpus=corpora[0])


def _same_corpus(job: Job, cache: str | None, rank: int, given: Mapping[str, Any] | None) -> Corpus:
    run, record, kept = replace(job.run, cache=cache), job.record, job.folder.tokenizer
    corpus = Corpus(run, may_estimate=False, given=given)
    corpus.open(run, kept if job.step and kept.exists() else None)
    corpus.store_for(run, job.plan)
    corpus.admit(run, job.spec.vocab_size)
    differing = [
        f"sources.{name}" for name, found in corpus.fingerprints.items() if found != record.data[name]
    ]
    if (corpus.tokenizer_fingerprint, corpus.template_fingerprint) != (record.tokenizer, record.template):
        differing.append("tokenizer")
    if differing:
        raise Refusal(
            f"process {rank} finds other files than the first. Give all nodes the same.", differing[0]
        )
    return corpus
