"""Training on many devices. Only this package needs torch.distributed.

A model is built on the meta device and then changed from outside, in this order: cut along the tensor and
context axes (`splitting`), dealt out in stages (`stage`), recomputed, and sharded (`engine`).
"""
