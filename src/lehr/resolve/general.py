"""What a run must know of a model that transformers computes, and what it cannot ask of one."""

import logging

from lehr.config import Run
from lehr.engine.setup import Setup
from lehr.errors import Refusal
from lehr.spec.general import GeneralSpec

log = logging.getLogger(__name__)


def check_general(run: Run, spec: GeneralSpec, setup: Setup) -> None:
    _refuse_what_cannot_work(run, spec, setup)
    _tell_of_slower_ways(run, spec, setup)
    for notice in spec.notices:
        log.warning(f"{spec.architecture}: {notice}")


def _refuse_what_cannot_work(run: Run, spec: GeneralSpec, setup: Setup) -> None:
    name = spec.architecture
    for key, value in {"padding_id": run.padding_id, "init.std": run.init.std}.items():
        if value is not None:
            raise Refusal(f"has no effect on {name}, which transformers computes. Remove it.", key)
    if spec.drops_layers and run.mesh.shard > 1:
        problem = f"{name} drops layers at random, so the ranks would gather different ones."
        raise Refusal(f"{problem} Use `replicate`, or set its `layerdrop` to 0.", "parallel.shard")
    if run.isolates and 0 < spec.steady_positions < setup.longest_row:
        raise Refusal(
            f"Beyond {spec.steady_positions:,} tokens, {name} changes its positions for all that is computed "
            "together, so one sample would change another. Lower `seq_len`."
        )


def _tell_of_slower_ways(run: Run, spec: GeneralSpec, setup: Setup) -> None:
    name = spec.architecture
    if not spec.block_names and setup.execution.recompute != "none":
        log.warning(f"`recompute` has no effect, as {name} has no layers that can be run again alone.")
    if not spec.fuses_head:
        log.warning(
            f"The fused head does not give the logits of {name}, so its own are used. "
            "That is slower, and takes more memory."
        )
    if run.isolates and not spec.packs:
        log.warning(
            f"{name} does not keep packed samples or documents apart, so each gets a row of its own. "
            "That is slower."
        )
