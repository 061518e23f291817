"""Fast paths. Each stands beside a slow, obvious twin that it is tested against."""
