"""All that lehr asks of transformers, which no other module imports.

transformers gets a config and tensors that lehr has read, and never a user's folder. So it finds no code,
pickle or adapter there to follow.
"""

import json
import logging
import os
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import constants as hub
from torch import Tensor, nn

from lehr.errors import Refusal
from lehr.spec.general import Config

INSTALL = 'Install it with `pip install "transformers>=5"`, or with the extra `lehr[transformers]`.'
OLDEST_MAJOR = 5
_HUB_KERNELS = "USE_HUB_KERNELS"
# They name code or files, or say how another program ran the model. None is followed, or handed on.
_NOT_FOLLOWED = (
    "auto_map",
    "custom_pipelines",
    "attn_implementation",
    "_attn_implementation",
    "_attn_implementation_internal",
    "experts_implementation",
    "_experts_implementation",
    "_experts_implementation_internal",
    "configuration_files",
    "transformers_weights",
    "fusion_config",
    "distributed_config",
    "gradient_checkpointing",
    "_name_or_path",
    "name_or_path",
    "dtype",
    "torch_dtype",
)
# While lehr runs a model. An export has its own again.
_WHILE_RUNNING = {
    "return_dict": True,
    "output_attentions": False,
    "output_hidden_states": False,
    "output_router_logits": False,
    "rescale_every": 0,  # RWKV would divide its weights in place for each evaluation
    "attention_type": "original_full",  # BigBird's sparse kind is not causal, and replaces itself as it runs
}

Model = Any  # a `PreTrainedModel`


def is_installed() -> bool:
    try:
        return int(metadata.version("transformers").partition(".")[0]) >= OLDEST_MAJOR
    except metadata.PackageNotFoundError:
        return False


@contextmanager
def contained() -> Iterator[None]:
    """Around each call of a model: transformers logs nothing, and fetches no kernel from the hub."""
    kernels = os.environ.get(_HUB_KERNELS)
    os.environ[_HUB_KERNELS] = "NO"
    try:
        with _silenced("transformers"):
            yield
    finally:
        if kernels is None:
            del os.environ[_HUB_KERNELS]
        else:
            os.environ[_HUB_KERNELS] = kernels


@contextmanager
def _silenced(name: str) -> Iterator[None]:
    logger = logging.getLogger(name)
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)


@contextmanager
def _offline() -> Iterator[None]:
    """Whatever `USE_HUB_KERNELS` says, importing GPT-Neo's module would fetch kernels and run them."""
    was_offline = hub.HF_HUB_OFFLINE
    hub.HF_HUB_OFFLINE = True
    try:
        with _silenced("kernels"):
            yield
    finally:
        hub.HF_HUB_OFFLINE = was_offline


@contextmanager
def _library() -> Iterator[Any]:
    """Contained, and also without the hub, warnings and progress bars."""
    try:
        import transformers
    except ImportError:
        raise Refusal(f"This model needs transformers. {INSTALL}") from None
    bars = transformers.utils.logging
    with contained(), _offline(), warnings.catch_warnings(action="ignore"), ExitStack() as stack:
        if bars.is_progress_bar_enabled():
            bars.disable_progress_bar()
            stack.callback(bars.enable_progress_bar)
        yield transformers


def version() -> str:
    return metadata.version("transformers")


def has_causal_model(model_type: str) -> bool:
    with _library() as transformers:
        configs = transformers.CONFIG_MAPPING
        return model_type in configs and configs[model_type] in transformers.MODEL_FOR_CAUSAL_LM_MAPPING


def holds_only_keys_and_values(cache: object) -> bool:
    """Of any other cache, some state may lie where `reorder_cache` does not reach."""
    from transformers import cache_utils

    plain = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)
    if type(cache) is not cache_utils.DynamicCache:
        return False
    layers: list[Any] = cache.layers
    return all(type(layer) in plain and layer.get_seq_length() for layer in layers)


def declared_keys(model_type: str) -> set[str]:
    """Those that its config has by itself. transformers keeps any other, and computes nothing by it."""
    with _library() as transformers:
        kind = transformers.CONFIG_MAPPING[model_type]
        return {*kind().to_dict(), *kind.attribute_map}


def cleaned(config: Config) -> Config:
    kept = ((key, value) for key, value in config.items() if key not in _NOT_FOLLOWED)
    return {key: cleaned(value) if isinstance(value, dict) else value for key, value in kept}


def text_settings(model: Model) -> Any:
    """The config of its language model."""
    return model.config.get_text_config(decoder=True)


def _parsed(transformers: Any, config: Config) -> Any:
    """By way of a file, as only that is read with all of transformers' allowances for older ones."""
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(cleaned(config)), encoding="utf-8")
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def text_config(config: Config) -> Config:
    """That of the text model alone, where transformers takes only that out of a multimodal one."""
    own = outline(config).config
    if own.model_type == config["model_type"] or not has_causal_model(own.model_type):
        return config
    inner = config.get("text_config")
    return inner | {"model_type": own.model_type} if inner else config


def outline(config: Config, changes: Config | None = None) -> Model:
    """Its parameters are on the meta device. Buffers have their values, as some are in no file.

    `changes` hold for those of its settings that it has.
    """
    with _library() as transformers, torch.device("cpu"), _parameters_on_meta():
        parsed = _parsed(transformers, config)
        text = parsed.get_text_config(decoder=True)
        for settings in (parsed, text):
            for key, value in (_WHILE_RUNNING | (changes or {})).items():
                if vars(settings).get(key) is not None:
                    setattr(settings, key, value)
        # transformers' faster attention leaves a cap out.
        attention = "eager" if getattr(text, "attn_logit_softcapping", None) else None
        model = transformers.AutoModelForCausalLM.from_config(
            parsed, dtype=torch.float32, attn_implementation=attention, trust_remote_code=False
        )
    return model.eval()


@contextmanager
def _parameters_on_meta() -> Iterator[None]:
    def on_meta(module: nn.Module, name: str, weight: nn.Parameter) -> nn.Parameter:
        return weight if weight.is_meta else nn.Parameter(weight.to("meta"), weight.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(on_meta):  # type: ignore[arg-type]
        yield


class _Unread(Tensor):
    """Stays on the meta device, wherever transformers would put it."""

    def to(self, *targets: Any, **options: Any) -> Tensor:
        types = (x for x in (*targets, *options.values()) if isinstance(x, torch.dtype))
        return torch.empty(self.shape, dtype=next(types, self.dtype), device="meta")


def loaded(config: Config, tensors: dict[str, Tensor], dtype: torch.dtype) -> tuple[Model, dict[str, Any]]:
    """transformers renames, fuses and ties them, and copies no other. With its report of what did not fit.

    Those on the meta device stay there.
    """
    empty = outline(config)
    with _library():
        return type(empty).from_pretrained(
            None,
            config=empty.config,
            state_dict={key: x.as_subclass(_Unread) if x.is_meta else x for key, x in tensors.items()},
            dtype=dtype,
            use_kernels=False,
            ignore_mismatched_sizes=True,  # so that they are in the report
            output_loading_info=True,
        )


def published(model: Model, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Whole layers of its weights, as `save_pretrained` would write them."""
    with _library():
        from transformers.core_model_loading import revert_weight_conversion

        left_out = model._keys_to_ignore_on_save or ()
        return revert_weight_conversion(
            model, {name: x for name, x in weights.items() if name not in left_out}
        )
