"""The YAML of hyper_parallel's LLMTrainer → a run file."""

from lehr.compat.hyper_parallel.config import SECTIONS, is_hyper_parallel, translate

__all__ = ["SECTIONS", "is_hyper_parallel", "translate"]
