# From raw text to reinforcement learning in one run, for one GPU. Each phase's model is kept in phases/.
# The phases of feedback take a lower learning rate than the others, unless they name their own.
model: 100m
tokenizer: {train: 32_768}
chat: chatml
sources:
  text: {hub: HuggingFaceFW/fineweb-edu, config: sample-10BT, kind: text}
  chats: {hub: HuggingFaceTB/smol-smoltalk, kind: samples}
  pairs: {hub: HuggingFaceH4/ultrafeedback_binarized, split: train_prefs, kind: pairs}
  tasks: {hub: openai/gsm8k, config: main, kind: tasks}
phases:
  - {name: pretrain, sources: [text], tokens: 2B, seq_len: 2048, lr: {decay: linear}}
  - {name: chat, sources: [chats], tokens: 100M, seq_len: 2048, lr: {decay: linear}, reset_optimizer: true}
  - {name: preferences, sources: [pairs], objective: dpo, steps: 1000, seq_len: 2048, reset_optimizer: true}
  - name: rl
    sources: [tasks]
    objective: {name: grpo, reward: number, group: 8, max_tokens: 256}
    steps: 500
    seq_len: 1024
    reset_optimizer: true
