"""PEFT's adapter folders. Start at `folder.py` for reading one, and at `export.py` for writing one."""
