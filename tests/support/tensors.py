"""Comparisons of tensors and of their gradients."""

import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode


def assert_same_tensors(left, right):
    assert left.keys() == right.keys()
    assert [name for name in left if not torch.equal(left[name], right[name])] == []


def assert_close_weights(found, expected):
    """By each tensor's norm: Adam magnifies the rounding of an entry whose gradient is near zero."""
    assert found.keys() == expected.keys()
    for name, weight in expected.items():
        assert (found[name] - weight).norm() <= 2e-4 * weight.norm(), name


def assert_twins(fast, plain, inputs, tolerance=2e-5):
    inputs = [tensor.requires_grad_() for tensor in inputs]
    outputs = fast(*inputs).float(), plain(*inputs)
    weights = torch.randn_like(outputs[1])
    results = [(output, *torch.autograd.grad(output, inputs, weights)) for output in outputs]
    for ours, theirs in zip(*results, strict=True):
        assert_close(ours, theirs, rtol=0, atol=tolerance * theirs.abs().max().item())


def assert_close_gradients(model, expected):
    """Rounding goes with the largest entry of a tensor: in fp32 it reaches about 1e-4 of that."""
    found = {name: weight.grad for name, weight in model.named_parameters()}
    assert found.keys() == expected.keys()
    for name, gradient in expected.items():
        assert (found[name] - gradient).abs().max() <= 3e-4 * gradient.abs().max(), name


class largest_tensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result
