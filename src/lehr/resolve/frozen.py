"""The types of the frozen weights, where a run with LoRA leaves them open.

They decide the result, so they are chosen once, when the run begins, and no later machine changes them.
"""

import logging
from dataclasses import replace

from lehr.config import ModelSpec, Plan, Run
from lehr.config.optimizer import Lora
from lehr.config.schema import filled
from lehr.formats.stored_types import StoredTypes
from lehr.hardware import Hardware
from lehr.history.past import Past
from lehr.planning import layouts
from lehr.resolve.execution import with_precision_and_compiler
from lehr.resolve.request import Request

log = logging.getLogger(__name__)


def fill_frozen_types(request: Request, hardware: Hardware, past: Past | None, may_fetch: bool) -> Request:
    run = request.run
    if not run.lora:
        return request
    if past:
        return replace(request, run=replace(run, lora=_as_begun(run.lora, past.record.run.lora)))
    stored = request.base.reader.stored_types(may_fetch) if request.base else StoredTypes()
    return replace(request, run=with_frozen_types(run, request.spec, stored, hardware))


def with_frozen_types(run: Run, spec: ModelSpec, stored: StoredTypes, hardware: Hardware) -> Run:
    """As they are stored, or else the most exact that fit. If none do, nothing is rounded in vain."""
    if not run.lora:
        return run
    choices = _choices(run.lora, stored)
    if len(choices) == 1:
        return replace(run, lora=choices[0])
    plan = Plan(run)
    runs = (with_precision_and_compiler(replace(run, lora=lora), spec, plan, hardware) for lora in choices)
    needs = {each.lora: layouts.options(each, spec, plan, hardware)[0].memory for each in runs}
    rooms = (layouts.TIGHT_MEMORY_SHARE * hardware.memory, hardware.memory)
    chosen = next((lora for room in rooms for lora in choices if needs[lora] <= room), choices[0])
    if chosen != choices[0]:
        log.warning(_notice(chosen, choices[0], needs[choices[0]], hardware))
    return replace(run, lora=chosen)


def _choices(lora: Lora, stored: StoredTypes) -> list[Lora]:
    """The most exact first."""
    exact = stored.kept_in(lora)
    if lora.base and lora.base != "nf4":
        return [exact]
    half = replace(
        exact,
        base="bf16" if exact.base == "fp32" else exact.base,
        tables=lora.tables or ("bf16" if exact.tables == "fp32" else exact.tables),
    )
    return list(dict.fromkeys([exact, half, replace(exact, base="nf4"), replace(half, base="nf4")]))


def _notice(chosen: Lora, exact: Lora, needed: int, hardware: Hardware) -> str:
    changes = []
    if chosen.base != exact.base:
        changes.append("matrices in NF4 (QLoRA)" if chosen.base == "nf4" else f"matrices in {chosen.base}")
    if chosen.tables != exact.tables:
        changes.append(f"embedding and head in {chosen.tables}")
    key = "base" if chosen.base != exact.base else "tables"
    return (
        f"The run holds its frozen {', and its '.join(changes)}. In {getattr(exact, key)} it would need "
        f"about {needed / 1e9:,.1f} GB of memory, and {hardware.name} has {hardware.memory / 1e9:,.1f}. "
        f"Set `lora.{key}` to choose."
    )


def _as_begun(lora: Lora, begun: Lora | None) -> Lora:
    """Types that are left open now stay, though to stop asking for NF4 is an edit.

    A run with no types on record has fp32, and to write that out is no edit either.
    """
    if begun is None:
        return lora
    if begun.base:
        return filled(lora, base=None if begun.base == "nf4" else begun.base, tables=begun.tables)
    return replace(
        lora,
        base=None if lora.base == "fp32" else lora.base,
        tables=None if lora.tables == "fp32" else lora.tables,
    )
