"""nanotron's YAML → a run file."""

from lehr.interop.nanotron.config import SECTIONS, is_nanotron, translate

__all__ = ["SECTIONS", "is_nanotron", "translate"]
