"""A phase → its feed."""

from lehr.config.plan import PlannedPhase
from lehr.training.feeds.distillation import DistillationFeed
from lehr.training.feeds.feed import Feed, Launch

FEEDS: dict[str | None, type[Feed]] = {
    None: Feed,  # for a plugin's objective
    "next_token": Feed,
    "distill": DistillationFeed,
}


def open_feed(launch: Launch, phase: PlannedPhase) -> Feed:
    return FEEDS[launch.job.setup.methods[phase.name]](launch, phase)
