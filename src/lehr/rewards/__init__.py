"""From a task and an answer to a number. `open_reward` in `reward.py` is the way in.

Nothing is imported here, as `worker.py` starts a process that should be ready at once.
"""
