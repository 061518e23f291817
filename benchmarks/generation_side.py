"""One side of benchmarks/generation.py, in a process of its own. It prints a line of JSON."""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path

import torch

Generate = Callable[[int], list[list[int]]]  # from the number of tokens, each answer's ids


def lehr_side(options: argparse.Namespace, prompts: list[list[int]]) -> Generate:
    """As in a run: the weights are in fp32, and each call casts them and lays them out anew."""
    from lehr.generation import Sampling, generate_batch
    from lehr.saved import SavedModel

    model = SavedModel.open(options.model).load("cpu")

    def generate(tokens: int) -> list[list[int]]:
        with torch.autocast("cpu", torch.bfloat16, enabled=bool(options.bf16)):
            groups = generate_batch(
                model,
                prompts,
                Sampling(tokens, options.temperature),
                group=options.group,
                stop_ids=(),
                vocab_size=model.spec.vocab_size,
            )
        return [answer.ids for group in groups for answer in group]

    return generate


def peer_side(options: argparse.Namespace, prompts: list[list[int]]) -> Generate:
    """Its weights are in the type that it computes in."""
    from transformers import AutoModelForCausalLM

    dtype = torch.bfloat16 if options.bf16 else torch.float32
    model = AutoModelForCausalLM.from_pretrained(
        options.model, dtype=dtype, attn_implementation=options.attention
    )
    model.generation_config.eos_token_id = None
    if options.cache == "static":
        model.generation_config.max_cache_len = max(map(len, prompts)) + options.tokens  # so one graph serves
    if options.compile:
        from transformers import CompileConfig

        model.generation_config.compile_config = CompileConfig(mode="default")
        model.generation_config.compile_config._compile_all_devices = True
    rows = [prompt for prompt in prompts for _ in range(options.group)]
    width = max(map(len, rows))
    ids = torch.tensor([[0] * (width - len(row)) + row for row in rows])
    mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows])
    drawing = (
        {"do_sample": True, "temperature": options.temperature, "top_k": 0} if options.temperature else {}
    )

    @torch.inference_mode(not options.compile)
    def generate(tokens: int) -> list[list[int]]:
        settings = {"max_new_tokens": tokens, "cache_implementation": options.cache, "pad_token_id": 0}
        return model.generate(ids, attention_mask=mask, **settings, **drawing)[:, width:].tolist()

    return generate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("side", choices=("lehr", "peer"))
    parser.add_argument("model")
    parser.add_argument("prompts", type=Path)
    for name in ("group", "tokens", "bf16", "compile"):
        parser.add_argument(f"--{name}", type=int)
    parser.add_argument("--temperature", type=float)
    parser.add_argument("--attention")
    parser.add_argument("--cache")
    options = parser.parse_args()
    side = lehr_side if options.side == "lehr" else peer_side
    generate = side(options, json.loads(options.prompts.read_text()))
    generate(3)  # builds kernels and graphs
    started = time.perf_counter()
    answers = generate(options.tokens)
    print(json.dumps({"seconds": time.perf_counter() - started, "answers": answers}))


if __name__ == "__main__":
    main()
