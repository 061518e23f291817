"""What gives each phase its objective and its rows: the data as it is, or what a model makes of it."""
