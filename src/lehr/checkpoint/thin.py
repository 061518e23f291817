"""Thin checkpoints: which parameters a run's checkpoints leave to its base."""

from collections.abc import Set
from dataclasses import replace

from lehr.config.frozen import frozen_types, stored_parameters
from lehr.config.run import Run
from lehr.config.trainable import trainable
from lehr.spec.model import ModelSpec


def unchanging(run: Run, spec: ModelSpec) -> frozenset[str]:
    """The base's parameters that the run freezes. What no run could train may change in other ways."""
    if not (run.model and run.model.pretrained):
        return frozenset()
    inherited = {name for name, part in spec.parameters().items() if part.is_trainable}
    return frozenset(inherited - trainable(run, spec).keys())


def left_to_base(run: Run, spec: ModelSpec) -> frozenset[str]:
    return frozenset() if run.checkpoint.self_contained else unchanging(run, spec)


def keys_of(names: Set[str], run: Run, spec: ModelSpec) -> Set[str]:
    """Those of the tensors that hold these parameters."""
    parameters = {name: part for name, part in spec.parameters().items() if name in names}
    return stored_parameters(parameters, frozen_types(run, spec)).keys()


def self_contained(run: Run) -> Run:
    return replace(run, checkpoint=replace(run.checkpoint, self_contained=True))
