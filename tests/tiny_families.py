"""Tiny random models of today's families, saved by transformers, in many settings.

Every size differs from every other, and every norm and bias is random.
"""

import json

import torch
import transformers

from tests.tiny_checkpoints import language_model

VOCABULARY, CONTEXT, WINDOW = 61, 16, 5

_DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "max_position_embeddings": 4 * CONTEXT,
    "eos_token_id": 1,
}
_GROUPED = _DECODER | {"num_key_value_heads": 2, "head_dim": 16}
_GEMMA = _GROUPED | {"sliding_window": WINDOW, "query_pre_attn_scalar": 11}
_ENCODER = _DECODER | {"layer_norm_eps": 1e-3}
_SIGMOID = {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}
_SIGMOID |= {"moe_intermediate_size": 20, "first_k_dense_replace": 1, "n_shared_experts": 2}
_LATENT = {"kv_lora_rank": 14, "q_lora_rank": 18, "qk_nope_head_dim": 10, "qk_rope_head_dim": 8}
_DELTA = _GROUPED | {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_DELTA |= {"linear_key_head_dim": 10, "linear_value_head_dim": 7, "linear_conv_kernel_dim": 3}
_DELTA |= {"full_attention_interval": 2}
_SHARED = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 12}
_SHARED |= {"shared_expert_intermediate_size": 20}
_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "patch_size": 2}
_VISION |= {"out_hidden_size": 24, "num_position_embeddings": 4, "deepstack_visual_indexes": []}
_SIZES = {
    **dict.fromkeys(["olmo2", "olmo3", "granite"], _GROUPED),
    "smollm3": _GROUPED | {"pad_token_id": 0},
    "phi3": _DECODER | {"hidden_size": 96, "num_key_value_heads": 2, "pad_token_id": 0},
    "granitemoehybrid": _GROUPED
    | {"layer_types": ["attention"] * 3, "num_local_experts": 0, "mamba_n_heads": 4},
    "deepseek_v3": _DECODER | _SIGMOID | _LATENT | {"num_key_value_heads": 6, "v_head_dim": 7},
    "glm4_moe": _GROUPED | _SIGMOID,
    **dict.fromkeys(
        ["minimax_m2", "gpt_oss"], _GROUPED | {"num_local_experts": 5, "num_experts_per_tok": 3}
    ),
    "qwen3_5_text": _DELTA,
    **dict.fromkeys(["qwen3_5_moe_text", "qwen3_next"], _DELTA | _SHARED),
    "qwen3_vl": {"text_config": _GROUPED, "vision_config": _VISION},
    "qwen3_5": {"text_config": _DELTA, "vision_config": _VISION},
    "qwen3_5_moe": {"text_config": _DELTA | _SHARED, "vision_config": _VISION},
    **dict.fromkeys(["llama", "mistral", "qwen2", "qwen3"], _GROUPED),
    **dict.fromkeys(["gemma2", "gemma3_text"], _GEMMA),
    **dict.fromkeys(["roberta", "xlm-roberta"], _ENCODER),
    "gpt2": _DECODER | {"bos_token_id": 1},
    "gpt_neox": _DECODER | {"hidden_size": 48, "num_attention_heads": 3},
    "mixtral": _GROUPED | {"num_local_experts": 5},
    "qwen3_moe": _GROUPED
    | {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 12},
    "distilbert": {"vocab_size": VOCABULARY, "dim": 24, "hidden_dim": 40}
    | {"n_layers": 2, "n_heads": 4},
    "t5": {"vocab_size": VOCABULARY, "d_model": 24, "d_kv": 5, "d_ff": 40, "num_heads": 3}
    | {"num_layers": 3, "num_decoder_layers": 2, "decoder_start_token_id": 0}
    | {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12},
    "pegasus": {"vocab_size": VOCABULARY, "d_model": 24, "max_position_embeddings": 4 * CONTEXT}
    | {"encoder_layers": 3, "encoder_attention_heads": 4, "encoder_ffn_dim": 40}
    | {"decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 40},
    "gemma3": {
        "text_config": _GEMMA | {"sliding_window_pattern": 2},
        "vision_config": {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
        | {"num_attention_heads": 2, "image_size": 8, "patch_size": 4},
        "mm_tokens_per_image": 4,
    },
}
_ORIGINAL = {"original_max_position_embeddings": CONTEXT}
_LINEAR = {"type": "linear", "factor": 4.0}
_LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 0.3, "high_freq_factor": 2.0}
_YARN = {"rope_type": "yarn", "factor": 4.0, **_ORIGINAL}
_WINDOWS = {"use_sliding_window": True, "sliding_window": WINDOW}
_MIXED = {"layer_types": ["full_attention", "sliding_attention", "full_attention"]}
_FACTORS = {"short_factor": [1.0, 1.1, 1.3, 1.4, 1.6, 2.0], "long_factor": [1.5, 2, 3, 5, 8, 13]}
_MULTIPLIERS = {"embedding_multiplier": 3, "attention_multiplier": 0.1, "logits_scaling": 4}
_MULTIPLIERS |= {"residual_multiplier": 0.3}

# The settings are spelled as published configs spell them.
CASES = {
    "llama": ("llama", {"rope_theta": 500.0, "rms_norm_eps": 1e-2, "tie_word_embeddings": True}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}),
    "llama-plain-heads": ("llama", {"num_key_value_heads": None, "head_dim": None}),
    "llama-linear": ("llama", {"rope_scaling": _LINEAR, "max_position_embeddings": CONTEXT}),
    "llama-llama3": ("llama", {"rope_theta": 500.0, "rope_scaling": _LLAMA3 | _ORIGINAL}),
    "llama-yarn": ("llama", {"rope_scaling": _YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
    "llama-yarn-tuned": (
        "llama",
        {"rope_scaling": _YARN | {"beta_fast": 2.0, "beta_slow": 0.1, "truncate": False}},
    ),
    "mistral": ("mistral", {"sliding_window": WINDOW}),
    "mistral-layer-types": ("mistral", {"sliding_window": WINDOW, **_MIXED}),
    "mixtral": ("mixtral", {"sliding_window": WINDOW}),
    "qwen2": ("qwen2", {"sliding_window": WINDOW, "max_window_layers": 1}),
    "qwen2-windows": ("qwen2", _WINDOWS | {"max_window_layers": 1, "rope_scaling": _YARN}),
    "qwen3": ("qwen3", {"rope_scaling": _YARN | {"attention_factor": 1.3}, **_WINDOWS, **_MIXED}),
    "qwen3-moe": ("qwen3_moe", {"mlp_only_layers": [1], "attention_bias": True, **_WINDOWS}),
    "qwen3-moe-sparse": ("qwen3_moe", {"decoder_sparse_step": 2, "norm_topk_prob": True}),
    "gemma2": ("gemma2", {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.5}),
    "gemma2-untied": ("gemma2", {"tie_word_embeddings": False, "attention_bias": True, **_MIXED}),
    "gemma3": (
        "gemma3_text",
        {"sliding_window_pattern": 2, "rope_local_base_freq": 50.0, "rope_theta": 900.0}
        | {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    ),
    "gemma3-yarn": (
        "gemma3_text",
        {"rope_scaling": _YARN, "attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.5}
        | _MIXED,
    ),
    "gemma3-with-images": ("gemma3", {}),
    "gpt2-unscaled": ("gpt2", {"scale_attn_weights": False}),
    "gpt-neox": ("gpt_neox", {"rotary_emb_base": 500, "rotary_pct": 0.25}),
    "gpt-neox-serial": (
        "gpt_neox",
        {"use_parallel_residual": False, "attention_bias": False, "tie_word_embeddings": True}
        | {"rotary_pct": 0.5, "rope_scaling": _YARN},
    ),
    "pegasus": ("pegasus", {"scale_embedding": True, "activation_function": "relu"}),
    "t5": ("t5", {}),
    "t5-v1.1": ("t5", {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    "t5-gated-silu": ("t5", {"feed_forward_proj": "gated-silu", "layer_norm_epsilon": 1e-2}),
    "roberta": ("roberta", {"type_vocab_size": 1}),
    "xlm-roberta": ("xlm-roberta", {"pad_token_id": 2}),
    "distilbert": ("distilbert", {"activation": "relu"}),
    "deepseek": (
        "deepseek_v3",
        {"rope_scaling": _YARN | {"mscale": 0.7, "mscale_all_dim": 1.3}, "rms_norm_eps": 1e-2},
    ),
    "deepseek-plain-query": (
        "deepseek_v3",
        {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False}
        | {"attention_bias": True, "n_shared_experts": 0},
    ),
    "glm": (
        "glm4_moe",
        {"use_qk_norm": True, "attention_bias": True, "routed_scaling_factor": 1.7},
    ),
    "minimax": ("minimax_m2", {"rotary_dim": 6, "rope_theta": 500.0}),
    "gpt-oss": ("gpt_oss", {"sliding_window": WINDOW, "swiglu_limit": 0.9, "swiglu_alpha": 1.2}),
    "qwen3-next": ("qwen3_next", {"mlp_only_layers": [1], "norm_topk_prob": False}),
    "qwen3.5": ("qwen3_5_text", {"attention_bias": True, "partial_rotary_factor": 0.5}),
    "qwen3.5-moe": ("qwen3_5_moe_text", {"rope_scaling": _YARN, "hidden_act": "gelu"}),
    "qwen3.5-with-images": ("qwen3_5", {"tie_word_embeddings": True}),
    "qwen3.5-moe-with-images": ("qwen3_5_moe", {}),
    "qwen3-with-images": ("qwen3_vl", {}),
    "olmo2": ("olmo2", {"attention_bias": True, "rope_theta": 500.0}),
    "olmo3": (
        "olmo3",
        {"sliding_window": WINDOW, "rope_scaling": _YARN, "rope_theta": 90.0, **_MIXED},
    ),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2, "mlp_bias": True, **_WINDOWS}),
    "phi3": ("phi3", {"sliding_window": WINDOW, "partial_rotary_factor": 0.5}),
    "phi3-long": (
        "phi3",
        {"rope_scaling": {"type": "longrope", **_FACTORS}, "partial_rotary_factor": 0.75}
        | _ORIGINAL,
    ),
    "granite": ("granite", _MULTIPLIERS | {"mlp_bias": True}),
    "granite4": ("granitemoehybrid", _MULTIPLIERS | {"position_embedding_type": "rope"}),
    "granite4-no-positions": ("granitemoehybrid", {"shared_intermediate_size": 28}),
}


def published_config(case):
    """The config.json in the spelling of before transformers 5."""
    model_type, changes = CASES[case]
    return json.loads(json.dumps({"model_type": model_type, **_SIZES[model_type], **changes}))


def save_config(case, folder):
    """Returns the config as transformers reads it."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(published_config(case)))
    return transformers.AutoConfig.from_pretrained(folder)


def save_case(case, folder, **options):
    """Returns transformers' model, as it reads the saved folder back."""
    config = save_config(case, folder)
    kind = language_model(config)
    torch.manual_seed(0)
    model = kind.from_config(config)
    if case == "t5-v1.1":  # transformers would tie its head
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    with torch.no_grad():
        biases = [x for name, x in model.named_buffers() if name.endswith("correction_bias")]
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):  # so that the delta rule remembers
                parameter.normal_(mean=-2)
        for parameter in (*model.parameters(), *biases):
            if parameter.ndim == 1:
                parameter.add_(0.2 * torch.randn_like(parameter))
            elif parameter.requires_grad:  # a table of sinusoids does not
                parameter.normal_(std=0.2)
    model.save_pretrained(folder, **options)
    # Only the eager attention applies a soft cap.
    return kind.from_pretrained(folder, attn_implementation="eager").eval()
