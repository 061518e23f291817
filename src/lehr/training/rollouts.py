"""The model's own answers to a step's prompts, and the rows that train on them. It knows of no reward.

An answer's noise follows from the seed, the step, the prompt's place in the step and the answer's in its
group. So the ranks may share the prompts out in any way.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Protocol, TypeVar

import numpy as np

from lehr.config.plan import PlannedPhase
from lehr.data.answer_rows import answer_rows, step_width
from lehr.data.batch import Batch
from lehr.distributed.team import Team
from lehr.engine.scorer import with_padding_apart
from lehr.errors import Refusal
from lehr.generation import Answer, Sampling, generate_batch
from lehr.model.seeding import seed_of
from lehr.training.feeds.feed import Launch, SharedRefusal
from lehr.training.policy import sampling_model
from lehr.values import decided, micro_batch_rows

T = TypeVar("T")

Ids = Sequence[int]


class Sampled(Protocol):
    @property
    def ids(self) -> Ids: ...


def shared_out(team: Team, count: int, work: Callable[[range], Sequence[T]]) -> list[T]:
    """Each rank works on its own of `count` places. All get all the results, or else the first refusal."""
    own: Sequence[T] | Refusal
    try:
        own = work(range(team.rank, count, team.size))
    except Refusal as refusal:
        own = refusal
    parts = []
    for part in team.all_gather(own):
        if isinstance(part, Refusal):
            raise SharedRefusal(str(part), part.key)
        parts.append(part)
    return [parts[place % team.size][place // team.size] for place in range(count)]


def sample_step(
    launch: Launch, phase: PlannedPhase, number: int, prompts: Sequence[Ids]
) -> list[list[Answer]]:
    """A group of answers to each of the whole step's prompts. Every rank gets all of them."""
    tokenizer = launch.job.tokenizer
    settings = launch.job.setup.objectives[phase.name]
    seed = seed_of(f"{launch.job.run.seed}/rollouts/{number}")
    sampling = Sampling(decided(settings.max_tokens), decided(settings.temperature), seed=seed)

    def answers_to(places: range) -> list[list[Answer]]:
        with sampling_model(launch.engine) as model:
            if not places:
                return []
            return generate_batch(
                model,
                [prompts[place] for place in places],
                sampling,
                group=decided(settings.group),
                keys=list(places),
                stop_ids=tokenizer.stop_ids,
                vocab_size=tokenizer.size,
                max_length=phase.seq_len,
            )

    return shared_out(launch.team, len(prompts), answers_to)


def own_rows(
    launch: Launch,
    phase: PlannedPhase,
    prompts: Sequence[Ids],
    answers: Sequence[Sampled],
    given: Mapping[str, np.ndarray] | None = None,
) -> Batch:
    """This rank's, with the ids as they were sampled. `prompts` and `given` have one for each answer."""
    engine = launch.engine
    data_rank = engine.placement.data_rank
    lengths = (len(prompt) + len(answer.ids) - 1 for prompt, answer in zip(prompts, answers, strict=True))
    width = step_width(max(lengths, default=1), phase.seq_len)
    own = data_rank.rows(len(answers))
    padding = launch.job.tokenizer.eos_id
    batch = answer_rows([prompts[row] for row in own], [answers[row].ids for row in own], width, padding)
    batch = replace(batch, given={name: values[own] for name, values in (given or {}).items()})
    rows = data_rank.padded_size(len(answers))
    if engine.execution.compile:  # each shape of a micro-batch is compiled anew
        most = micro_batch_rows(engine.execution.micro_batch, width)
        rows = min(data_rank.padded_size(phase.computed_rows), -(-rows // most) * most)
    return with_padding_apart(batch.padded(rows), launch.job.spec)


def tokens_in(prompts: Sequence[Ids], groups: Sequence[Sequence[Answer]]) -> int:
    """Each answer's, with its prompt's."""
    pairs = zip(prompts, groups, strict=True)
    return sum(len(prompt) + len(answer.ids) for prompt, group in pairs for answer in group)


def figures_of(groups: Sequence[Sequence[Answer]]) -> dict[str, float]:
    """For the step's line of metrics."""
    answers = [answer for group in groups for answer in group]
    return {
        "answer_length": fmean(len(answer.ids) for answer in answers),
        "entropy": fmean(entropy for answer in answers for entropy in answer.entropies),
        "cut_off": fmean(not answer.stopped for answer in answers),
    }
