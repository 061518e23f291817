"""A folder, or a hub id as the folder of its downloaded files. No code is fetched."""

from pathlib import Path
from typing import Any

from lehr.errors import Refusal

SETTINGS = ["config.json", "generation_config.json", "tokenizer*.json", "special_tokens_map.json", "*.jinja"]
WEIGHTS = ["model*.safetensors", "model.safetensors.index.json", "weights.safetensors", "README.md"]


def locate(reference: str, files: list[str]) -> Path:
    path = Path(reference)
    if path.exists():
        return path
    if path.is_absolute() or reference.startswith("."):
        raise Refusal(f"{reference} does not exist. Check the path.")
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm

    class Silent(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})

    progress_bar = Silent if files == SETTINGS else None
    try:
        return Path(snapshot_download(reference, allow_patterns=files, tqdm_class=progress_bar))
    except Exception as error:  # the client has many, and they differ between its versions
        reason = str(error).strip().partition("\n")[0]
        raise Refusal(
            f"`{reference}` is no path here, and the Hugging Face hub did not give it ({reason}). "
            "Check the name and the network; a gated model needs `hf auth login`."
        ) from None
