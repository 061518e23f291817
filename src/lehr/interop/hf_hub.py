"""A folder, or a hub id as the folder of its downloaded files. No code is fetched."""

from pathlib import Path

from lehr.errors import Refusal

SETTINGS = ["config.json", "generation_config.json", "tokenizer*.json", "special_tokens_map.json", "*.jinja"]
WEIGHTS = ["model*.safetensors", "model.safetensors.index.json", "weights.safetensors"]


def locate(reference: str, files: list[str]) -> Path:
    path = Path(reference)
    if path.exists():
        return path
    if path.is_absolute() or reference.startswith("."):
        raise Refusal(f"{reference} does not exist. Check the path.")
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(reference, allow_patterns=files))
    except Exception as error:  # the client has many, and they differ between its versions
        reason = str(error).strip().partition("\n")[0]
        raise Refusal(
            f"`{reference}` is no path here, and the Hugging Face hub did not give it ({reason}). "
            "Check the name and the network; a gated model needs `hf auth login`."
        ) from None
