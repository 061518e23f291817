"""The model with which a phase began, which its KL term holds it near.

The tensors that training changes are written whole into the run folder, as no checkpoint of that step need
last. For a pass they take the places of the live ones, so the frozen weights are held only once.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from lehr.checkpoint.shards import write_in_turn
from lehr.config.plan import PlannedPhase
from lehr.data.batch import Batch
from lehr.engine.stage import Rows, Stage
from lehr.errors import Failure
from lehr.files import writing_folder
from lehr.history.edits import name_before_edits
from lehr.model.network import Network
from lehr.objectives.head import Head, HeadKernels
from lehr.objectives.policy_gradient import Policy
from lehr.training.feeds.feed import Launch
from lehr.training.policy import sampling_model
from lehr.values import micro_batch_rows

WEIGHTS = "model.safetensors"


class StartingModel:
    def __init__(self, launch: Launch, phase: PlannedPhase, steps_done: int) -> None:
        self._launch = launch
        name = name_before_edits(phase.name)
        kept = launch.job.folder.sealed_starting_model(name, WEIGHTS)
        is_new = name == phase.name or not launch.team.run_on_first(kept.path.exists)
        if steps_done == phase.steps_before and is_new:
            with sampling_model(launch.engine) as model:
                if launch.team.is_first:
                    weights = self._changing(model)
                    with kept.sealing(), writing_folder(kept.path) as folder:
                        write_in_turn(folder / WEIGHTS, weights, weights.__getitem__)
        if damage := launch.team.run_on_first(kept.damage):
            raise Failure(
                f"The KL term needs {kept.path}, and there {damage}. Restore it, or train the phase again "
                "with another `output`."
            )
        self._weights = load_file(kept.path / WEIGHTS)

    def log_probabilities(self, batch: Batch, temperature: float) -> np.ndarray:
        """Of the targets in this rank's rows."""
        engine = self._launch.engine

        def finish(hidden: Tensor, head: Head, rows: Rows) -> Tensor:
            return Policy.of(head, hidden, temperature).log_probabilities(rows.labels)

        size = micro_batch_rows(engine.execution.micro_batch, batch.labels.shape[1])
        with sampling_model(engine) as model, _in_place_of(self._changing(model), self._weights):
            stage = Stage(model, HeadKernels.of(engine.device.type, engine.execution.dtype))
            parts = [stage(None, rows, finish) for rows in Rows.of(batch, engine.device).split(size)]
        return torch.cat(parts).cpu().numpy()

    def _changing(self, model: Network) -> dict[str, Tensor]:
        setup = self._launch.job.setup
        untrainable = {name for name, part in setup.parameters.items() if not part.is_trainable}
        return {name: x for name, x in model.weights().items() if name in setup.groups or name in untrainable}


@contextmanager
def _in_place_of(live: Mapping[str, Tensor], others: Mapping[str, Tensor]) -> Iterator[None]:
    own = {name: weight.data for name, weight in live.items()}
    try:
        for name, weight in live.items():
            weight.data = others[name].to(weight.device)
        yield
    finally:
        for name, weight in live.items():
            weight.data = own[name]
