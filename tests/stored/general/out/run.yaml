output: /tmp/stored/out
seed: 42
tokenizer:
  path: /tmp/stored/base
  add: []
model:
  base: /tmp/stored/base
  vocab_size: 257
  module: transformers
  module_options: {config: '{"architectures": ["CohereForCausalLM"], "attention_bias":
      false, "attention_dropout": 0.0, "bos_token_id": 256, "eos_token_id": 256, "head_dim":
      4, "hidden_act": "silu", "hidden_size": 8, "initializer_range": 0.02, "intermediate_size":
      8, "layer_norm_eps": 1e-05, "logit_scale": 0.25, "max_position_embeddings":
      64, "model_type": "cohere", "num_attention_heads": 2, "num_hidden_layers": 1,
      "num_key_value_heads": 1, "pad_token_id": 0, "rope_parameters": {"rope_theta":
      500000.0, "rope_type": "default"}, "tie_word_embeddings": true, "transformers_version":
      "5.27.1", "use_cache": true, "use_qk_norm": false}'}
init: {surplus_layers: refuse}
sources:
  data:
    path: [/tmp/stored/input.jsonl]
    field: text
    encoding: utf-8
    strip: false
    bad_records: refuse
    shuffle: true
    repeat: true
    fields: {}
    ignore_fields: []
    python: false
    predict_starts: true
    rules: 2
separators: eos
isolate_documents: false
chunk_length: 32
tokens_per_step: 64
optimizer:
  name: adamw
  weight_decay: 0.1
  clip: 1.0
  betas: [0.9, 0.95]
  eps: 1.0e-08
  multiples: {head: 1.0, hidden: 1.0, norm: 1.0}
  rules: []
freeze: []
freeze_hf: []
lr: {peak: 0.01, warmup: '1', decay: linear, decay_span: 70%, final: 0.0, start_at_zero: false,
  offset: 0, overlap: false}
phases:
- name: main
  steps: 6
  seq_len: 32
  mix: {data: 1.0}
  reset_optimizer: false
  round_epochs: up
skip_steps: []
guard: {skip_spikes: false, patience: 10}
eval:
  enabled: false
  sources: {}
  choices: {}
checkpoint: {every: 10min, keep: 3, background: true}
export: {dtype: fp32, shard_bytes: 5000000000}
report:
  tensorboard: true
  prompts: []
  sample_tokens: 32
device: cpu
precision: fp32
compile: false
micro_batch: 2
kernels: {}
deterministic: false
cache: /tmp/stored/cache
