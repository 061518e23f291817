"""Expert parallelism: each rank has some of a layer's experts, and tokens travel to theirs and back.

No token is dropped, so the parts are as uneven as the router makes them, and may be empty. Every rank takes
part in every exchange all the same. An expert gets all its tokens in one place, so its gradient is whole.
"""

from typing import Any

import torch
from torch import Tensor, nn

from lehr.distributed.axes import Axis
from lehr.kernels.permute import permuted
from lehr.model.experts import Mixture


class SplitMixture(Mixture):
    """Its `experts` are this rank's along `axis`."""

    axis: Axis

    def dispatch(self, x: Tensor, counts: Tensor) -> Tensor:
        axis = self.axis
        if axis.size == 1:
            return super().dispatch(x, counts)
        leaving = counts.view(axis.size, -1)  # [rank, its expert]
        arriving = axis.exchange(leaving, split=0, join=0)
        sent, received = torch.stack([leaving.sum(1), arriving.sum(1)]).tolist()  # the host waits here
        rows = axis.deal(x, sent, received)

        # They come by rank, and the products take them by expert.
        experts = torch.arange(arriving.shape[1], device=x.device).repeat(axis.size)
        order = experts.repeat_interleave(arriving.flatten(), output_size=len(rows)).argsort(stable=True)
        inverse = order.argsort()
        outputs = super().dispatch(permuted(rows, order, inverse), arriving.sum(0))
        return axis.deal(permuted(outputs, inverse, order), received, sent)


class CompiledInParts(nn.Module):
    """Extends a block with a split mixture. A graph can hold neither the host's wait nor FSDP's hooks."""

    ffn: Mixture

    def compile(self, *arguments: Any, **keywords: Any) -> None:
        # Selective recomputation must take a graph as one operation, as it writes into its buffers again.
        options = {"wrap_inductor_compiled_regions": True}
        for part in (*self.children(), *self.ffn.children()):
            if part not in (self.ffn, self.ffn.experts) and list(part.parameters()):
                part.compile(*arguments, **keywords, options=options)
