"""hermes-train's model language, config, weights, recipe and output folder. Only `weights` needs torch."""
