"""The model, as single-device PyTorch built from a `ModelSpec`. It knows nothing of meshes or optimizers."""

from lehr.model.initialise import initialise
from lehr.model.layout import Layout
from lehr.model.transformer import Cache, Transformer

__all__ = ["Cache", "Layout", "Transformer", "initialise"]
