"""Fused CPU kernels in C++, which the machine's compiler builds in seconds. Each has a twin in torch."""
