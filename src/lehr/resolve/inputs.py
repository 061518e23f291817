"""What a run is resolved for and with, besides its run file."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from lehr.config import Run
from lehr.config.schema import locate
from lehr.distributed.team import Team
from lehr.errors import Refusal

# To train, everything must be there. To read, the data must. To plan, estimates do.
Purpose = Literal["train", "read", "plan"]


@dataclass(frozen=True)
class Devices:
    count: int | None = None  # by default as many as the run's `parallel` names
    per_node: int | None = None
    name: str | None = None  # of a kind of GPU, in place of this machine's devices


ONE_DEVICE = Devices(1)


@dataclass(frozen=True)
class Inputs:
    purpose: Purpose
    devices: Devices = ONE_DEVICE
    sources: Mapping[str, Any] = field(default_factory=dict)  # a program's own data, by name
    team: Team | None = None  # whose other processes wait for this one, and help to check a checkpoint

    def tolerate(self, lacks: Iterable[Refusal], run: Run) -> list[str]:
        """What this machine lacks, as warnings. To train, the first of it is refused."""
        warnings = []
        for lack in lacks:
            if self.purpose == "train":
                raise lack
            warnings.append(str(locate(lack, run.document)))
        return warnings
