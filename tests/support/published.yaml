# The config.json of published models, with all their keys in their own spelling, at a tiny size.
# Windows and original contexts are shorter than a test's rows, and caps are low enough to matter.

shared:
  - &sizes {vocab_size: 272, hidden_size: 32, intermediate_size: 48, num_hidden_layers: 2,
            num_attention_heads: 4, num_key_value_heads: 2, max_position_embeddings: 256}
  - &usual {<<: *sizes, attention_bias: false, attention_dropout: 0.0, initializer_range: 0.02,
            torch_dtype: float32, use_cache: true, bos_token_id: 2, eos_token_id: 256, pad_token_id: 0}
  - &gemma {<<: *usual, head_dim: 16, query_pre_attn_scalar: 12, sliding_window: 9, rms_norm_eps: 1.0e-6,
            hidden_activation: gelu_pytorch_tanh, cache_implementation: hybrid}
  - &phi {<<: *usual, model_type: phi3, hidden_act: silu, rms_norm_eps: 1.0e-5, rope_theta: 10000.0,
          embd_pdrop: 0.0, resid_pdrop: 0.0, original_max_position_embeddings: 32, tie_word_embeddings: false,
          auto_map: {AutoConfig: configuration_phi3.Phi3Config}}
  - &longrope {type: longrope, short_factor: [1.0, 1.1, 1.3, 1.7], long_factor: [1.5, 3.5, 5.5, 7.5]}
  - &olmo {<<: *usual, hidden_act: silu, rms_norm_eps: 1.0e-6, rope_theta: 500000, tie_word_embeddings: false}
  - &mistral {<<: *sizes, head_dim: 16, hidden_act: silu, rms_norm_eps: 1.0e-5, sliding_window: null}
  - &tower {hidden_size: 8, intermediate_size: 8, num_hidden_layers: 1, num_attention_heads: 1,
            image_size: 28, patch_size: 14}
  - &mistral3 {model_type: mistral3, image_token_index: 300, multimodal_projector_bias: false,
               projector_hidden_act: gelu, spatial_merge_size: 2, vision_feature_layer: -1,
               vision_config: {<<: *tower, model_type: pixtral, head_dim: 8}}

text:
  gemma-2: {<<: *gemma, model_type: gemma2, hidden_act: gelu_pytorch_tanh, rope_theta: 10000.0,
            attn_logit_softcapping: 1.5, final_logit_softcapping: 3.0, sliding_window_size: 9}
  gemma-3-1b: {<<: *gemma, model_type: gemma3_text, num_hidden_layers: 4, num_key_value_heads: 1,
               attn_logit_softcapping: null, final_logit_softcapping: null, sliding_window_pattern: 3,
               rope_theta: 1000000, rope_local_base_freq: 10000, rope_scaling: null}
  phi-3-mini-4k: {<<: *phi, sliding_window: 9, rope_scaling: null, num_key_value_heads: 4}
  phi-3-mini-128k: {<<: *phi, sliding_window: 512, rope_scaling: {<<: *longrope, type: su}}
  phi-3.5-mini: {<<: *phi, sliding_window: 512, rope_scaling: *longrope}
  phi-4: {<<: *phi, sliding_window: null, rope_scaling: null, rope_theta: 250000}
  phi-4-mini: {<<: *phi, sliding_window: 512, partial_rotary_factor: 0.75, tie_word_embeddings: true,
               full_attn_mod: 1, interpolate_factor: 1, lm_head_bias: false, mlp_bias: false,
               rope_scaling: {type: longrope, short_factor: [1.0, 1.0, 1.0], long_factor: [1, 3.5, 5.5]}}
  olmo-2: {<<: *olmo, model_type: olmo2, rope_scaling: null}
  olmo-3: {<<: *olmo, model_type: olmo3, sliding_window: 9, num_hidden_layers: 4,
           layer_types: [sliding_attention, sliding_attention, sliding_attention, full_attention],
           rope_scaling: {rope_type: yarn, factor: 8.0, attention_factor: 1.2079441541679836,
                          beta_fast: 32, beta_slow: 1, original_max_position_embeddings: 32}}
  granite-3: {<<: *usual, model_type: granite, hidden_act: silu, mlp_bias: false, tie_word_embeddings: true,
              attention_multiplier: 0.125, embedding_multiplier: 12.0, residual_multiplier: 0.22,
              logits_scaling: 6.0, rms_norm_eps: 1.0e-5, rope_theta: 10000000.0, rope_scaling: null}
  smollm3: {<<: *usual, model_type: smollm3, hidden_act: silu, mlp_bias: false, num_hidden_layers: 4,
            no_rope_layer_interval: 4, no_rope_layers: [1, 1, 1, 0], pretraining_tp: 2, rms_norm_eps: 1.0e-6,
            layer_types: [full_attention, full_attention, full_attention, full_attention],
            max_window_layers: 28, sliding_window: null, use_sliding_window: false,
            rope_theta: 5000000.0, rope_scaling: null}
  ministral-8b: {<<: *mistral, model_type: ministral, sliding_window: 9, rope_theta: 100000000.0,
                 layer_types: [full_attention, sliding_attention]}
  devstral-2: &ministral3
    <<: *mistral
    model_type: ministral3
    rope_parameters: {rope_type: yarn, type: yarn, rope_theta: 1000000.0, factor: 16.0, beta_fast: 32.0,
                      beta_slow: 1.0, mscale: 1.0, mscale_all_dim: 1.0, llama_4_scaling_beta: 0.1,
                      original_max_position_embeddings: 16}

multimodal:
  gemma-3-4b:
    <<: {model_type: gemma3, boi_token_index: 298, eoi_token_index: 299, image_token_index: 300,
         eos_token_id: [256, 106], initializer_range: 0.02, mm_tokens_per_image: 4}
    vision_config: {<<: *tower, model_type: siglip_vision_model, vision_use_head: false}
    # It leaves the heads, the pattern and both of RoPE's bases to the defaults.
    text_config: {model_type: gemma3_text, vocab_size: 272, hidden_size: 16, intermediate_size: 48,
                  num_hidden_layers: 7, sliding_window: 9, rope_scaling: {factor: 8.0, rope_type: linear}}
  ministral-3-3b: {<<: *mistral3, text_config: {<<: *ministral3, tie_word_embeddings: true}}
  ministral-3-8b: {<<: *mistral3, text_config: *ministral3, tie_word_embeddings: false}
  mistral-small-3.1: {<<: *mistral3, text_config: {<<: *mistral, model_type: mistral, rope_theta: 1.0e+9}}
