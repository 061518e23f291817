"""Runs a plain model on hardware, from outside: device, precision, micro-batches and compilation."""
