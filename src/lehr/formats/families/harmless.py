"""The keys that a config.json of any family may have without a bearing on its logits."""

import re

from lehr.data.tokenizer_folder import GENERATION_KEYS

LICENCE_KEYS = ("license", "license_name", "license_link")
_DESCRIBING = """
    model_type architectures auto_map custom_pipelines dtype torch_dtype name_or_path model_name lehr
    transformers.js_config is_llama_config max_position_embeddings max_sequence_length max_seq_len
    model_max_length max_seq_length seq_length prefix task_specific_params
    author organization created_date description language tags pipeline_tag library_name base_model
    base_model_name_or_path tokenizer_class tokenizer_name padding_side chat_template
"""
# How transformers, or another trainer, would build, train or run it.
_RUNNING = """
    initializer_range use_cache output_past cache_implementation attn_implementation use_flash_attention_2
    use_flash_attn gradient_checkpointing pretraining_tp chunk_size_feed_forward return_dict output_attentions
    output_hidden_states torchscript use_bfloat16 tf_legacy_loss loss_type is_decoder tie_encoder_decoder
    keys_to_ignore_at_inference num_logits_to_keep use_flash_attention flash_attn use_liger_kernel
    use_memory_efficient_attention initializer_factor make_vocab_size_divisible_by pad_vocab_size_multiple
    experts_implementation
"""
_OF_OTHER_HEADS = "id2label label2id num_labels problem_type finetuning_task classifier_dropout"

_KEYS = GENERATION_KEYS.union(LICENCE_KEYS, *map(str.split, (_DESCRIBING, _RUNNING, _OF_OTHER_HEADS)))
_PATTERN = re.compile(r"^_|^unsloth|_token_(ids?|index)$|^(bos|eos|pad|unk)_token$|_version$")


def is_harmless(key: str) -> bool:
    return key in _KEYS or _PATTERN.search(key) is not None
