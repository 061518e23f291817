"""The pairs or labelled answers on which a phase's objective is evaluated."""

from typing import NamedTuple

from lehr.config import Run
from lehr.config.objective import METHODS
from lehr.config.plan import PlannedPhase
from lehr.corpus.corpus import Corpus
from lehr.data.preferences import Preferences


class HeldOutPreferences(NamedTuple):
    samples: Preferences
    weight: float  # in the overall figures


def held_out_preferences(
    corpus: Corpus, run: Run, phase: PlannedPhase, method: str
) -> dict[str, HeldOutPreferences]:
    """By source: the evaluation's own that suit the method, or else what the phase's hold out."""
    if not run.eval.enabled:
        return {}
    found = {}
    for name in run.eval.sources or phase.mix.names:
        data = corpus.evaluation.get(name) or corpus.training[name]
        portion = data.training if name in corpus.evaluation else data.held_out
        suits = data.listing.source.kind in METHODS[method].data
        if suits and isinstance(portion, Preferences) and len(portion.numbers(phase.seq_len)):
            found[name] = portion
    usual = {name: each.tokens for name, each in found.items()} if run.eval.sources else phase.weights
    weights = {name: (run.eval.mix or usual).get(name, 0) for name in found}
    total = sum(weights.values())
    return {
        name: HeldOutPreferences(samples, weights[name] / total if total else 1 / len(found))
        for name, samples in found.items()
    }
