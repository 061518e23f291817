"""How much of its planned rows a phase on preferences really computes, for the estimate of its time."""

from lehr.config import Plan, Run
from lehr.config.plan import PlannedPhase
from lehr.data.batches import Batches
from lehr.data.kinds.preferences import StoredPreferences
from lehr.planning.sampling import FORWARD_SHARE
from lehr.planning.sizing import Sources

MEASURED_STEPS = 8

# Passes without gradients for each row: the reference's, once for a sample, and those of every step.
REFERENCE_PASSES = {"dpo": 1, "kto": 2}
STEP_PASSES = {"kto": 1}


def relative_work(run: Run, plan: Plan, sources: Sources) -> dict[str, float]:
    """By phase, against training on full rows of `seq_len`."""
    stored = {name: data for name, data in sources.items() if isinstance(data, StoredPreferences)}
    if not stored:
        return {}
    streams = {name: data.stream(name, plan, run.seed) for name, data in stored.items()}
    batches = Batches(plan, streams, isolate=False)
    skips_padding = run.mesh.size == 1 and not run.compile
    work = {}
    for asked, phase in zip(run.phases, plan.phases, strict=True):
        if not stored.keys() >= set(phase.mix.names):
            continue
        samples = sum(len(stored[name].training) for name in phase.mix.names)
        new_share = min(1, samples / (phase.steps * phase.rows_per_step))
        method = run.method_of(asked) or ""
        passes = new_share * REFERENCE_PASSES.get(method, 0) + STEP_PASSES.get(method, 0)
        work[phase.name] = _filled_share(batches, phase, skips_padding) * (1 + FORWARD_SHARE * passes)
    return work


def _filled_share(batches: Batches, phase: PlannedPhase, skips_padding: bool) -> float:
    first = phase.steps_before + 1
    steps = range(first, first + min(MEASURED_STEPS, phase.steps))
    positions = sum(
        row.tokens if skips_padding else row.width for step in steps for row in batches.rows(step)
    )
    return positions / (len(steps) * phase.computed_rows * phase.seq_len)
