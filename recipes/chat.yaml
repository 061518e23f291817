# A chat fine-tune of a published model, with LoRA. Leave `lora` out to train all of its weights.
# For your own chats: lehr train recipes/chat.yaml --data chats.jsonl phases.0.tokens= phases.0.epochs=2
model: HuggingFaceTB/SmolLM2-135M-Instruct
sources:
  chats: {hub: HuggingFaceTB/smol-smoltalk}
lora: 16
tokens_per_step: 16_384
phases:
  - {tokens: 20M, seq_len: 2048}
export: bf16
