"""Small random models of the families that we serve, saved as their publishers would."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken, Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE

from tests.support.writers import Compressed

SPECIAL = [
    *("<|endoftext|>", "<|im_start|>", "<|im_end|>"),
    *("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"),
]
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
TOKEN = {text: 256 + i for i, text in enumerate(SPECIAL + TAGS)}
VOCABULARY = 272  # No multiple of 64, so vLLM pads it.
ECHO = VOCABULARY - 1  # After this token a hybrid repeats it, so every draft is accepted.
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'text' %}{{ part.text }}"
    "{% else %}<|vision_start|><|image_pad|><|vision_end|>{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)

DENSE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "bos_token_id": None,
    "eos_token_id": TOKEN["<|im_end|>"],
}
DELTANET = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 256,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
}
MROPE = {
    "rope_type": "default",
    "rope_theta": 1e7,
    "partial_rotary_factor": 0.25,
    "mrope_section": [11, 11, 10],
    "mrope_interleaved": True,
}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 4, "moe_intermediate_size": 128}
SHARED_EXPERT = {**EXPERTS, "shared_expert_intermediate_size": 128}
VISION = {"depth": 1, "hidden_size": 64, "intermediate_size": 80, "num_heads": 4}

FAMILIES = {
    "llama": ("Llama", {"attention_bias": True, "mlp_bias": True}),
    "qwen3": ("Qwen3", {"head_dim": 128}),
    "granite": (
        "Granite",
        {
            "hidden_size": 512,
            "tie_word_embeddings": True,
            "attention_multiplier": 0.11,
            "logits_scaling": 32.0,
            "embedding_multiplier": 0.1,
        },
    ),
    "mistral": ("Mistral", {"sliding_window": 40}),
    "phi3": ("Phi3", {"hidden_size": 384, "pad_token_id": None}),
    "qwen3_moe": ("Qwen3Moe", {**EXPERTS, "head_dim": 128, "norm_topk_prob": True}),
    "qwen3_next": ("Qwen3Next", {**DELTANET, **SHARED_EXPERT}),
    "hybrid": ("Qwen3_5", {**DELTANET, "rope_parameters": MROPE}),
    "hybrid_moe": ("Qwen3_5Moe", {**DELTANET, **SHARED_EXPERT, "rope_parameters": MROPE}),
}


def model_config(family, vision=VISION, **changes):
    """Not through AutoConfig, where vLLM puts classes of its own."""
    name, own = FAMILIES[family]
    text = {**DENSE, **own, **changes}
    if not family.startswith("hybrid"):
        return getattr(transformers, f"{name}Config")(**text)
    return getattr(transformers, f"{name}Config")(
        text_config=getattr(transformers, f"{name}TextConfig")(**text),
        vision_config=getattr(transformers, f"{name}VisionConfig")(
            **vision, out_hidden_size=text["hidden_size"]
        ),
        image_token_id=TOKEN["<|image_pad|>"],
        video_token_id=TOKEN["<|video_pad|>"],
        vision_start_token_id=TOKEN["<|vision_start|>"],
        vision_end_token_id=TOKEN["<|vision_end|>"],
    )


def model_class(config):
    head = "ForConditionalGeneration" if hasattr(config, "vision_config") else "ForCausalLM"
    return getattr(transformers, type(config).__name__.replace("Config", head))


def write_tokenizer(folder):
    """One token a byte, and the processor's settings of Qwen3.6."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    core.add_special_tokens(SPECIAL)
    spare = [f"<spare{i}>" for i in range(VOCABULARY - 256 - len(TOKEN))]
    core.add_tokens([AddedToken(text, normalized=False) for text in TAGS + spare])
    tokenizer = transformers.Qwen2Tokenizer(tokenizer_object=core, eos_token="<|im_end|>")
    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.save_pretrained(folder)
    patches = {"patch_size": 16, "temporal_patch_size": 2, "merge_size": 2}
    common = {
        **patches,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
        "processor_class": "Qwen3VLProcessor",
    }
    for name, own, least, most in (
        ("preprocessor", {"image_processor_type": "Qwen2VLImageProcessorFast"}, 65536, 16777216),
        ("video_preprocessor", {"video_processor_type": "Qwen3VLVideoProcessor"}, 4096, 25165824),
    ):
        size = {"shortest_edge": least, "longest_edge": most}
        (folder / f"{name}_config.json").write_text(json.dumps({**common, **own, "size": size}))


def _random_like(name, tensor):
    """Every part of the model matters to its output, and the last token matters most."""
    noise = torch.randn(tensor.shape)
    if tensor.dim() == 1:
        centre = -3 if "A_log" in name else 0 if "bias" in name else tensor
        return centre + noise * (1 if "A_log" in name else 0.1)
    if "embed_tokens" in name:
        return noise
    # A decisive router keeps fp16 from tipping an expert that matters in or out.
    gains = {"lm_head": 2, "mlp.gate.": 3, "o_proj": 0.3, "out_proj": 0.3, "down_proj": 0.3}
    gain = next((gain for part, gain in gains.items() if part in name), 1)
    return noise * gain / tensor[0].numel() ** 0.5


def _draft_head(tensors):
    """An MTP head that guesses from the last token alone, and so is right some of the time."""
    prefix, hidden = "model.language_model.layers.1.", tensors["lm_head.weight"].shape[1]
    head = {
        name.replace(prefix, "mtp.layers.0."): tensor * (0.1 if tensor.dim() > 1 else 1)
        for name, tensor in tensors.items()
        if name.startswith(prefix)
    }
    norms = ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding")
    head |= {f"mtp.{norm}.weight": torch.zeros(hidden) for norm in norms}
    return head | {"mtp.fc.weight": torch.eye(hidden, 2 * hidden)}


def write_plain(folder, family, **changes):
    """Returns the tensors by their names in the file."""
    torch.manual_seed(0)
    config = model_config(family, **changes)
    model_class(config)(config).bfloat16().save_pretrained(folder)
    write_tokenizer(folder)
    file = folder / "model.safetensors"
    tensors = {name: _random_like(name, tensor) for name, tensor in load_file(file).items()}
    if family.startswith("hybrid"):
        tensors |= _draft_head(tensors)
        tensors["lm_head.weight"][ECHO] = (
            0.04 * tensors["model.language_model.embed_tokens.weight"][ECHO]
        )
    tensors = {name: tensor.half() for name, tensor in tensors.items()}
    save_file(tensors, file, {"format": "pt"})
    return tensors


def write_27b_config(folder, ranks=1):
    """Qwen3.6-27B as far as it is known without its files: everything but the weights.

    With more ranks, a model of one rank's shapes. It keeps the whole vision tower.
    """
    config = model_config(
        "hybrid",
        vision={},
        vocab_size=248320 // ranks,
        hidden_size=5120,
        intermediate_size=17408 // ranks,
        num_hidden_layers=64,
        layer_types=(["linear_attention"] * 3 + ["full_attention"]) * 16,
        num_attention_heads=24 // ranks,
        num_key_value_heads=4 // ranks,
        linear_num_key_heads=16 // ranks,
        linear_num_value_heads=48 // ranks,
        max_position_embeddings=262144,
    )
    config.architectures, config.dtype = ["Qwen3_5ForConditionalGeneration"], "bfloat16"
    ignored = [
        f"model.language_model.layers.{i}.linear_attn.in_proj_{x}" for i in range(64) for x in "ab"
    ]
    config.quantization_config = Compressed().config([*ignored, "re:.*visual", "lm_head", "mtp.fc"])
    config.save_pretrained(folder)
    write_tokenizer(folder)
