# Two Mamba layers to one of attention, for one GPU. With these keys transformers loads it as a Jamba.
# For your own text: lehr train recipes/hybrid.yaml --data my-texts/
model:
  base: 40m
  layers: 12
  pattern: [mamba, mamba, attention]
  mamba_norms: true
  positions: none  # the Mamba layers tell the order
sources:
  web: {hub: HuggingFaceFW/fineweb-edu, config: sample-10BT}
isolate_documents: true
tokens_per_step: 65_536
phases:
  - {tokens: 1B, seq_len: 2048}
