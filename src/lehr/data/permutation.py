"""A seeded shuffle of any size that needs no table: a Feistel network, walked until it lands in range."""

import hashlib

ROUNDS = 8
_MASK = 2**64 - 1


class Permutation:
    def __init__(self, size: int, *seed: int) -> None:
        self.size = size
        self._half_bits = max(3, ((size - 1).bit_length() + 1) // 2)  # narrower halves mix poorly
        keys = hashlib.blake2b(repr(seed).encode(), digest_size=8 * ROUNDS).digest()
        self._keys = [int.from_bytes(keys[start : start + 8]) for start in range(0, len(keys), 8)]

    def __getitem__(self, index: int) -> int:
        if not 0 <= index < self.size:
            raise IndexError(index)
        bits = self._half_bits
        mask = (1 << self._half_bits) - 1
        while True:
            left = index >> bits
            right = index & mask
            for key in self._keys:
                mixed = (right + key) * 0x9E3779B97F4A7C15 & _MASK
                mixed = (mixed ^ mixed >> 32) * 0xBF58476D1CE4E5B9 & _MASK
                left ^= mixed >> 64 - bits
                left, right = right, left
            index = left << bits | right
            if index < self.size:
                return index
