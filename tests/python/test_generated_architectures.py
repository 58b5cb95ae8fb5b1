"""Tiny seeded models of many architectures give the tokens of `model.generate`, padded and past their windows."""

import pytest
import torch
import transformers as hf
from agreement import device_options, needs_fusee
from test_generate import generate, left_padded, prompts
from test_models import LANGUAGE, scrambled

import fusee

pytestmark = [needs_fusee, pytest.mark.usefixtures("no_grad")]

# A config gets those of these sizes that it has.
SIZES = {
    **dict.fromkeys(("hidden_size", "d_model", "n_embd", "word_embed_proj_dim"), 64),
    **dict.fromkeys(("intermediate_size", "ffn_dim", "d_ff", "encoder_ffn_dim", "decoder_ffn_dim"), 96),
    **dict.fromkeys(("num_attention_heads", "n_head", "num_heads", "encoder_attention_heads"), 4),
    **dict.fromkeys(("decoder_attention_heads", "num_experts", "num_local_experts", "n_routed_experts"), 4),
    **dict.fromkeys(("num_hidden_layers", "n_layer", "num_layers", "encoder_layers", "decoder_layers"), 2),
    **dict.fromkeys(("num_decoder_layers", "num_key_value_heads", "num_experts_per_tok", "linear_num_key_heads"), 2),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"), 32),
    **dict.fromkeys(("head_dim", "d_kv", "linear_key_head_dim", "linear_value_head_dim"), 16),
    **dict.fromkeys(("rotary_dim", "sliding_window", "state_size", "mamba_d_state", "hidden_size_per_layer_input"), 8),
    **dict.fromkeys(("n_group", "topk_group", "n_groups", "mamba_n_groups", "first_k_dense_replace"), 1),
    "linear_num_value_heads": 4,
    "vocab_size_per_layer_input": LANGUAGE["vocab_size"],
}
LATENT = dict(kv_lora_rank=16, q_lora_rank=32, qk_rope_head_dim=8, qk_nope_head_dim=16, v_head_dim=16)
LATENT |= dict(num_key_value_heads=4, head_dim=8)
SCAN = dict(mamba_n_heads=8, mamba_d_head=16, mamba_chunk_size=16)
LINEAR = ["linear_attention", "full_attention"]
PLAIN = """
    bart bloom codegen cohere2 ernie4_5 exaone4 falcon gemma2 glm4 gpt_bigcode gpt_neox gpt_neox_japanese gpt_oss gptj
    granite granitemoe helium mistral mixtral nemotron olmo2 olmo3 olmoe opt persimmon phi phi3 qwen2 qwen2_moe
    qwen3_moe smollm3 stablelm starcoder2 xglm lfm2 qwen3_next qwen3_5_text mamba falcon_mamba
""".split()
DECODERS = {kind: {} for kind in PLAIN} | {
    "lfm2": dict(layer_types=["conv", "full_attention"]),
    "mamba2": dict(num_heads=8, chunk_size=16),
    "jamba": dict(attn_layer_period=2, attn_layer_offset=1, use_mamba_kernels=False),
    "bamba": dict(SCAN, attn_layer_indices=[1]),
    "falcon_h1": dict(SCAN, mamba_d_ssm=128),
    "granitemoehybrid": dict(SCAN, layer_types=LINEAR),
    "gemma4_text": dict(global_head_dim=32),
    "llama4_text": dict(attention_chunk_size=8, intermediate_size_mlp=96, no_rope_layers=[1, 0]),
    "deepseek_v3": LATENT,
    "minicpm3": LATENT,
    "llama": dict(max_position_embeddings=24, rope_parameters=dict(rope_type="dynamic", rope_theta=1e4, factor=4.0)),
}
WITH_ENCODERS = ["t5", "mt5", "umt5", "bart", "mbart", "marian", "pegasus", "m2m_100"]
QUICK = {"bloom", "mistral", "lfm2", "mamba", "mamba2", "gemma4_text", "minicpm3", "llama", "t5", "marian"}


def cases(kinds):
    return [pytest.param(kind, marks=[] if kind in QUICK else pytest.mark.slow) for kind in kinds]


def build(kind, auto=hf.AutoModelForCausalLM, **own):
    if kind not in hf.CONFIG_MAPPING:
        pytest.skip("this version of transformers lacks it")
    usual = hf.AutoConfig.for_model(kind).to_dict()
    settings = {name: size for name, size in SIZES.items() if name in usual}
    if usual.get("layer_types"):
        settings["layer_types"] = (list(dict.fromkeys(usual["layer_types"])) * 2)[:2]
    config = hf.AutoConfig.for_model(kind, **settings | LANGUAGE | own, pad_token_id=0, tie_word_embeddings=False)
    return scrambled(auto.from_config(config))


@pytest.mark.parametrize("kind", cases(DECODERS))
def test_a_padded_batch_and_requests_that_share_steps(kind):
    model, tokens = build(kind, **DECODERS[kind]), left_padded(3, 21)
    settings = {"max_new_tokens": 50, "eos_token_id": None, "forced_eos_token_id": None}
    # These scans solve triangular systems, which run in PyTorch.
    options = {"fallback": kind in ("qwen3_next", "qwen3_5_text"), **device_options()}
    want = model.generate(tokens, attention_mask=tokens != 0, **settings)
    assert fusee.generate(model, tokens, attention_mask=tokens != 0, **settings, **options).tolist() == want.tolist()
    engine, rows = fusee.Engine(model, **options), [row[row != 0] for row in tokens]
    requests = [engine.submit(row, **settings) for row in rows]
    for row, request in zip(rows, requests, strict=True):
        assert list(request) == model.generate(row[None], **settings)[0, len(row) :].tolist()


@pytest.mark.parametrize("kind", cases(WITH_ENCODERS))
def test_an_encoder_and_a_decoder(kind):
    model, tokens = build(kind, hf.AutoModelForSeq2SeqLM, decoder_start_token_id=1), left_padded(3, 12)
    tokens[0, 1:] = 0
    for settings in ({}, {"num_beams": 3}, {"decoder_input_ids": prompts(3, 4)}):
        settings = settings | {"attention_mask": (tokens != 0).long(), "max_new_tokens": 20}
        assert generate(model, tokens, **settings).tolist() == model.generate(tokens, **settings).tolist()
    engine, rows = fusee.Engine(model, fallback=False, **device_options()), [row[row != 0] for row in tokens]
    requests = [engine.submit(row, max_new_tokens=9) for row in rows]
    for row, request in zip(rows, requests, strict=True):
        assert list(request) == model.generate(row[None], max_new_tokens=9)[0, 1:].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("beams", [1, 4])
def test_t5_small(beams):
    name, device = "google-t5/t5-small", torch.empty(0).device
    model, tokenizer = hf.AutoModelForSeq2SeqLM.from_pretrained(name).to(device), hf.AutoTokenizer.from_pretrained(name)
    texts = ["translate English to German: The ferry leaves at seven.", "translate English to French: Good morning."]
    inputs = dict(tokenizer(texts, return_tensors="pt", padding=True), num_beams=beams, max_new_tokens=30)
    assert generate(model, **inputs).tolist() == model.generate(**inputs).tolist()


@pytest.mark.parametrize(
    "kind", ["t5", pytest.param("mamba", marks=pytest.mark.slow), pytest.param("lfm2", marks=pytest.mark.slow)]
)
def test_inputs_embeds(kind):
    model = (
        build(kind, hf.AutoModelForSeq2SeqLM, decoder_start_token_id=1)
        if kind == "t5"
        else build(kind, **DECODERS[kind])
    )
    embeddings = torch.randn(2, 9, model.config.hidden_size)
    given = {
        "inputs_embeds": embeddings,
        "attention_mask": left_padded(2, 9) != 0,
        "max_new_tokens": 9,
        "eos_token_id": None,
    }
    assert generate(model, **given).tolist() == model.generate(**given).tolist()


def test_an_encoder_gets_no_mask_unless_it_is_given_one():
    model, tokens = build("t5", hf.AutoModelForSeq2SeqLM, decoder_start_token_id=1), left_padded(3, 12)
    settings = {"max_new_tokens": 9, "eos_token_id": 2}
    assert generate(model, tokens, **settings).tolist() == model.generate(tokens, **settings).tolist()
    with pytest.raises(IndexError, match="has the token -1"):
        generate(model, tokens - 1)
