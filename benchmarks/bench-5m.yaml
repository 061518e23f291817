# The CPU benchmark. docs/performance.md describes the three files; any text of that size will do.
# The optimizer and its rates are left open, because the defaults are what is measured.
seed: 0
model: 5m
tokenizer: corpus/tokenizer-8k.json
sources: {english: corpus/english.jsonl.zst}
tokens_per_step: 4096
phases: [{steps: 300, seq_len: 256}]
eval: {sources: {heldout: corpus/english-heldout.jsonl.zst}}
