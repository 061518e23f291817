"""Optimizers over fp32 weights, behind one step that a bad gradient cannot get through."""

from lehr.optim.optimizer import Optimizer, Verdict

__all__ = ["Optimizer", "Verdict"]
