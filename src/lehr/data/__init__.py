"""Files → records → tokens in a store → the batch of step N. All of it is NumPy; none of it is torch."""
