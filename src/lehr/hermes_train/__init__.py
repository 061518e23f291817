"""`lehr hermes train`."""

from lehr.hermes_train.command import train

__all__ = ["train"]
