# A model of GPT-2's size for one GPU. It trains a tokenizer of its own.
# With llm.c's or nanoGPT's token files, which are in GPT-2's:
#   lehr train recipes/gpt2.yaml --data fineweb10B/ --tokenizer openai-community/gpt2
model: {vocab_size: 50_304, hidden_size: 768, layers: 12, heads: 12, ffn_size: 2048, qk_norm: true}
sources:
  web: {hub: HuggingFaceFW/fineweb-edu, config: sample-10BT}
tokens_per_step: 262_144
phases:
  - {tokens: 2.5B, seq_len: 1024}
checkpoint: {every: 30min}
