"""A model's weights by name, of which only the one in use need be in memory."""

from collections.abc import Collection, Iterator, Mapping

from torch import Tensor


class LazyWeights(Mapping[str, Tensor]):
    """A subclass makes a tensor in `__getitem__`. Asking for a name makes none."""

    _names: Collection[str]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
