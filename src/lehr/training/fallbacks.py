"""What a launch gives up when the device cannot do what was chosen: micro-batch size, a kernel, the compiler.

The engine never changes how it computes by itself. What is decided here goes into the run's record, since a
resume must round in the same way.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from lehr.data.batch import Batch
from lehr.distributed.team import Team
from lehr.engine.engine import Engine
from lehr.engine.setup import Execution
from lehr.engine.totals import Totals
from lehr.errors import Failure
from lehr.hardware import is_out_of_memory
from lehr.kernels.trials import compiler_fault, first_line, without_compiler_notice
from lehr.objectives.objective import Objective
from lehr.resolve.advice import advise_after_failure
from lehr.resolve.job import Job
from lehr.values import TokenCount, micro_batch_rows

log = logging.getLogger(__name__)


class Fallback(NamedTuple):
    execution: Execution
    notice: str
    needs_compiler: bool = False  # else the notice would blame the wrong thing


def try_compiler(engine: Engine, team: Team) -> None:
    """Several ranks must know beforehand: one that tried a step again would leave the others in mid-step."""
    if team.size == 1 or not engine.execution.compile:
        return
    faults = [fault for fault in team.all_gather(compiler_fault(engine.device)) if fault]
    if faults:
        fallback = _without_compiler(engine.execution, faults[0])
        log.warning(fallback.notice)
        engine.execute_as(fallback.execution)


def accumulate_alone(
    engine: Engine, batch: Batch, count: int, objective: Objective, step: int, may_shrink: bool
) -> Totals:
    """On one device, which can try a step again in a slower way."""
    taken: list[Fallback] = []
    while True:
        try:
            totals = engine.accumulate(batch, count, objective, step)
            break
        except Exception as error:
            fallback = _after(error, engine.execution, batch, may_shrink)
            if fallback is None:
                raise
        taken.append(fallback)
        engine.execute_as(fallback.execution)
    for fallback in taken:
        if engine.execution.compile or not fallback.needs_compiler:
            log.warning(fallback.notice)
    return totals


@contextmanager
def explaining_memory(job: Job, engine: Engine | None = None) -> Iterator[None]:
    """Without an engine, while the weights and the optimizer's state are placed."""
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        advice = advise_after_failure(job, engine.execution.micro_batch if engine else None)
        way_out = (
            f"Run the same command again, but {advice}" if advice else "Use more devices, or a smaller model."
        )
        raise Failure(f"The device ran out of memory. {way_out}") from None


def _after(error: Exception, execution: Execution, batch: Batch, may_shrink: bool) -> Fallback | None:
    if is_out_of_memory(error):
        rows, seq_len = batch.input_ids.shape
        half = min(rows, micro_batch_rows(execution.micro_batch, seq_len)) // 2
        if not (may_shrink and half):
            return None
        notice = f"{execution.device} ran out of memory, so a micro-batch now has {half} rows."
        return Fallback(replace(execution, micro_batch=TokenCount(half * seq_len)), notice)
    if not execution.compile or isinstance(error, Failure):
        return None
    if execution.kernels.masked_attention == "flex":
        kernels = replace(execution.kernels, masked_attention="portable")
        notice = f"FlexAttention does not work here, so masks are slower ({first_line(error)})"
        return Fallback(replace(execution, kernels=kernels), notice, needs_compiler=True)
    return _without_compiler(execution, first_line(error))  # any other fault comes back uncompiled


def _without_compiler(execution: Execution, reason: str) -> Fallback:
    notice = without_compiler_notice(reason)
    if execution.precision == "fp8":
        notice += ". Without it, `precision=bf16` is faster than fp8."
    return Fallback(replace(execution, compile=False), notice)
