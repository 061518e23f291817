"""What the user named (a run file, presets, hub ids, `auto`) → one complete run."""
