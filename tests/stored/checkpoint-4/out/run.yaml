output: /tmp/stored-4/out
seed: 42
tokenizer:
  path: /tmp/stored-4/base
  add: []
model: {base: /tmp/stored-4/base, vocab_size: 259, hidden_size: 8, layers: 1, heads: 2,
  kv_heads: 2, head_dim: 4, ffn_size: 8, qk_norm: false, rope_base: 10000.0, norm_eps: 1.0e-05,
  tie_embeddings: true}
init: {surplus_layers: refuse}
sources:
  data:
    path: [/tmp/stored-4/input.jsonl]
    field: text
    encoding: utf-8
    strip: false
    bad_records: refuse
    shuffle: true
    repeat: true
    kind: samples
    fields: {}
    ignore_fields: []
    python: false
    predict_starts: true
    rules: 2
separators: eos
isolate_documents: false
chat: {template: chatml, loss: answers, overlong: truncate}
chunk_length: 64
optimizer:
  name: adamw
  weight_decay: 0.0
  clip: 1.0
  betas: [0.9, 0.95]
  eps: 1.0e-08
  multiples: {head: 1.0, norm: 1.0, hidden: 1.0, adapter: 1.0}
  rules: []
freeze: []
freeze_hf: []
lora:
  rank: 2
  alpha: 4.0
  targets: []
  train: []
  base: nf4
  tables: bf16
lr: {peak: 0.02, warmup: '1', decay: linear, decay_span: 100%, final: 0.0, start_at_zero: false,
  offset: 0, overlap: false}
phases:
- name: main
  steps: 6
  seq_len: 64
  tokens_per_step: 192
  mix: {data: 1.0}
  reset_optimizer: false
  samples_per_step: 3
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
micro_batch: 3
kernels: {}
deterministic: false
cache: /tmp/stored-4/cache
