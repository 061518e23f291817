# A 5M model for a laptop's CPU. On two cores it takes about an hour and a half.
# For your own text: lehr train recipes/laptop.yaml --data my-texts/
model: 5m
sources:
  web: {hub: HuggingFaceFW/fineweb-edu, config: sample-10BT}  # downloads one file, of about 2 GB
tokens_per_step: 8192
phases:
  - {tokens: 20M, seq_len: 256}
