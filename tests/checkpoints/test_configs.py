"""Every key that transformers reads from a config.json is used, refused or known to be harmless."""

import copy
import dataclasses
import json

import pytest
import transformers

from triptych import InputError, load_config
from triptych.models.checkpoints.equivalence import spelled_out
from triptych.models.checkpoints.families import FAMILIES, family_of
from triptych.models.checkpoints.files import Folder

# These cannot change the outputs of the model that we run, or the tokens that it generates.
HARMLESS = {
    # Records, and the form of transformers' results.
    *("transformers_version", "architectures", "dtype", "output_hidden_states", "return_dict"),
    *("output_router_logits", "use_cache"),
    # The same arithmetic, in another order.
    *("chunk_size_feed_forward", "pretraining_tp", "reorder_and_upcast_attn"),
    # Initialisation and training.
    *("init_std", "initializer_range", "initializer_factor", "sinusoidal_pos_embds"),
    *("attention_dropout", "attention_probs_dropout_prob", "activation_dropout"),
    *("embd_pdrop", "attn_pdrop", "encoder_layerdrop", "decoder_layerdrop"),
    *("router_aux_loss_coef", "router_jitter_noise"),
    # It starts a target only if no other start token is named.
    "bos_token_id",
    # Task heads.
    *("id2label", "label2id", "problem_type", "classifier_dropout", "qa_dropout"),
    *("seq_classif_dropout", "summary_type", "summary_use_proj", "summary_activation"),
    *("summary_proj_to_labels", "summary_first_dropout"),
}
ENCODERS = {"tie_word_embeddings"}  # of a head that we do not run
DECODERS = {"pad_token_id"}  # it stops a gradient, and hides nothing
IMAGES = {
    "vision_config",
    *(f"{x}_token_id" for x in ("image", "video", "vision_start", "vision_end")),
}
HARMLESS_IN = {
    **dict.fromkeys(["bert", "distilbert", "roberta", "xlm-roberta"], ENCODERS),
    **dict.fromkeys(["gpt2", "llama", "ministral", "mistral", "mixtral", "gemma2"], DECODERS),
    **dict.fromkeys(["qwen2", "qwen3", "qwen3_moe"], DECODERS),
    **dict.fromkeys(["granite", "olmo2", "olmo3", "smollm3", "gpt_oss", "minimax_m2"], DECODERS),
    **dict.fromkeys(["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"], DECODERS),
    **dict.fromkeys(["deepseek_v3", "glm4_moe"], DECODERS | {"num_mtp_layers"}),
    **dict.fromkeys(["qwen3_vl", "qwen3_5", "qwen3_5_moe"], IMAGES),
    "phi3": DECODERS | {"original_max_position_embeddings"},  # of a scaling that is not set
    "granitemoehybrid": {  # of the layers that are refused
        *(*DECODERS, "intermediate_size", "num_experts_per_tok", "time_step_limit"),
        *(f"mamba_{x}" for x in ("n_heads", "n_groups", "d_state", "d_head", "d_conv", "expand")),
        *(f"mamba_{x}" for x in ("chunk_size", "conv_bias", "proj_bias")),
    },
    "gpt_neox": DECODERS | {"is_decoder"},  # it is causal either way
    "gemma3_text": DECODERS | {"attn_logit_softcapping"},  # transformers never applies it
    "gemma3": {
        *("vision_config", "mm_tokens_per_image"),
        *(f"{token}_token_{x}" for token in ("boi", "eoi", "image") for x in ("id", "index")),
    },
    "bart": {"is_decoder"},  # each stack sets its own
    "marian": {"is_decoder"},
    "pegasus": {"is_decoder"},
    "t5": {"is_decoder"},
}
# What must be switched on for other keys to matter.
CONTEXT = {
    "glm4_moe": {"head_dim": 128},  # by default it would turn 21 dimensions
    "granitemoehybrid": {"num_local_experts": 0, "position_embedding_type": "rope"}
    | {"layer_types": ["full_attention"] * 32},
    "smollm3": {"use_sliding_window": True, "sliding_window": 8},
    "marian": {"share_encoder_decoder_embeddings": False},
    "qwen2": {"use_sliding_window": True},
    "qwen3": {"use_sliding_window": True},
    "qwen3_moe": {"use_sliding_window": True},
}
OTHER_VALUES = {
    "is_causal": [False, True],
    "layer_types": [["chunked_attention"]],
    "mlp_only_layers": [[0]],
    "per_layer_config": [{"0": {"intermediate_size": 8}}],
    "rope_parameters": [{"rope_type": "linear", "factor": 2.0}],
    "text_config": [{"hidden_size": 64}],
}


def other_values(key, value):
    if key in OTHER_VALUES:
        return OTHER_VALUES[key]
    if isinstance(value, bool):
        return [not value]
    return [(value or 0) + 2] if isinstance(value, int | float | None) else ["other"]


@pytest.mark.parametrize("model_type", FAMILIES)
def test_every_field_and_alias_is_used_refused_or_harmless(model_type, tmp_path):
    def understood(table):
        try:
            family = family_of(table)
        except InputError:
            return "refused"
        return family.config, family.generation_settings(Folder(tmp_path))

    theirs = transformers.AutoConfig.for_model(model_type)
    keys = {field.name for field in dataclasses.fields(theirs)} | theirs.attribute_map.keys()
    keys |= {"is_causal", "per_layer_config"}  # read from any config that has them
    table = {"model_type": model_type, **CONTEXT.get(model_type, {})}
    assert understood(table) != "refused"
    ignored = {
        key
        for key in keys
        if all(
            understood(table | {key: value}) == understood(table)
            for value in other_values(key, table.get(key, getattr(theirs, key, None)))
        )
    }
    assert ignored - HARMLESS == HARMLESS_IN[model_type]


@pytest.mark.parametrize("model_type", FAMILIES)
def test_defaults_and_aliases_are_those_of_transformers(model_type):
    context = CONTEXT.get(model_type, {})
    theirs = transformers.AutoConfig.for_model(model_type, **context)
    spelled_out = family_of(json.loads(theirs.to_json_string(use_diff=False))).config
    ours = family_of({"model_type": model_type, **context}).config
    assert (ours.d_head, ours.kv_heads) == (spelled_out.d_head, spelled_out.kv_heads)
    implied = {"head_size": spelled_out.head_size, "num_kv_heads": spelled_out.num_kv_heads}
    assert ours.replace(**implied) == spelled_out
    if not FAMILIES[model_type].is_multimodal:
        pairs = {frozenset(pair) for pair in FAMILIES[model_type].aliases.items()}
        assert pairs == {frozenset(pair) for pair in theirs.attribute_map.items()}


@pytest.mark.parametrize(
    ("model_type", "changes", "words"),
    [
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type to 'dynamic'"),
        ("llama", {"rope_parameters": {"rope_type": "longrope"}}, "rope_type to 'longrope'"),
        ("llama", {"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "lacks low_freq_factor"),
        ("llama", {"rope_scaling": "linear"}, "rope_scaling cannot be 'linear'"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"configuration_files": ["config.5.json"]}, "configuration_files"),
        ("llama", {"auto_map": {"AutoModel": "mine.LlamaModel"}}, "auto_map"),
        ("qwen2", {"layer_types": ["linear_attention"] * 32}, "layer_types"),
        ("qwen3_moe", {"decoder_sparse_step": 0}, "decoder_sparse_step cannot be 0"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma2", {"query_pre_attn_scalar": None}, "query_pre_attn_scalar cannot be None"),
        ("roberta", {"pad_token_id": None}, "pad_token_id cannot be None"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek_v3", {"n_group": 256}, "n_group"),
        ("minimax_m2", {"shared_intermediate_size": 8}, "shared_intermediate_size"),
        ("qwen3_5", {"text_config": {"attn_output_gate": False}}, "attn_output_gate"),
        ("granitemoehybrid", {"num_local_experts": 0, "layer_types": ["mamba"] * 32}, "mamba"),
        ("phi3", {"rope_scaling": {"type": "linear", "factor": 2}}, "rope_type to 'linear'"),
        ("gemma4", {}, "model_type 'gemma4'"),
        ("t5", {"feed_forward_proj": "fancy-relu"}, "feed_forward_proj"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(tmp_path, model_type, changes, words):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, **changes}))
    with pytest.raises(InputError, match=words):
        load_config(tmp_path)


def test_a_refusal_in_our_own_words_names_the_key_of_config_json():
    with pytest.raises(InputError, match=r"not 0 \(see shared_expert_intermediate_size\)$"):
        family_of({"model_type": "qwen3_next", "shared_expert_intermediate_size": 0})


def test_a_null_for_renormalising_the_experts_is_false():
    config = family_of({"model_type": "deepseek_v3", "norm_topk_prob": None}).config
    assert config.renormalize_experts is False


LINEAR, YARN = {"type": "linear", "factor": 2.0}, {"rope_type": "yarn", "factor": 4.0}
ROTATING = [x for x, kind in FAMILIES.items() if {"rope_theta", "rotary_pct"} & {*kind.defaults}]
ROTARY_SPELLINGS = [
    {"rope_theta": 500.0},
    {"rotary_emb_base": 500.0, "rotary_pct": 0.5},
    {"rope_theta": 500.0, "rotary_dim": 32},
    {"partial_rotary_factor": 0.5},
    {"rope_scaling": LINEAR},
    {"rope_scaling": {}, "rope_parameters": LINEAR, "rope_theta": 500.0},
    {"rope_scaling": YARN | {"rope_theta": 50.0}, "rope_parameters": LINEAR},
    {"rope_scaling": YARN | LINEAR},
    {"rope_parameters": {"rope_theta": 50.0, "partial_rotary_factor": 0.5}, "rope_theta": 500.0},
    {"rope_parameters": {"full_attention": LINEAR}, "rope_local_base_freq": 50.0},
    {"rope_parameters": {"full_attention": LINEAR, "sliding_attention": LINEAR}},
    {"rope_parameters": {"full_attention": {"rope_theta": 50.0}}, "rope_scaling": LINEAR},
]


@pytest.mark.parametrize("model_type", ROTATING)
def test_every_spelling_of_rotary_positions_means_what_it_does_in_transformers(model_type):
    def rotary_fields(table):
        fields = spelled_out(family_of(table).config)
        return {key: value for key, value in fields.items() if "rotary" in key}

    compared = 0
    for spelling in ROTARY_SPELLINGS:
        table = {"text_config": spelling} if FAMILIES[model_type].is_multimodal else spelling
        table = CONTEXT.get(model_type, {}) | table
        try:
            ours = rotary_fields({"model_type": model_type, **table})
            theirs = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(table))
        except Exception:  # one of the two refuses it
            continue
        assert ours == rotary_fields(json.loads(theirs.to_json_string(use_diff=False))), spelling
        compared += 1
    assert compared >= 3


@pytest.mark.parametrize(
    "harmless",
    [
        {"sliding_window_pattern": None},
        {"sliding_window": None},
        {"auto_map": {}},
        {"auto_map": {"AutoProcessor": "mine.Processor"}},
        {"quantization_config": {"quant_method": "fp8"}},  # for as long as no weights are read
    ],
    ids=str,
)
def test_a_value_that_changes_nothing_is_not_refused(tmp_path, harmless):
    table = {"model_type": "gemma3_text", "layer_types": ["full_attention"] * 26}
    (tmp_path / "config.json").write_text(json.dumps(table | harmless))
    assert load_config(tmp_path) == family_of(table).config
