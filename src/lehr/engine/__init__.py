"""One step over a list of stages, on one device or on a rank of many. Lanes and pipelines only schedule."""
