"""32 answers at once on a CPU, beside transformers' `generate`: tokens a second, and each process's peak.

    python benchmarks/generation.py ALPACA.json              to 32 prompts
    python benchmarks/generation.py ALPACA.json --group 8    eight to each of 4 prompts, as GRPO asks
    python benchmarks/generation.py ALPACA.json --check      greedily in fp32, and counts the equal answers

Both sides get the same ids and draw the same number of tokens for every answer, as no token stops one.
Reading the prompts counts, and loading the model does not. The peer's settings are tried first and the
fastest is kept; `--peer` names one instead. Only so is it compiled, which takes minutes.
"""

import argparse
import json
from dataclasses import asdict, dataclass
from pathlib import Path

from harness import launch, scratch, spread

from lehr.data.chat import ChatEncoder, with_template
from lehr.hardware import detect
from lehr.saved import SavedModel

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ANSWERS = 32


@dataclass(frozen=True)
class Setting:
    """The peer's. lehr takes only `bf16`."""

    bf16: int
    attention: str = "sdpa"
    cache: str = "dynamic"
    compile: int = 0


@dataclass(frozen=True)
class Measured:
    tokens_per_second: float
    peak_bytes: int
    answers: list[list[int]]

    def __str__(self) -> str:
        return f"{self.tokens_per_second:,.0f} tokens/s, {self.peak_bytes / 1e6:,.0f} MB"


class Sides:
    def __init__(self, folder: Path, options: argparse.Namespace) -> None:
        self.options = options
        encoder = ChatEncoder(with_template(SavedModel.open(options.model).tokenizer(), "own"))
        records = json.loads(options.data.read_text(encoding="utf-8"))[: ANSWERS // options.group]
        chats = ([{"role": "user", "content": record["instruction"]}] for record in records)
        prompts = [encoder.prompt_ids(chat) for chat in chats]
        self.prompts = folder / "prompts.json"
        self.prompts.write_text(json.dumps(prompts))
        lengths = sorted(map(len, prompts))
        print(f"{len(prompts)} prompts of {lengths[0]} to {lengths[-1]} tokens, answers of {options.tokens}")

    def run(self, side: str, setting: Setting, temperature: float = 1.0) -> Measured:
        options = self.options
        work = {"group": options.group, "tokens": options.tokens, "temperature": temperature}
        flags = (f"--{name}={value}" for name, value in (asdict(setting) | work).items())
        done = launch("generation_side", side, options.model, self.prompts, *flags)
        result = json.loads(done.output.splitlines()[-1])
        assert [len(answer) for answer in result["answers"]] == [options.tokens] * ANSWERS
        return Measured(ANSWERS * options.tokens / result["seconds"], done.peak_bytes, result["answers"])

    def fastest_peer(self, has_bf16: bool) -> Setting:
        """In bf16 only where the CPU has it: emulated, it is many times slower than fp32."""
        ways = [(attention, cache) for attention in ("sdpa", "eager") for cache in ("dynamic", "static")]
        settings = [Setting(int(has_bf16), *way) for way in ways]
        speeds = {}
        for setting in dict.fromkeys([*settings, Setting(0)]):
            found = self.run("peer", setting)
            speeds[setting] = found.tokens_per_second
            print(f"peer {json.dumps(asdict(setting))}: {found}", flush=True)
        return max(speeds, key=speeds.__getitem__)


def compare(sides: Sides, ours: Setting, theirs: Setting, rounds: int) -> None:
    print(f"lehr in {'bf16' if ours.bf16 else 'fp32'}; peer {json.dumps(asdict(theirs))}")
    pairs = []
    for number in range(1, rounds + 1):
        pairs.append((sides.run("lehr", ours), sides.run("peer", theirs)))
        print(f"round {number}: lehr {pairs[-1][0]}; peer {pairs[-1][1]}", flush=True)
    for name, side in zip(("lehr", "peer"), zip(*pairs, strict=True), strict=True):
        megabytes = spread([one.peak_bytes / 1e6 for one in side], ",.0f")
        print(
            f"{name}: {spread([one.tokens_per_second for one in side], ',.0f')} tokens/s, peak {megabytes} MB"
        )
    print("speed ratio", spread([a.tokens_per_second / b.tokens_per_second for a, b in pairs]))
    print("memory ratio", spread([a.peak_bytes / b.peak_bytes for a, b in pairs]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--group", type=int, default=1, choices=(1, 2, 4, 8, 16, 32))
    parser.add_argument("--tokens", type=int, default=64, help="in each answer")
    parser.add_argument("--check", action="store_true")
    parser.add_argument("--peer", type=lambda text: Setting(**json.loads(text)), help="as it is printed")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if options.rounds < 1 or options.tokens < 1:
        parser.error("It takes at least one round and one token.")

    hardware = detect("cpu")
    print(hardware.name)
    with scratch() as folder:
        sides = Sides(Path(folder), options)
        if options.check:
            ours, theirs = (sides.run(side, Setting(0), temperature=0).answers for side in ("lehr", "peer"))
            print(f"{sum(a == b for a, b in zip(ours, theirs, strict=True))} of {ANSWERS} answers are equal")
        else:
            peer = options.peer or sides.fastest_peer(hardware.has_bf16)
            compare(sides, Setting(int(hardware.has_bf16)), peer, options.rounds)


if __name__ == "__main__":
    main()
