"""Tiny random configurations of current architectures and LoRA variants."""

import torch
import transformers as hf
from peft import LoraConfig

SIZES = {
    "vocab_size": 320,
    "hidden_size": 48,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
    "initializer_range": 0.1,
    "pad_token_id": 1,
    "bos_token_id": 0,
    "eos_token_id": 2,
}
GQA = {"num_key_value_heads": 2, "head_dim": 12}
MOE = GQA | {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 8,
}
GROUPED = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 2, 2]}
DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
DELTA_MOE = DELTA | MOE | {"num_experts": 4, "shared_expert_intermediate_size": 16}
QWEN_3_5 = {"rope_parameters": MROPE | {"partial_rotary_factor": 1.0}}
MAMBA_2 = {"mamba_n_heads": 4, "mamba_d_head": 24, "mamba_d_state": 8, "mamba_chunk_size": 8}
GEMMA_4 = GQA | {
    "vocab_size_per_layer_input": 320,
    "hidden_size_per_layer_input": 8,
    "layer_types": ["sliding_attention", "full_attention"],
    "global_head_dim": 16,
}

TEXT_MODELS = {
    # Dense
    "llama": GQA,
    "mistral": GQA | {"sliding_window": 6},
    "qwen2": GQA,
    "qwen3": GQA,
    "gemma2": GQA,
    "gemma3_text": GQA,
    "gemma4_text": GEMMA_4,
    "phi3": {"num_key_value_heads": 2},
    "olmo3": GQA,
    "smollm3": GQA,
    "cohere2": {"num_key_value_heads": 2},
    "granite": GQA | {"logits_scaling": 4.0},
    "glm4": GQA,
    "starcoder2": GQA,
    "gpt2": {},
    "gpt_neox": {},
    "opt": {"ffn_dim": 40, "word_embed_proj_dim": 48},
    "bloom": {},
    "falcon": {},
    # Mixture of experts
    "mixtral": MOE | {"num_local_experts": 4},
    "qwen2_moe": MOE | {"num_experts": 4, "shared_expert_intermediate_size": 16},
    "qwen3_moe": MOE | {"num_experts": 4},
    "olmoe": MOE | {"num_experts": 4, "num_key_value_heads": 4},
    "gpt_oss": MOE | {"num_local_experts": 4},
    "deepseek_v3": LATENT | GROUPED | {"num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "glm4_moe": MOE | GROUPED,
    "granitemoe": MOE | {"num_local_experts": 4},
    "phimoe": MOE | {"num_local_experts": 4},
    "llama4_text": GQA | {"num_local_experts": 4, "intermediate_size_mlp": 40},
    # Hybrid
    "qwen3_5_text": DELTA | GQA | QWEN_3_5,
    "qwen3_next": DELTA_MOE,
    "lfm2": GQA | {"layer_types": ["conv", "full_attention"]},
    "jamba": MOE
    | {"num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1, "mamba_d_state": 8},
    "bamba": GQA | MAMBA_2 | {"attn_layer_indices": [1]},
    "falcon_h1": GQA | MAMBA_2 | {"mamba_d_ssm": 96},
    "granitemoehybrid": MOE
    | MAMBA_2
    | {"num_local_experts": 4, "layer_types": ["mamba", "attention"]},
    "recurrent_gemma": {"lru_width": 48, "num_hidden_layers": 3},
    # State space
    "mamba": {"state_size": 8, "intermediate_size": 96},
    "falcon_mamba": {"state_size": 8, "intermediate_size": 96},
    "mamba2": {"state_size": 8, "num_heads": 4, "head_dim": 24, "n_groups": 1, "chunk_size": 8},
    "rwkv": {"attention_hidden_size": 48},
}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
SIGLIP = VISION | {"num_attention_heads": 2, "image_size": 16, "patch_size": 8}
QWEN_VISION = VISION | {"depth": 2, "num_heads": 2, "out_hidden_size": 48}
WRAPPERS = {
    "qwen3_5": (DELTA | GQA | QWEN_3_5, QWEN_VISION),
    "qwen3_5_moe": (DELTA_MOE | QWEN_3_5, QWEN_VISION),
    "qwen3_vl": (GQA | {"rope_parameters": MROPE}, QWEN_VISION | {"deepstack_visual_indexes": []}),
    "qwen2_5_vl": (GQA | {"rope_parameters": MROPE}, QWEN_VISION),
    "gemma3": (GQA, SIGLIP),
    "mistral3": (GQA | {"model_type": "mistral"}, SIGLIP | {"model_type": "pixtral"}),
    "llava": (GQA | {"model_type": "llama"}, SIGLIP | {"model_type": "clip_vision_model"}),
}
ARCHITECTURES = [*TEXT_MODELS, *WRAPPERS]


def build_module(name, seed=0, **overrides):
    """Return the class that TRL's trainers load for this architecture."""
    torch.manual_seed(seed)
    if name in TEXT_MODELS:
        config = hf.AutoConfig.for_model(name, **(SIZES | TEXT_MODELS[name] | overrides))
        return hf.AutoModelForCausalLM.from_config(config).eval()
    text, vision = WRAPPERS[name]
    config = hf.AutoConfig.for_model(name, text_config=SIZES | text, vision_config=dict(vision))
    return hf.AutoModelForImageTextToText.from_config(config).eval()


def perturb(module, seed=1):
    """Add noise to the trainable parameters, as training would."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in module.parameters():
            if parameter.requires_grad:
                parameter += 0.05 * torch.randn(parameter.shape, generator=generator)
    return module.eval()


def get_lora_variants():
    import peft

    return {
        "plain": {},
        "rslora": {"use_rslora": True},
        "dora": {"use_dora": True},
        "patterns": {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"v_proj": 32}},
        "layers": {"target_modules": ["q_proj"], "layers_to_transform": [1]},
        "all_biases": {"bias": "all"},
        "lora_only_biases": {"bias": "lora_only"},
        "lora_bias": {"lora_bias": True, "target_modules": ["q_proj"]},
        **{
            name: {"init_lora_weights": name}
            for name in ("gaussian", "pissa", "olora", "orthogonal", "eva", "mica", "nora")
        },
        "embeddings": {"target_modules": ["q_proj", "embed_tokens", "lm_head"]},
        "saved_head": {"modules_to_save": ["lm_head"]},
        "saved_norms": {"modules_to_save": ["embed_tokens", "input_layernorm"]},
        "tied_head": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        "trainable_tokens": {"trainable_token_indices": list(range(260, 320))},
        "replication": {"layer_replication": [(0, 2), (1, 2)]},
        "alora": {"alora_invocation_tokens": [4]},
        "kasa": {"kasa_config": peft.KasaConfig()},
        "velora": {"velora_config": peft.VeloraConfig(num_groups=2)},
        "monteclora": {"monteclora_config": peft.MontecloraConfig()},
        "bdlora": {
            "target_modules": ["q_proj", "o_proj"],
            "use_bdlora": peft.BdLoraConfig(
                target_modules_bd_a=["o_proj"], target_modules_bd_b=["q_proj"], nblocks=2
            ),
        },
    }


def build_lora_config(**options):
    defaults = {"r": 4, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    return LoraConfig(**defaults | options)
