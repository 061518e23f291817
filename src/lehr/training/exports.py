"""The models that a run leaves behind, and the check that the last one is what was trained."""

import logging
import socket
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from lehr.config import ModelSpec
from lehr.distributed.team import Team
from lehr.engine.engine import Engine
from lehr.errors import Failure, Refusal
from lehr.formats import hf_weights
from lehr.formats.hf_config import mismatch
from lehr.formats.model_card import model_card
from lehr.formats.run_folder import packing_of
from lehr.formats.writers import Writers
from lehr.generation import Sampling, generate
from lehr.hardware import detect
from lehr.model.lora import MergedWeights
from lehr.resolve.job import Job
from lehr.saved import SavedModel
from lehr.values import decided

log = logging.getLogger(__name__)


def export(job: Job, engine: Engine, team: Team, step: int, path: Path, check: bool = False) -> None:
    """Every rank calls it, and writes and checks a share of the weights."""
    engine.check_model()
    placement = engine.placement
    writers = Writers(team, _writing_nodes(job, placement.device, team), placement.serve_weights)
    weights = MergedWeights(job.spec, job.run.lora, placement.whole_weights())
    card = None
    if team.is_first:
        card = model_card(job.record, job.plan, job.spec, step, not mismatch(job.spec), job.folder.metrics)
    hf_weights.export(
        path,
        job.spec,
        weights,
        job.corpus.tokenizer,
        job.record.context_length(step),
        packing_of(job.run),
        dtype=job.run.export.dtype,
        shard_bytes=job.run.export.shard_bytes,
        card=card,
        heritage=job.record.heritage,
        writers=writers,
    )
    writers.meet()  # it is whole
    if check:
        parameters = job.spec.parameters()
        names = writers.own(parameters, lambda name: parameters[name].size)
        saved = _read_back(job, path, weights, names, team.is_first) if names else None
        writers.meet()
        if saved and team.is_first:
            sample = _sample(job, engine, saved)
            log.info(f"The export reads back whole, with a context of {saved.context_length:,}.{sample}")


def _writing_nodes(job: Job, device: torch.device, team: Team) -> list[list[int]]:
    """The ranks on each. The first rank writes alone where another might not come to the same bits.

    A user's code may let replicas drift apart, and another kind of machine may round a merged adapter or an
    update otherwise.
    """
    if team.size == 1 or (job.setup.has_user_code and job.run.mesh.replicate > 1):
        return [[0]]
    machine = (detect(str(device)).name, torch.backends.cpu.get_cpu_capability(), torch.get_num_threads())
    if len(set(team.all_gather(machine))) > 1:
        return [[0]]
    nodes = defaultdict(list)
    # Containers on one host may have its name, and mounts of their own.
    for rank, node in enumerate(team.all_gather((socket.gethostname(), team.rank - team.local_rank))):
        nodes[node].append(rank)
    return list(nodes.values())


def _read_back(
    job: Job, path: Path, weights: Mapping[str, Tensor], names: Sequence[str], with_tokenizer: bool
) -> SavedModel:
    """As a stranger's model. Of the weights, it compares those that are named."""
    context_length = job.spec.position_table or job.record.context_length(job.plan.steps)
    try:
        saved = SavedModel.open(str(path), job.run.plugins)
        tokenizer = job.corpus.tokenizer if with_tokenizer else None
        agrees = {
            "architecture or tying": _as_scored(saved.spec) == _as_scored(job.spec),
            "context length": saved.context_length == context_length,
            "tokenizer": not tokenizer or saved.tokenizer().fingerprint == tokenizer.fingerprint,
            "weights": hf_weights.holds_exactly(
                saved.reader.weights(), weights, names, job.spec, decided(job.run.export.dtype)
            ),
        }
    except Refusal as refusal:
        raise Failure(f"The export in {path} does not read back: {refusal}") from None
    if wrong := [name for name, same in agrees.items() if not same]:
        raise Failure(f"The export in {path} has the wrong {wrong[0]}. Run the command again to rewrite it.")
    return saved


def _as_scored(spec: ModelSpec) -> ModelSpec:
    """Without what acts only in training, which an export may lose."""
    spec = spec.without_dropout()
    if not spec.mixtures:
        return spec
    blocks = spec.blocks
    for layer, mixture in spec.mixtures.items():
        blocks[layer] = replace(blocks[layer], ffn=replace(mixture, balance_rate=0.0, balance_weight=0.0))
    return spec.with_blocks(blocks)


def _sample(job: Job, engine: Engine, saved: SavedModel) -> str:
    if not job.corpus.tokenizer or job.run.has_samples or job.hardware.count > 1:
        return ""
    with suppress(Refusal), engine.scorer.uncompiled():  # finite weights may still overflow
        text = "".join(generate(engine.model, saved.tokenizer(), "", Sampling(max_tokens=16, temperature=0)))
        return f" It writes: {text!r}"
    return ""
