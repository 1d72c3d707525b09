"""Gemma 4's language model. Its small models, which look tokens up in every layer, take the general path."""

from typing import Any

from framework.errors import UserError
from framework.model.hf.families.gemma3 import Gemma3
from framework.model.hf.family import ModelFamily, StoredTensor
from framework.model.spec.parameter_index import ParameterIndex

_FULL = "full_attention"
_SLIDING = "sliding_attention"
_ROPE = {
    _SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_NAMES_WITH_EXPERTS = {
    "mlp.shared_experts": "mlp",
    "mlp.experts": "experts",
    "mlp.gate": "router.proj",
    "mlp.router_norm.weight": "router.scale",
    "mlp.per_expert_scale": "router.per_expert_scale",
    "mlp.pre_shared_layernorm": "pre_feedforward_layernorm",
    "mlp.post_shared_layernorm": "post_feedforward_layernorm_1",
    "mlp.pre_routed_layernorm": "pre_feedforward_layernorm_2",
    "mlp.post_routed_layernorm": "post_feedforward_layernorm_2",
}


class Gemma4(ModelFamily):
    """Its layers without a window have wider and fewer heads. Experts, if it has any, stand beside the MLP."""

    defaults = {
        "vocab_size": 262144,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 30,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "global_head_dim": 512,
        "max_position_embeddings": 131072,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "tie_word_embeddings": True,
        "pad_token_id": 0,
    }
    required = {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0}
    module_names = {**Gemma3.module_names, **_NAMES_WITH_EXPERTS}
    activation_key = "hidden_activation"

    def unimplemented(self) -> str | None:
        if self.config.get("use_bidirectional_attention") == "all":
            return "use_bidirectional_attention=all"
        rope = self.config.get("rope_parameters") or _ROPE
        kinds = [(rope.get(kind) or {}).get("rope_type") for kind in _ROPE]
        if kinds != ["default", "proportional"] or "factor" in rope[_FULL]:
            return f"rope_parameters={rope}"
        return super().unimplemented()

    def architecture(self) -> dict[str, Any]:
        config = self.config
        count = config["num_hidden_layers"]
        kinds = config.get("layer_types") or [_SLIDING if (layer + 1) % 6 else _FULL for layer in range(count)]
        slides = [kind == _SLIDING for kind in kinds[:-1]] + [False]  # `transformers` gives the last no window.
        if not any(slides):
            raise UserError("it has no layer with a window. Set model.family=transformers.")
        rope = config.get("rope_parameters") or _ROPE
        fields = super().architecture() | {
            "sliding_window": config["sliding_window"],
            "sliding_window_layers": list(map(int, slides)),
            "rotary_base": rope[_FULL]["rope_theta"],
            "rotary_base_local": rope[_SLIDING]["rope_theta"],
            "global_attention": self._global_heads(slides)
            | {
                "values_are_keys": bool(config.get("attention_k_eq_v")),
                "rotated_share": rope[_FULL].get("partial_rotary_factor", 1.0),
            },
            "norm_position": "both",
            "qk_layernorm": True,
            "value_layernorm": True,
            "softmax_scale": 1.0,
            "add_bias_linear": config.get("attention_bias"),
            "has_layer_scalars": True,
            "embedding_multiplier": config["hidden_size"] ** 0.5,
            "final_logit_softcapping": config.get("final_logit_softcapping"),
        }
        if not config.get("enable_moe_block"):
            return fields
        return fields | {
            "num_moe_experts": config["num_experts"],
            "moe_router_topk": config["top_k_experts"],
            "moe_ffn_hidden_size": config["moe_intermediate_size"],
            "moe_shared_expert_intermediate_size": config["intermediate_size"],
            "moe_normalizes_branches": True,
        }

    def rope_parameters(self) -> dict[str, Any]:
        return {"rope_type": "default"}

    def stored_as(self, param_index: ParameterIndex, name: str, fused_experts: bool = False) -> list[StoredTensor]:
        return super().stored_as(param_index, name, fused_experts=True)

    def _global_heads(self, slides: list[bool]) -> dict[str, int]:
        """Published configs have keys for them, and `transformers` writes them out for each layer."""
        config = self.config
        groups = config.get("num_global_key_value_heads") if config.get("attention_k_eq_v") else None
        own = {"head_dim": config["global_head_dim"], "num_key_value_heads": groups}
        if "per_layer_config" in config:
            by_layer = {int(layer): each for layer, each in (config["per_layer_config"] or {}).items()}
            own = by_layer.get(len(slides) - 1, {})
            is_regular = all(by_layer.get(layer, {}) == ({} if each else own) for layer, each in enumerate(slides))
            if not is_regular or own.keys() - {"head_dim", "num_key_value_heads"}:
                raise UserError("its per_layer_config is not that of Gemma 4. Set model.family=transformers.")
        return {
            "kv_channels": own.get("head_dim") or config["head_dim"],
            "num_query_groups": own.get("num_key_value_heads") or config["num_key_value_heads"],
        }


class Gemma4Unified(Gemma4):
    defaults = {
        **Gemma4.defaults,
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
    }
