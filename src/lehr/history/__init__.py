"""A run file beside what its run folder has trained: choices that stay, edits, and branches."""
