"""Each kind of layer, described once and without torch: its parameters, FLOPs and activation bytes."""
