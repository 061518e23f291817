"""Training on many devices. Only this package needs torch.distributed, and `team` only once it is launched.

Each stage's model is built on the meta device and then changed from outside, in this order: adapters and
recomputation (`lehr.engine`), the tensor and context axes (`splitting`), and sharding (`placement`).
"""
