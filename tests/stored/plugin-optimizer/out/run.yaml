output: /tmp/stored/out
seed: 42
tokenizer:
  path: bytes
  add: []
model:
  vocab_size: 257
  hidden_size: 8
  layers: 1
  heads: 2
  kv_heads: 2
  head_dim: 4
  ffn_size: 8
  qk_norm: false
  rope_base: 10000.0
  norm_eps: 1.0e-05
  mixer: attention
  positions: rope
  rope_scaling: {factor: 1.0, kind: linear}
  window: 0
  causal: true
  attention_bias: false
  attention_out_bias: false
  attention_dropout: 0.0
  norm: rms
  norm_position: pre
  residual: true
  dropout: 0.0
  ffn: squared_relu
  tie_embeddings: true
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
    python: false
    predict_starts: true
separators: eos
isolate_documents: false
chunk_length: 16
tokens_per_step: 64
optimizer:
  name: rmsprop
  weight_decay: 0.0
  clip: 1.0
  eps: 1.0e-08
  momentum: 0.5
  multiples: {head: 1.0, norm: 1.0, hidden: 1.0}
  rules: []
freeze: []
freeze_hf: []
lr: {peak: 0.01, warmup: '1', decay: linear, decay_span: 70%, final: 0.0, start_at_zero: false,
  offset: 0, overlap: false}
phases:
- name: main
  steps: 6
  seq_len: 16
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
  sample_tokens: 0
device: cpu
precision: fp32
compile: false
micro_batch: 4
kernels: {}
deterministic: false
cache: /tmp/stored/cache
