"""The general path: any causal model of transformers as one of lehr's networks."""
