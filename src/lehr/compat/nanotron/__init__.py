"""nanotron's YAML → a run file."""

from lehr.compat.nanotron.config import SECTIONS, is_nanotron, translate

__all__ = ["SECTIONS", "is_nanotron", "translate"]
