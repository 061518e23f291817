"""The model, as single-device PyTorch built from a `ModelSpec`. It knows nothing of meshes or optimizers."""

from lehr.model.initialise import initialise
from lehr.model.network import Cache
from lehr.model.sequence import SequenceInfo as Layout
from lehr.model.transformer import Transformer

__all__ = ["Cache", "Layout", "Transformer", "initialise"]
