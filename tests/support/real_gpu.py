"""Checks that need a CUDA device."""

import torch


def assert_step_never_waits(trainer):
    batches = trainer.job.corpus.batches(trainer.run, trainer.plan)
    trainer.engine.step(batches[1], 1e-3).read()
    torch.cuda.set_sync_debug_mode("error")
    try:
        queued = trainer.engine.step(batches[2], 1e-3)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert queued.read().accepted
