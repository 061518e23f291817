"""What is minimised: from a micro-batch and the head to a summed loss, its count and named metrics."""
