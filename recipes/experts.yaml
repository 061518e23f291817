# A mixture of 32 experts, four for each token, at the arithmetic of the 100m preset. For one GPU.
# For your own text: lehr train recipes/experts.yaml --data my-texts/
# On eight GPUs, each with four experts of a layer: lehr train recipes/experts.yaml parallel.expert=8
model: moe-500m
sources:
  web: {hub: HuggingFaceFW/fineweb-edu, config: sample-10BT}
isolate_documents: true
tokens_per_step: 262_144  # Muon's work grows with all the experts, so a large step pays
phases:
  - {tokens: 5B, seq_len: 2048}
