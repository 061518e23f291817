"""A reward for benchmarks/grpo.py that costs nothing, and that few answers to one prompt have in common."""


def vowels(prompt: str, answer: str, record: dict) -> float:
    return sum(letter in "aeiou" for letter in answer) / max(1, len(answer))
