"""The run folder and its checkpoints: safetensors and JSON, no pickle, whole or absent."""
