output: /tmp/reference-BrGT/out
seed: 42
tokenizer:
  path: bytes
  add: []
model: {vocab_size: 257, hidden_size: 8, layers: 1, heads: 2, kv_heads: 2, head_dim: 4,
  ffn_size: 8, qk_norm: false, rope_base: 10000.0, norm_eps: 1.0e-05, tie_embeddings: true}
init: {surplus_layers: refuse}
sources:
  data:
    path: [/tmp/reference-BrGT/input.jsonl]
    field: text
    encoding: utf-8
    strip: false
    bad_records: refuse
    shuffle: true
    repeat: true
    kind: pairs
    fields: {}
    ignore_fields: []
    python: false
    predict_starts: true
    rules: 2
separators: eos
isolate_documents: false
chat: {template: bare, loss: answers, overlong: truncate}
chunk_length: 48
optimizer:
  name: adamw
  weight_decay: 0.1
  clip: 1.0
  betas: [0.9, 0.95]
  eps: 1.0e-08
  multiples: {head: 1.0, norm: 1.0, hidden: 1.0}
  rules: []
freeze: []
freeze_hf: []
lr: {peak: 0.01, warmup: '1', decay: linear, decay_span: 100%, final: 0.0, start_at_zero: false,
  offset: 0, overlap: false}
phases:
- name: first
  steps: 1
  seq_len: 48
  tokens_per_step: 144
  mix: {data: 1.0}
  reset_optimizer: false
  samples_per_step: 3
  round_epochs: up
  objective: {name: simpo, beta: 2.0, label_smoothing: 0.0, sft_weight: 0.0, gamma: 0.5}
- name: second
  steps: 5
  seq_len: 48
  tokens_per_step: 144
  mix: {data: 1.0}
  reset_optimizer: false
  samples_per_step: 3
  round_epochs: up
  objective: {name: dpo, beta: 0.1, variant: sigmoid, label_smoothing: 0.0, sft_weight: 0.0}
skip_steps: []
guard: {skip_spikes: false, patience: 10, reward_timeout: 20s}
eval:
  enabled: false
  sources: {}
  choices: {}
  answers: {}
checkpoint: {every: 10min, keep: 1, background: true}
export: {dtype: fp32, shard_bytes: 5000000000}
report:
  tensorboard: false
  prompts: []
  sample_tokens: 0
device: cpu
precision: fp32
compile: false
micro_batch: 288 tokens
kernels: {}
deterministic: false
cache: /tmp/reference-BrGT/cache
