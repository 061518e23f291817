"""Files of `torch.save`, read without running any code that they hold."""

import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch

from lehr.errors import Refusal
from lehr.files import explaining_map


def load_plain(path: Path) -> Any:
    """Tensors stay on disk until they are read."""
    try:
        with warnings.catch_warnings(action="ignore"), explaining_map(path):
            return torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Refusal:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        if asked := re.search(r"GLOBAL ([\w.]+)", str(error)):
            raise Refusal(
                f"{path} holds `{asked[1]:.80}`, and lehr unpickles no code. "
                "Save it again with only lists, dicts, numbers and tensors."
            ) from None
        reason: str | None = "it is truncated or damaged"
        if isinstance(error, OSError) and error.filename:
            reason = error.strerror
        raise Refusal(f"Cannot read {path} as a file of torch.save: {reason}. Copy it again.") from None
