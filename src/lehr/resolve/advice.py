"""What to change when a run does not fit into memory, be that by the estimate or in fact."""

import math
from dataclasses import replace

from lehr.checkpoint.room import main_memory
from lehr.config import ModelSpec, Plan, Run
from lehr.config.optimizer import Lora
from lehr.hardware import Hardware
from lehr.planning import estimates
from lehr.planning.advice import Advice, Leeway, cheapest_change
from lehr.planning.footprint import Memory
from lehr.resolve.architecture import with_architecture
from lehr.resolve.fine_tuning import with_tables_to_learn
from lehr.resolve.job import Job
from lehr.resolve.request import Request
from lehr.saved import SavedModel
from lehr.values import TokenCount, micro_batch_rows

WORTHWHILE_SHARE = 0.9  # of the memory that a run has failed with: a smaller saving is unlikely to help


def advise(run: Run, asked: Run, request: Request, hardware: Hardware, is_begun: bool) -> Advice | None:
    """None if the run fits, or if no change would make it."""
    if _fits(run, request.spec, hardware):
        return None
    leeway = _leeway(run, asked, request, hardware, is_begun)
    if is_begun:
        return cheapest_change(run, request.spec, hardware, leeway, pinned=_chosen_sizes(run, asked))
    return cheapest_change(_reopened(run, asked), request.spec, hardware, leeway)


def advise_without_data(run: Run, asked: Run, spec: ModelSpec, hardware: Hardware) -> Advice | None:
    """For a model alone."""
    if _fits(run, spec, hardware):
        return None
    leeway = Leeway(is_begun=False, lora=asked.lora, main_memory=room_for_offload(hardware))
    model = with_architecture(run).model
    if model and model.pretrained:
        base = SavedModel.open(model.pretrained, run.plugins).reader.under(run.lora)
        stored = base.stored_types(may_fetch=False)
        leeway = replace(leeway, lora=asked.lora or Lora(), stored=stored)
    return cheapest_change(_reopened(run, asked), spec, hardware, leeway)


def advise_after_failure(job: Job, micro_batch: int | TokenCount | None) -> Advice | None:
    """The estimate has proved too low, so only a change that lowers it counts.

    `micro_batch` is the one that was tried, or None if the weights and the optimizer's state did not fit.
    """
    run = job.run
    longest = max(job.plan.phases, key=lambda phase: phase.seq_len)
    rows = micro_batch_rows(micro_batch or run.micro_batch or 1, longest.seq_len)
    run = replace(run, micro_batch=min(rows, run.mesh.own_rows(longest.computed_rows)))
    run = replace(run, recompute=run.recompute or "none")
    failed = estimates.peak_memory(run, job.spec, job.plan, job.hardware)

    def is_enough(memory: Memory) -> bool:
        if micro_batch is None:
            return memory.state <= WORTHWHILE_SHARE * failed.state
        share = WORTHWHILE_SHARE if run.micro_batch == 1 else 1  # a smaller micro-batch costs nothing to try
        return memory.tensors <= share * failed.tensors

    asked = job.record.asked
    request = Request(run, job.spec, job.corpus, job.base)
    leeway = _leeway(run, asked, request, job.hardware, job.folder.has_saved)
    return cheapest_change(run, job.spec, job.hardware, leeway, is_enough, _chosen_sizes(run, asked))


def _fits(run: Run, spec: ModelSpec, hardware: Hardware) -> bool:
    return estimates.peak_memory_bytes(run, spec, Plan(run), hardware) <= hardware.memory


def _reopened(run: Run, asked: Run) -> Run:
    """In what lehr has chosen for this much memory."""
    parallel = run.parallel if asked.parallel and not asked.parallel.is_left_open else None
    return replace(run, parallel=parallel, micro_batch=asked.micro_batch, recompute=asked.recompute)


def room_for_offload(hardware: Hardware) -> float:
    """Of a machine that is only planned for, nothing is known."""
    return main_memory() if hardware.is_here else math.inf


def _chosen_sizes(run: Run, asked: Run) -> tuple[str, ...]:
    keys = ("micro_batch", "recompute")
    return tuple(
        key for key in keys if getattr(asked, key) is None and getattr(run, key) not in (None, "none")
    )


def _leeway(run: Run, asked: Run, request: Request, hardware: Hardware, is_begun: bool) -> Leeway:
    leeway = Leeway(is_begun, main_memory=room_for_offload(hardware))
    base = request.base
    if is_begun or base is None or run.take_over:
        return leeway
    if run.lora and asked.lora:
        lora: Lora | None = replace(run.lora, base=asked.lora.base, tables=asked.lora.tables)
    else:
        lora = with_tables_to_learn(replace(run, lora=Lora()), request.spec, base, request.corpus).lora
    return replace(leeway, lora=lora, stored=base.reader.stored_types(may_fetch=False))
