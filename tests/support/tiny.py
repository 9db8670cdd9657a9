"""Tiny random models of the real classes. Norm gains are random, so that a wrong hook shows."""

import base64
import json
from pathlib import Path

import torch
import transformers as tf
from mistral_common.tokens.tokenizers.tekken import Tekkenizer
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

D_MODEL, N_LAYERS = 32, 4
BOS, EOS, PAD = 256, 257, 258

# Spelled out here, apart from the package's own table.
MLPS = {
    "gpt2": "transformer.h.{}.mlp",
    "llama": "model.layers.{}.mlp",
    "qwen2": "model.layers.{}.mlp",
    "qwen3": "model.layers.{}.mlp",
    "qwen3_5": "model.language_model.layers.{}.mlp",
    "qwen3_5_text": "model.layers.{}.mlp",
    "gemma2": "model.layers.{}.mlp",
    "gemma3_text": "model.layers.{}.mlp",
    "gemma3": "model.language_model.layers.{}.mlp",
    "granite": "model.layers.{}.mlp",
    "granite4": "model.layers.{}.shared_mlp",
    "mistral3": "model.language_model.layers.{}.mlp",
}

TEMPLATE = (
    "{% if tools %}<|turn|>tools\n{{ tools | tojson }}<|end|>\n{% endif %}"
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}<|call|>{{ call.function.name }}"
    "{% for name, value in call.function.arguments.items() %} {{ name }}={{ value }}{% endfor %}"
    "{% endfor %}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
QWEN_TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}{% if m.role not in ['system', 'user', 'assistant', 'tool'] %}"
    "{{ raise_exception('Unexpected role') }}{% endif %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call><function={{ call.function.name }}>"
    "{% for name, value in call.function.arguments.items() %}<parameter={{ name }}>{{ value }}"
    "{% endfor %}</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def tokenizer():
    """One token for each byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<|start|>", "<|end|>", "<|pad|>", "<|turn|>", "<|call|>"])
    marks = {"bos_token": "<|start|>", "eos_token": "<|end|>", "pad_token": "<|pad|>"}
    return tf.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=TEMPLATE, **marks)


def qwen_tokenizer():
    """Qwen3.5's kind: no BOS, and a template with calls in XML that refuses other roles."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    letters = [*alphabet, "<|im_start|>", "<|im_end|>", "<|endoftext|>"]
    made = tf.Qwen2Tokenizer(
        {letter: i for i, letter in enumerate(letters)},
        [],
        eos_token="<|im_end|>",
        chat_template=QWEN_TEMPLATE,
    )
    made.add_tokens(["<|im_start|>", "<tool_call>", "</tool_call>"], special_tokens=True)
    return made


def save_tekken(folder):
    """Mistral-Small-3.2's kind: version 11 of Tekken, whose control tokens come first."""
    controls = [token["token_str"].value for token in Tekkenizer.DEPRECATED_SPECIAL_TOKENS]
    controls += ["[ARGS]", "[CALL_ID]"]
    sizes = {"default_vocab_size": 256 + len(controls), "default_num_special_tokens": len(controls)}
    tekken = {
        "config": {"pattern": "(?s).", "num_vocab_tokens": 256, "version": "v11", **sizes},
        "vocab": [
            {"rank": i, "token_bytes": base64.b64encode(bytes([i])).decode(), "token_str": None}
            for i in range(256)
        ],
        "special_tokens": [
            {"rank": i, "token_str": text, "is_control": True} for i, text in enumerate(controls)
        ],
    }
    Path(folder, "tekken.json").write_text(json.dumps(tekken))
    return str(Path(folder, "tekken.json"))


def _untrained(name):
    ids = {"vocab_size": 264, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": PAD}
    text = ids | {
        "hidden_size": D_MODEL,
        "intermediate_size": 48,
        "num_hidden_layers": N_LAYERS,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
    }
    granite = text | {"residual_multiplier": 0.22, "embedding_multiplier": 12.0}
    granite |= {"logits_scaling": 4.0} if "experts" in name else {}
    recurrent = text | {
        "head_dim": 32,
        "layer_types": ["linear_attention"] * (N_LAYERS - 1) + ["full_attention"],
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e4,
            "partial_rotary_factor": 0.25,
            "mrope_section": [2, 1, 1],
        },
    }
    eye = {"hidden_size": 16, "intermediate_size": 16}
    match name:
        case "gpt2":
            sizes = {"n_embd": D_MODEL, "n_layer": N_LAYERS, "n_head": 4, "n_positions": 512}
            return tf.GPT2LMHeadModel(tf.GPT2Config(**ids, **sizes, n_ctx=512))
        case "llama":
            return tf.LlamaForCausalLM(tf.LlamaConfig(**text))
        case "qwen2":
            return tf.Qwen2ForCausalLM(tf.Qwen2Config(**text))
        case "qwen3":
            return tf.Qwen3ForCausalLM(tf.Qwen3Config(**text, head_dim=8))
        case "gemma2":
            return tf.Gemma2ForCausalLM(tf.Gemma2Config(**text, head_dim=8, sliding_window=48))
        case "gemma3_text":
            return tf.Gemma3ForCausalLM(tf.Gemma3TextConfig(**text, head_dim=8))
        case "gemma3":
            eye |= {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}
            config = tf.Gemma3Config(
                text_config=text | {"head_dim": 8, "tie_word_embeddings": False},
                vision_config=eye,
                mm_tokens_per_image=4,
                tie_word_embeddings=False,
            )
            return tf.Gemma3ForConditionalGeneration(config)
        case "olmo2":
            return tf.Olmo2ForCausalLM(tf.Olmo2Config(**text))
        case "gpt_neox":
            return tf.GPTNeoXForCausalLM(tf.GPTNeoXConfig(**text | {"num_key_value_heads": 4}))
        case "phi":
            return tf.PhiForCausalLM(tf.PhiConfig(**text))
        case "phi3":
            return tf.Phi3ForCausalLM(tf.Phi3Config(**text))
        case "olmo":
            return tf.OlmoForCausalLM(tf.OlmoConfig(**text))
        case "mixtral":
            return tf.MixtralForCausalLM(tf.MixtralConfig(**text, num_local_experts=4))
        case "gpt_oss":
            return tf.GptOssForCausalLM(tf.GptOssConfig(**text, num_local_experts=4, head_dim=8))
        case "opt":
            return tf.OPTForCausalLM(tf.OPTConfig(**text, ffn_dim=48, word_embed_proj_dim=D_MODEL))
        case "bloom":
            return tf.BloomForCausalLM(tf.BloomConfig(**ids, hidden_size=32, n_layer=4, n_head=4))
        case "falcon":
            return tf.FalconForCausalLM(tf.FalconConfig(**text))
        case "bamba":
            sizes = {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16}
            return tf.BambaForCausalLM(tf.BambaConfig(**text, **sizes, attn_layer_indices=[1, 3]))
        case "mamba":
            return tf.MambaForCausalLM(tf.MambaConfig(**text))
        case "qwen3_5_text":
            return tf.Qwen3_5ForCausalLM(tf.Qwen3_5TextConfig(**recurrent))
        case "qwen3_5":
            eye |= {"depth": 1, "num_heads": 2, "out_hidden_size": D_MODEL}
            config = tf.Qwen3_5Config(text_config=recurrent, vision_config=eye)
            return tf.Qwen3_5ForConditionalGeneration(config)
        case "granite":
            return tf.GraniteForCausalLM(tf.GraniteConfig(**granite))
        case "granite4" | "granite4_mamba" | "granite4_experts":
            config = tf.GraniteMoeHybridConfig(
                **granite,
                shared_intermediate_size=48,
                num_local_experts=4 if "experts" in name else 0,
                layer_types=[
                    "mamba" if "mamba" in name and i % 2 else "attention" for i in range(N_LAYERS)
                ],
                position_embedding_type="rope",
                mamba_n_heads=4,
                mamba_d_state=8,
                mamba_chunk_size=32,
            )
            return tf.GraniteMoeHybridForCausalLM(config)
        case "mistral3":
            eye |= {"model_type": "pixtral", "num_hidden_layers": 1, "num_attention_heads": 2}
            text |= {"model_type": "mistral", "head_dim": 16, "sliding_window": None}
            text |= {"vocab_size": 278, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
            config = tf.Mistral3Config(
                text_config=text, vision_config=eye, tie_word_embeddings=False
            )
            return tf.Mistral3ForConditionalGeneration(config)


@torch.no_grad()
def model(name, seed=0):
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        built = _untrained(name).eval()
        for key, weight in built.named_parameters():
            if weight.ndim == 2 or "experts" in key or key.endswith(".bias"):
                weight.normal_(std=0.15)
            elif "norm" in key or "ln_" in key:
                weight += torch.rand_like(weight) - 0.4
    return built


def save_model(name, folder, seed=0):
    if name in ("mistral3", "qwen3_5"):
        return _save_as_released(name, Path(folder), seed)
    model(name, seed).save_pretrained(folder)
    (qwen_tokenizer() if name == "qwen3_5_text" else tokenizer()).save_pretrained(folder)
    return folder


def _save_as_released(name, folder, seed):
    """In shards, with the files and tensors that the real repositories have and lack."""
    model(name, seed).save_pretrained(folder, max_shard_size="100KB")
    if name == "mistral3":
        config = json.loads((folder / "config.json").read_text())
        del config["tie_word_embeddings"], config["text_config"]["tie_word_embeddings"]
        (folder / "config.json").write_text(json.dumps(config))
        save_file({"tok_embeddings.weight": torch.zeros(1)}, folder / "consolidated.safetensors")
        (folder / "params.json").write_text(json.dumps({"dim": D_MODEL}))
        save_tekken(folder)
        return folder
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    shard = index["weight_map"]["mtp.fc.weight"] = min(index["weight_map"].values())
    draft_head = {"mtp.fc.weight": torch.zeros(D_MODEL, 2 * D_MODEL)}
    save_file(load_file(folder / shard) | draft_head, folder / shard, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "preprocessor_config.json").write_text('{"processor_class": "Qwen3VLProcessor"}')
    qwen_tokenizer().save_pretrained(folder)
    return folder
