"""How long `lehr --help` and a mistake in a run file take, as whole commands."""

from pathlib import Path

from harness import launch, scratch, spread

ROUNDS = 15


def main() -> None:
    with scratch() as folder:
        run = Path(folder) / "run.yaml"
        run.write_text("sources: {text: absent.txt}\n")
        commands = {
            "--help": (["--help"], 0),
            "an unknown key": (["train", run, "model.hiden_size=64"], 2),
            "a missing file": (["train", run], 2),
        }
        for name, (arguments, status) in commands.items():
            seconds = [launch("lehr", *arguments, expect=status).seconds for _ in range(ROUNDS)]
            print(f"{name}: {spread(seconds, '.3f')} s")


if __name__ == "__main__":
    main()
