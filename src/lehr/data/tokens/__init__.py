"""Ids that are tokenized already: other trainers' files, read in place, and those that need no file.

Opening costs the same however large a set is. A small one is checked whole then; of a large one, each part
is checked when it is read.
"""
