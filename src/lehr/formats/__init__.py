"""Saved models and other programs' files, in and out. Each module translates, and none trains."""
