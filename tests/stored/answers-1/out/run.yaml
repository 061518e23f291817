output: /tmp/answers-1/out
seed: 42
tokenizer:
  path: /tmp/answers-1/tokenizer.json
  add: []
model: {vocab_size: 12, hidden_size: 8, layers: 1, heads: 2, kv_heads: 2, head_dim: 4,
  ffn_size: 8, qk_norm: false, rope_base: 10000.0, norm_eps: 1.0e-05, tie_embeddings: true}
init: {surplus_layers: refuse}
sources:
  data:
    path: [/tmp/answers-1/input.jsonl]
    field: text
    encoding: utf-8
    strip: false
    bad_records: refuse
    shuffle: true
    repeat: true
    kind: tasks
    fields: {}
    ignore_fields: []
    python: false
    predict_starts: true
    rules: 2
separators: eos
isolate_documents: false
chunk_length: 8
optimizer:
  name: adamw
  weight_decay: 0.1
  clip: 1.0
  betas: [0.9, 0.95]
  eps: 1.0e-08
  multiples: {head: 1.0, norm: 1.0, hidden: 1.0}
  rules: []
objective:
  name: grpo
  temperature: 1.0
  reward: {name: pattern, pattern: '[12]'}
  group: 4
  max_tokens: 5
  scale_advantages: false
  drop_cut_off: false
  updates: 1
  clip_low: 0.2
  clip_high: 0.28
  kl: 0.0
freeze: []
freeze_hf: []
lr: {peak: 0.01, warmup: '1', decay: linear, decay_span: 100%, final: 0.0, start_at_zero: false,
  offset: 0, overlap: false}
phases:
- name: main
  steps: 6
  seq_len: 8
  tokens_per_step: 16
  mix: {data: 1.0}
  reset_optimizer: false
  samples_per_step: 2
  round_epochs: up
skip_steps: []
guard: {skip_spikes: false, patience: 10, reward_timeout: 20s}
eval:
  enabled: false
  sources: {}
  choices: {}
  answers: {}
checkpoint: {every: 10min, keep: 3, background: true}
export: {dtype: fp32, shard_bytes: 5000000000}
report:
  tensorboard: false
  prompts: []
  sample_tokens: 0
device: cpu
precision: fp32
compile: false
micro_batch: 64 tokens
kernels: {}
deterministic: false
cache: /tmp/answers-1/cache
