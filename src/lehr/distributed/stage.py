"""The layers that one device runs in a row. Without a pipeline, the one stage is the whole model."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from torch import Tensor, nn
from torch.profiler import record_function

from lehr.distributed.splitting import Split
from lehr.engine.scorer import Rows
from lehr.model import Transformer
from lehr.values import IGNORED

# (hidden states, labels, the head's weight, its bias) → losses.
Head = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]


class Work:
    """The passes of a step, which every stage takes in this order."""

    def __init__(
        self, passes: list[Rows], head: Head, precision: Callable[[], AbstractContextManager]
    ) -> None:
        self.passes, self.head, self.precision = passes, head, precision
        self.left_for: dict[int, Iterator[Rows]] = defaultdict(lambda: iter(passes))


class Stage(nn.Module):
    """Its parameters are the model's, under the same names."""

    def __init__(self, model: Transformer, index: int, layers: range, split: Split) -> None:
        super().__init__()
        self.index, self.is_first, self.is_last = index, index == 0, layers.stop == model.spec.layers
        self._layouts, self._embed, self._split = model.layouts, model.embed, split
        self.embedding = model.embedding if self.is_first or (self.is_last and not model.head) else None
        self.position_table = model.position_table if self.is_first else None
        self.blocks = nn.ModuleDict({str(layer): model.blocks[layer] for layer in layers})
        if self.is_last:
            self.norm, self.head, self.head_bias = model.norm, model.head, model.head_bias

    def forward(self, x: Tensor, work: Work) -> Tensor:
        """The first stage makes x itself. The last ends in the loss, while FSDP has the head at hand."""
        split, rows = self._split, next(work.left_for[self.index])
        with record_function("lehr.forward"), work.precision():
            layouts = self._layouts(rows.ids, rows.starts, rows.keys)
            if self.is_first:
                positions = split.both.own(split.padded(layouts[0].positions))
                x = self._embed(split.context.own(split.padded(rows.ids)), positions, rows.keys)
            for layer, block in self.blocks.items():
                x = block(x, layouts[int(layer)])
            if not self.is_last:
                return x.contiguous()
            hidden = split.gather(self.norm(x))
        table, labels = self.head or self.embedding, split.context.own(split.padded(rows.labels, IGNORED))
        assert table
        with record_function("lehr.head"):
            return work.head(hidden, labels, table.weight, self.head_bias)
