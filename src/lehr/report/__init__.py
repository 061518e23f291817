"""What people and their tools see of a run: metrics, progress and tables. None of it affects training."""
