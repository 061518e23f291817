output: /tmp/stored/out/lehr
seed: 0
tokenizer:
  path: /tmp/stored/bytes.json
  add: []
model:
  vocab_size: 257
  hidden_size: 8
  layers: 2
  tie_embeddings: true
  context_length: 32
  name: stored
  pattern:
  - {ffn_size: 8, norm_eps: 1.0e-05, mixer: mamba, state_size: 4, conv_size: 4, expand: 2,
    dt_rank: 2, mamba_norms: false, activation: silu, gated: true, ffn_bias: false,
    ffn_dropout: 0.0, norm: rms, norm_position: pre, residual: true, dropout: 0.0}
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
    attention_dropout: 0.0
    activation: silu
    gated: true
    ffn_bias: false
    ffn_dropout: 0.0
    norm: rms
    norm_position: pre
    residual: true
    dropout: 0.0
init: {surplus_layers: refuse}
sources:
  stage-1:
    path: [/tmp/stored/input.jsonl]
    format: hermes
    field: text
    encoding: utf-8
    strip: false
    bad_records: refuse
    shuffle: true
    repeat: true
    shuffle_window: 8192
    tokens_per_pass: 512
    kind: text
    fields: {}
    python: false
    predict_starts: true
separators: eos
isolate_documents: false
chunk_length: 16
tokens_per_step: 64
optimizer:
  name: muon
  weight_decay: 0.1
  clip: 1.0
  betas: [0.9, 0.95]
  eps: 1.0e-08
  momentum: 0.95
  momentum_warmup: 0
  muon_scaling: aspect
  multiples: {head: 1.0, norm: 1.0, state: 1.0, hidden: 20.0}
  rules:
  - {match: '*', weight_decay: 0.1}
  - {match: '*.ffn.down.weight|*.ffn.gate.weight|*.ffn.up.weight|*.mixer.b.weight|*.mixer.c.weight|*.mixer.dt_in.weight|*.mixer.dt_out.weight|*.mixer.k.weight|*.mixer.out.weight|*.mixer.q.weight|*.mixer.v.weight|*.mixer.x.weight|*.mixer.z.weight',
    name: muon, multiple: 20.0, weight_decay: 0.0, transpose: true}
  - {match: '*.a_log', name: muon, multiple: 20.0, weight_decay: 0.0}
  - {match: '*.mixer.[xz].weight', join: true}
  - {match: '*.mixer.dt_in.weight|*.mixer.[bc].weight', join: true}
freeze: []
freeze_hf: []
lr: {peak: 0.01, warmup: '2', decay: cosine, decay_span: '1', decay_start: 5, final: 0.1,
  start_at_zero: true, offset: 1, overlap: true}
phases:
- name: stage-1
  steps: 6
  seq_len: 16
  mix: {stage-1: 1.0}
  reset_optimizer: false
  round_epochs: up
skip_steps: []
guard: {skip_spikes: false, patience: 1}
eval:
  enabled: false
  sources: {}
  choices: {}
checkpoint: {every: 100, keep: 2, background: false}
export: {dtype: fp32, shard_bytes: 5000000000}
report:
  tensorboard: false
  prompts: []
  sample_tokens: 32
device: cpu
precision: fp32
compile: false
micro_batch: 4
kernels: {scan: portable}
deterministic: false
cache: /tmp/stored/cache
