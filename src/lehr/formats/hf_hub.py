"""A folder, or a hub id as the folder of its downloaded files. No code is fetched.

An id may end in `@revision`: a branch, a tag or a commit.
"""

from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from lehr.checkpoint.seals import CARD
from lehr.data.tokenizer_folder import TEMPLATE_FILE, TEMPLATE_FOLDER
from lehr.errors import Refusal
from lehr.formats.heritage import LICENCE_FILES, PROCESSOR_FILES
from lehr.formats.peft import config as peft_config

SETTINGS = [
    "config.json",
    peft_config.CONFIG,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    TEMPLATE_FILE,
    f"{TEMPLATE_FOLDER}/*.jinja",
    CARD,
    *LICENCE_FILES,
    *PROCESSOR_FILES,
]
WEIGHTS = ["model*.safetensors", "model.safetensors.index.json", "weights.safetensors"]


def locate(reference: str, files: list[str]) -> Path:
    """`files` are patterns. Where the hub does not answer, what was downloaded earlier will do."""
    path = Path(reference)
    if path.exists():
        return path
    if path.is_absolute() or reference.startswith("."):
        raise Refusal(f"{reference} does not exist. Check the path.")
    name, _, revision = reference.partition("@")
    try:
        return _download(name, revision or "main", files)
    except Refusal:
        raise
    except Exception as error:  # the client has many, and they differ between its versions
        reason = str(error).strip().partition("\n")[0]
        raise Refusal(
            f"`{reference}` is no path here, and the Hugging Face hub did not give it ({reason}). "
            f"Check the name{', the revision' if revision else ''} and the network; "
            "a gated model needs `hf auth login`."
        ) from None


def pinned(reference: str, folder: Path) -> str:
    """A hub id with the commit that it was located at, which is the name of its folder in the cache."""
    return reference if Path(reference).exists() else f"{reference.partition('@')[0]}@{folder.name}"


def _download(name: str, revision: str, patterns: list[str]) -> Path:
    """File by file, as transformers does it. The first one settles the commit of the others."""
    from huggingface_hub import hf_hub_download, model_info
    from huggingface_hub.utils import tqdm

    class Silent(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})

    try:
        listed = [file.rfilename for file in model_info(name, revision=revision, timeout=30).siblings or ()]
    except Exception:
        if cached := _cached(name, revision, patterns):
            return cached
        raise
    wanted = [file for pattern in patterns for file in listed if _matches(file, pattern)]
    if not wanted:
        raise Refusal(f"`{name}` on the Hugging Face hub has no config.json, tokenizer.json or weights.")
    for file in wanted:
        progress_bar = None if file.endswith(".safetensors") else Silent
        path = hf_hub_download(name, file, revision=revision, tqdm_class=progress_bar)
        folder = Path(path).parents[file.count("/")]
        revision = folder.name
    return folder


def _matches(file: str, pattern: str) -> bool:
    return file.count("/") == pattern.count("/") and fnmatchcase(file, pattern)


def _cached(name: str, revision: str, patterns: list[str]) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    signs = ("config.json", "tokenizer.json", peft_config.CONFIG)
    files = (try_to_load_from_cache(name, file, revision=revision) for file in signs)
    folder = next((Path(file).parent for file in files if isinstance(file, str)), None)
    weights = [pattern for pattern in patterns if pattern in WEIGHTS]
    if (
        folder
        and weights
        and not any(any(folder.glob(pattern)) for pattern in (*weights, peft_config.WEIGHTS))
    ):
        return None
    return folder
