"""Installs lehr from this checkout and runs it: `python bootstrap.py demo`, `test`, or any lehr command.

It installs into the active virtual environment, or else into .venv, which sees a torch that is already
installed. A Linux machine with no torch and no GPU gets the CPU build, which is gigabytes smaller.
"""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
CPU_TORCH = "torch==2.13.0+cpu"
CPU_INDEX = "https://download.pytorch.org/whl/cpu"
IN_PARALLEL = ["-n", "auto", "--maxprocesses", "8", "--dist", "worksteal"]  # each worker takes a gigabyte


def succeeds(*command: object) -> bool:
    return subprocess.run(list(map(str, command)), capture_output=True).returncode == 0


def environment() -> Path:
    """The Python to install into."""
    if sys.prefix != sys.base_prefix:
        return Path(sys.executable)
    python = ROOT / ".venv" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not python.exists():
        has_torch = succeeds(sys.executable, "-c", "import torch")
        venv.create(ROOT / ".venv", system_site_packages=has_torch, with_pip=True)
    return python


def install_torch(python: Path) -> None:
    """Does nothing where the build that pip takes by itself is the right one."""
    if succeeds(python, "-c", "import importlib.metadata as m; m.version('torch')"):
        return
    if any(shutil.which(tool) and succeeds(tool) for tool in ("nvidia-smi", "rocm-smi")):
        if os.name == "nt" or not shutil.which("nvidia-smi"):
            print(
                "pip's own torch cannot use this GPU. See https://pytorch.org/get-started for one that can."
            )
    elif sys.platform == "linux":
        print("Installing the CPU build of torch", flush=True)
        pip = (python, "-m", "pip", "install")
        if not (succeeds(*pip, CPU_TORCH) or succeeds(*pip, "torch", "--index-url", CPU_INDEX)):
            print("The CPU build cannot be had here, so pip takes its usual, larger one.")


def main() -> int:
    if sys.version_info < (3, 11):  # noqa: UP036, this script is what an older Python meets first
        sys.exit("lehr needs Python 3.11 or later.")
    python, arguments = environment(), sys.argv[1:]
    testing = arguments[:1] == ["test"]
    install_torch(python)
    print(f"Installing lehr into {python.parent.parent}", flush=True)
    package = f"{ROOT}[test]" if testing else str(ROOT)
    if status := subprocess.call([python, "-m", "pip", "install", "--quiet", "--editable", package]):
        return status
    if testing:
        return subprocess.call([python, "-m", "pytest", *IN_PARALLEL, *arguments[1:]], cwd=ROOT)
    with subprocess.Popen([python, "-m", "lehr", *arguments]) as process:
        try:
            return process.wait()
        except KeyboardInterrupt:  # lehr has heard it too, and is saving
            return process.wait()


if __name__ == "__main__":
    sys.exit(main())
