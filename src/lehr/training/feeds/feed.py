"""The seam between the loop and a phase's objective. This one feeds the data as it is."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from lehr.config.plan import PlannedPhase
from lehr.data.batch import Batch
from lehr.data.batches import Batches
from lehr.distributed.team import Team
from lehr.engine.engine import Engine
from lehr.errors import Refusal
from lehr.objectives.objective import Objective
from lehr.objectives.table import build_objective
from lehr.plugins import Plugins
from lehr.report.metrics import Metrics
from lehr.resolve.job import Job
from lehr.training.journal import Journal


class SharedRefusal(Refusal):
    """One that every rank raises in the same place, so that they can still save together."""


@dataclass(frozen=True)
class Launch:
    """What the feeds of all phases work with."""

    job: Job
    engine: Engine
    team: Team
    plugins: Plugins
    batches: Batches  # this rank's rows of the data
    journal: Journal


@dataclass(frozen=True)
class Fed:
    batch: Batch  # this rank's rows
    tokens: int  # of the whole step, for its throughput
    figures: Mapping[str, Any] = field(default_factory=dict)  # of the whole step, for its line of metrics
    count: int | None = None  # what divides the whole step's loss, if not the objective's count of its rows
    updates: int = 1  # of the weights, each on all of the rows
    skipped: str | None = None  # the reason why there is nothing to train on, on any rank


class Feed:
    """Every rank makes the same calls. It lasts while its phase is trained, and has no state to save."""

    def __init__(self, launch: Launch, phase: PlannedPhase) -> None:
        self.launch = launch
        self.phase = phase
        self.settings = launch.job.setup.objectives[phase.name]
        self.objective = self.build_objective()

    def build_objective(self) -> Objective:
        return build_objective(self.settings, self.launch.plugins)

    def begin(self, steps_done: int, should_stop: Callable[[], bool]) -> None:
        """Before the phase's first step or evaluation in this launch. It may raise `Abandoned`."""

    def fetch(self, number: int) -> Fed:
        """A `Refusal` saves the run and ends it."""
        batches = self.launch.batches
        return Fed(batches[number], batches.tokens(number))

    def begin_update(self, index: int, fed: Fed) -> None:
        """Before each of the step's updates."""

    def evaluate(self, should_stop: Callable[[], bool]) -> Metrics:
        """Figures named `eval_...`, which win over the run's others. It may raise `Abandoned`."""
        return {}

    def end(self) -> None:
        """After the phase's last step and evaluation, before its model is exported."""

    @property
    def evaluates(self) -> bool:
        return False
