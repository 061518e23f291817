output: /tmp/stored-8bit/out
seed: 42
tokenizer:
  path: bytes
  add: []
model: {vocab_size: 257, hidden_size: 8, layers: 1, heads: 2, kv_heads: 2, head_dim: 4,
  ffn_size: 136, qk_norm: false, rope_base: 10000.0, norm_eps: 1.0e-05, tie_embeddings: true}
init: {surplus_layers: refuse}
sources:
  data:
    path: [/tmp/stored-8bit/input.jsonl]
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
  momentum: 0.95
  momentum_warmup: 200
  muon_scaling: aspect
  multiples: {head: 1.0, norm: 1.0, hidden: 1.0}
  rules:
  - {match: '*.mixer.*', name: muon}
  state: 8bit
freeze: []
freeze_hf: []
lr: {peak: 0.0057, warmup: '1', decay: linear, decay_span: 70%, final: 0.0, start_at_zero: false,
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
  tensorboard: false
  prompts: []
  sample_tokens: 32
device: cpu
precision: fp32
compile: false
micro_batch: 2
kernels: {}
deterministic: false
cache: /tmp/stored-8bit/cache
