"""A feed-forward layer with the square of a ReLU and no gate (So et al., 2021)."""

from torch import Tensor, nn


class SquaredRelu(nn.Module):
    def __init__(self, hidden_size: int, ffn_size: int) -> None:
        super().__init__()
        self.up = nn.Linear(hidden_size, ffn_size, bias=False)
        self.down = nn.Linear(ffn_size, hidden_size, bias=False)
        nn.init.zeros_(self.down.weight)  # so that its block starts as the identity

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.up(x).relu().square())
