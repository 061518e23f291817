# Hanse-LM: a German and English Llama of 99,144,320 parameters, trained on 20B tokens in three phases.
# It needs one GPU with bf16 and about 50 GB of disk for tokens. `lehr plan` gives the estimates.
seed: 42
tokenizer: {train: 32000}  # or --tokenizer FILE
model:
  vocab_size: 32000
  hidden_size: 640
  ffn_size: 2048
  layers: 16
  heads: 10
  kv_heads: 2
  tie_embeddings: true
  rope_base: 10000

sources:
  web_de:
    hub: HuggingFaceFW/fineweb-2
    config: deu_Latn
    revision: af9c13333eb981300149d5ca60a8e9d659b276b9
    <<: &cleaning {strip: true, bad_records: skip}
  web_en:
    hub: HuggingFaceFW/fineweb-edu
    config: sample-100BT
    revision: 87f09149ef4734204d70ed1d046ddc9ca3f2b8f9
    <<: *cleaning
  wiki_de:
    hub: HuggingFaceFW/finewiki
    config: de
    revision: 8bd13e72e6a002407649b3e898535f42ceb1aeb9
    <<: *cleaning
  wiki_en:
    hub: HuggingFaceFW/finewiki
    config: en
    revision: 8bd13e72e6a002407649b3e898535f42ceb1aeb9
    <<: *cleaning
separators: bos_eos

tokens_per_step: 131_072
precision: bf16
optimizer: {name: adamw, betas: [0.9, 0.95], weight_decay: 0.1, clip: 1.0}

phases:
  - name: base
    tokens: 15B
    seq_len: 2048
    mix: {web_de: 0.45, web_en: 0.40, wiki_de: 0.10, wiki_en: 0.05}
    lr: {peak: 6e-4, warmup: 1%, decay: none}
  - name: anneal
    tokens: 4B
    seq_len: 4096
    mix: {web_de: 0.40, web_en: 0.35, wiki_de: 0.20, wiki_en: 0.05}
    lr: {peak: 3e-4, warmup: 1%, decay: 1-sqrt, decay_span: 100%, final: 0.1}
    reset_optimizer: true
  - name: long
    tokens: 1B
    seq_len: 8192
    mix: {web_de: 0.35, web_en: 0.40, wiki_de: 0.20, wiki_en: 0.05}
    lr: {peak: 3e-5, warmup: 0, decay: cosine, decay_span: 100%, final: 0.3333333333333333}
    reset_optimizer: true

eval: {every: 1000, tokens: 2M, holdout: 1%}
checkpoint: {every: 1000, keep: 3}
