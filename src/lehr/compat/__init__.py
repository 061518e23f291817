"""Other trainers' configs and files: hermes-train, nanotron and hyper_parallel."""
