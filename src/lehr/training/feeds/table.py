"""A phase → its feed."""

from lehr.config.plan import PlannedPhase
from lehr.objectives.table import PREFERENCES
from lehr.training.feeds.distillation import DistillationFeed
from lehr.training.feeds.feed import Feed, Launch
from lehr.training.feeds.grpo import GrpoFeed
from lehr.training.feeds.preferences import PreferenceFeed

FEEDS: dict[str | None, type[Feed]] = {
    None: Feed,  # for a plugin's objective
    "next_token": Feed,
    **dict.fromkeys(PREFERENCES, PreferenceFeed),
    "distill": DistillationFeed,
    "grpo": GrpoFeed,
}


def open_feed(launch: Launch, phase: PlannedPhase) -> Feed:
    return FEEDS[launch.job.setup.methods[phase.name]](launch, phase)
