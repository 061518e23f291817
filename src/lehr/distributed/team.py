"""The processes of a launch, and what their hosts tell each other. This is the team of one.

Every process of a team makes the same calls in the same order. The first one decides, prints and writes.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING, TypeVar

from lehr.aliases import TEAM_METHODS
from lehr.config.mesh import Parallel
from lehr.errors import Refusal

if TYPE_CHECKING:
    from torch import Tensor, dtype

T = TypeVar("T")


class Team:
    rank = local_rank = 0
    size = local_size = 1  # in all, and on this node

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def run_on_first(self, work: Callable[[], T]) -> T:
        """The first process does the work, however long it takes. All get its result or its refusal."""
        return work()

    @contextmanager
    def entered_by_first(self, context: Callable[[], AbstractContextManager[object]]) -> Iterator[None]:
        """The first process makes, enters and leaves it, each time as in `run_on_first`."""
        with ExitStack() as stack:
            self.run_on_first(lambda: stack.enter_context(context()))
            yield
            self.run_on_first(stack.close)

    def share_out(self, works: Sequence[Callable[[], T]]) -> list[T]:
        """Only the first calls this, within `run_on_first`. Each process does the work at its rank."""
        return [works[0]()]

    def broadcast(self, value: T) -> T:
        """The first process's."""
        return value

    def all_gather(self, value: T) -> list[T]:
        """Every process's, once all have come here."""
        return [value]

    def all_reduce_sum(self, count: int) -> int:
        return count

    def all_reduce_max(self, count: int) -> int:
        return count

    def exchange(self, sent: Mapping[int, "Tensor"], into: Mapping[int, "Tensor"]) -> None:
        """Both by rank, and on any device. Each tensor of `into` gets what that process has for this one."""
        if self.rank in into:
            into[self.rank].copy_(sent[self.rank])

    def send(self, tensor: "Tensor") -> None:
        """To the first process."""
        raise NotImplementedError

    def receive(self, shape: tuple[int, ...], rank: int, kind: "dtype | None" = None) -> "Tensor":
        raise NotImplementedError

    def for_thread(self) -> "Team":
        """The same processes, for another thread of each."""
        return self

    def watch(self, limits: Parallel | None = None, on_abort: Callable[[bool], None] | None = None) -> None:
        """From now on, a failed or lost process ends this one. `on_abort` learns first if it was a stop."""

    def stop_watching(self) -> None:
        """Ends the watch, once all have come here."""

    def reporting(self) -> AbstractContextManager[None]:
        """An error in here ends all processes. Only the first error goes on to be shown."""
        return nullcontext()

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> object:
            return object.__getattribute__(self, TEAM_METHODS.get(name, name))


def launched_processes() -> int:
    """As torchrun or another launcher tells it."""
    size = os.environ.get("WORLD_SIZE", "1")
    if not size.isdecimal():
        raise Refusal(f"WORLD_SIZE is `{size}`, which is no number of processes. Unset it.")
    return int(size)


def join_team() -> Team:
    if launched_processes() <= 1:
        return Team()
    require_distributed()
    from lehr.distributed.processes import joined

    return joined()


def require_distributed() -> None:
    import torch.distributed as dist

    if not dist.is_available() or not dist.is_gloo_available():
        raise Refusal(
            "This torch was built without torch.distributed. Train with `--nproc 1`, or install another."
        )
