output: /tmp/stored/out
seed: 42
tokenizer:
  path: bytes
  add: []
model:
  vocab_size: 257
  hidden_size: 8
  layers: 3
  tie_embeddings: true
  embedding_dropout: 0.1
  pattern:
  - {ffn_size: 8, norm_eps: 1.0e-05, mixer: mamba, state_size: 4, conv_size: 4, expand: 2,
    dt_rank: 2, mamba_norms: false, activation: silu, gated: true, ffn_bias: false,
    ffn_dropout: 0.1, norm: rms, norm_position: pre, residual: true, dropout: 0.1}
  - heads: 2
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
    attention_dropout: 0.1
    activation: silu
    gated: true
    ffn_bias: false
    ffn_dropout: 0.1
    norm: rms
    norm_position: pre
    residual: true
    dropout: 0.1
  - {ffn_size: 8, norm_eps: 1.0e-05, mixer: deltanet, conv_size: 4, activation: silu,
    gated: true, ffn_bias: false, ffn_dropout: 0.1, norm: rms, norm_position: pre,
    residual: true, dropout: 0.1, key_heads: 1, value_heads: 2, key_dim: 4, value_dim: 4}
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
isolate_documents: true
chunk_length: 32
tokens_per_step: 64
optimizer:
  name: muon
  weight_decay: 0.1
  clip: 1.0
  betas: [0.6, 0.99]
  eps: 1.0e-08
  momentum: 0.9
  momentum_warmup: 100
  muon_scaling: aspect
  multiples: {head: 13.0, norm: 4.0, state: 10.0, hidden: 50.0, output: 3.0}
  rules: []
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
kernels: {scan: portable}
deterministic: false
cache: /tmp/stored/cache
