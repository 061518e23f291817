"""Random numbers that follow from a name, such as a seed with a parameter or a step, and not from order."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch

CPU = torch.device("cpu")


def seed_of(name: str) -> int:
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=7).digest())


@contextmanager
def seeded(name: str, device: torch.device = CPU) -> Iterator[None]:
    """For a user's code, which draws from torch's global generators. They are as before afterwards."""
    others = [] if device.type == "cpu" else [device.index or 0]
    with torch.random.fork_rng(others, device_type=device.type):
        torch.default_generator.manual_seed(seed_of(name))
        if others:
            torch.get_device_module(device).manual_seed(seed_of(name))
        yield
