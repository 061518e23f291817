"""The figure that judges a run at its end, and all that must be the same for two of them to be compared."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lehr.config.schema import to_plain
from lehr.corpus.exams import exams_of
from lehr.corpus.held_out_preferences import held_out_preferences
from lehr.data.cache import key_of
from lehr.values import decided

if TYPE_CHECKING:
    from lehr.resolve.job import Job

# Their titles. A sweep goes by the first that any of its runs has.
FIGURES = {
    "eval_loss": "held-out loss",
    "eval_reward": "held-out reward",
    "reward": "training reward",
    "loss": "training loss",
}
# What runs can differ in, and how to make them alike.
ASPECTS = {
    "objective": "Judge them by `lehr eval`.",
    "tokenizer": "Compare the bits per byte of `lehr eval RUN --data TEXT`.",
    "data": "Give all the same `eval.sources`, `chat`, `separators` and `isolate_documents`.",
    "mix": "Give all the same `eval.mix`.",
    "seq_len": "Judge them by `lehr eval RUN --data TEXT --seq-len N`.",
    "amount of held-out data": "Give all the same `eval.tokens` or `eval.max_tasks`.",
}


@dataclass(frozen=True)
class Measure:
    figure: str
    basis: dict[str, str]  # a hash for each of the aspects that it depends on

    @classmethod
    def of(cls, job: "Job") -> "Measure":
        is_rewarded = job.run.objective_of(job.run.phases[-1]).reward is not None
        if is_rewarded:
            return _of_answers(job) or _of_training(job, "reward")
        return _of_preferences(job) or _of_text(job) or _of_answers(job) or _of_training(job, "loss")


def differences(measures: Sequence[Measure]) -> list[str]:
    """The aspects in which they differ."""
    return [aspect for aspect in ASPECTS if len({each.basis.get(aspect) for each in measures}) > 1]


def _of_text(job: "Job") -> Measure | None:
    """It is the cross-entropy whatever is trained, so the objective does not count."""
    sets = [each for each in job.corpus.held_out(job.run, job.plan) if each.weight]
    if not sets:
        return None
    return _measure(
        "eval_loss",
        tokenizer=_tokenizer(job),
        data=_data(job, [each.name for each in sets]),
        mix=[round(each.weight, 6) for each in sets] if len(sets) > 1 else None,
        seq_len=sorted({each.seq_len for each in sets}),
        amount=_amount(job, [(each.portion.tokens, each.weight) for each in sets]),
    )


def _of_preferences(job: "Job") -> Measure | None:
    """Their loss is the objective's own, and scales with such keys as `beta`."""
    last = job.run.phases[-1]
    if not job.run.learns_from_feedback(last):
        return None
    phase = job.plan.phases[-1]
    sets = held_out_preferences(job.corpus, job.run, phase, decided(job.run.method_of(last)))
    if not sets:
        return None
    return _measure(
        "eval_loss",
        objective=to_plain(job.run.objective_of(last)),
        tokenizer=_tokenizer(job),
        data=_data(job, list(sets)),
        mix=[round(each.weight, 6) for each in sets.values()] if len(sets) > 1 else None,
        seq_len=[phase.seq_len],
        amount=_amount(job, [(each.samples.tokens, each.weight) for each in sets.values()]),
    )


def _of_answers(job: "Job") -> Measure | None:
    exams = exams_of(job.run, job.corpus, job.plan.phases[-1])
    if not (job.run.eval.enabled and exams.tasks):
        return None
    return _measure(
        "eval_reward",
        objective=to_plain(exams.reward),
        data=_sources(job, list(exams.tasks)),
        amount=exams.max_tasks,
    )


def _of_training(job: "Job", figure: str) -> Measure:
    run = job.run
    phase = job.plan.phases[-1]
    objective = run.objective_of(run.phases[-1])
    data = sorted([job.record.data[name], share] for name, share in phase.mix.shares.items())
    if figure == "reward":
        return _measure(figure, objective=to_plain(objective.reward), data=data)
    return _measure(
        figure,
        objective=[to_plain(objective), to_plain(run.z_loss)],
        tokenizer=_tokenizer(job),
        data=[data, _framing(job)],
        seq_len=phase.seq_len,
    )


def _measure(figure: str, amount: Any = None, **aspects: Any) -> Measure:
    aspects["amount of held-out data"] = amount
    return Measure(figure, {name: key_of(value) for name, value in aspects.items() if value is not None})


def _tokenizer(job: "Job") -> str:
    return job.record.tokenizer


def _data(job: "Job", names: list[str]) -> list[Any]:
    return [_sources(job, names), _framing(job)]


def _sources(job: "Job", names: list[str]) -> list[Any]:
    """By their content, under whatever name."""
    listings = job.corpus.listings
    whole = listings.evaluation | listings.answers
    return [
        [whole[name].fingerprint]
        if name in whole
        else [listings.training[name].fingerprint, listings.training[name].holdout_buckets]
        for name in names
    ]


def _framing(job: "Job") -> list[Any]:
    """What decides which targets count, and what each of them sees."""
    run = job.run
    chat = [run.chat.loss, run.chat.overlong] if run.chat else None
    return [job.record.template, chat, run.separators, run.isolate_documents]


def _amount(job: "Job", sets: list[tuple[int, float]]) -> int | None:
    """None where all is scored. `sets` has the tokens and the weight of each."""
    budget = job.evaluation.tokens
    return None if all(math.ceil(budget * weight) >= tokens for tokens, weight in sets) else budget
