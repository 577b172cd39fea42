import gc
import logging
import shutil
import weakref
from unittest import mock

import pytest
import safetensors.torch
import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    BitsAndBytesConfig,
    FineGrainedFP8Config,
    TorchAoConfig,
    modeling_utils,
)
from transformers.quantizers import AutoQuantizationConfig

import welter
import welter.torch as wt
from support import (
    ARCHITECTURES,
    assert_near,
    assert_same_bits,
    assert_same_weights,
    auto_class,
    edit_config,
    flip_bit,
    logits_of,
    packed_names,
    random_tokens,
    save_and_pack,
    small_model,
    watch_decoded_bytes,
)
from welter.torch.files import StoredTensor

load = AutoModelForCausalLM.from_pretrained
EXACT = {"quantization_config": wt.WelterConfig(exact=True)}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_sharded_bundle_loads_packed_with_equal_weights_and_logits(device, architecture, tmp_path):
    original, bundle = save_and_pack(small_model(architecture), tmp_path, max_shard_size="500KB")
    load = auto_class(architecture).from_pretrained
    reference = load(original, device_map=device)
    model, problems = load(bundle, device_map=device, output_loading_info=True, **EXACT)

    assert not any(problems.values())
    parameters = reference.named_parameters(remove_duplicate=False)
    assert packed_names(model) >= {name for name, weight in parameters if weight.numel() >= 128 * 256} - {
        "transformer.wpe.weight"
    }
    assert_same_weights(model, reference)
    assert_same_bits(logits_of(model), logits_of(reference))
    prompt = {"inputs": random_tokens(device=device), "max_new_tokens": 3, "pad_token_id": 0}
    assert torch.equal(model.generate(**prompt), reference.generate(**prompt))
    for layout in ("palette", "huffman"):
        assert_near(logits_of(wt.compress(model, layout)), logits_of(reference))


@pytest.mark.parametrize("architecture", ["mixtral", "qwen3_moe"])
def test_experts_stored_as_3d_tensors(device, architecture, tmp_path):
    original, bundle = save_and_pack(small_model(architecture), tmp_path, save_original_format=False)
    assert "model.layers.0.mlp.experts.down_proj" in wt.load_file(bundle)
    model, reference = load(bundle, device_map=device), load(original, device_map=device)
    assert "model.layers.0.mlp.experts.down_proj" in packed_names(model)
    assert_same_weights(model, reference)
    assert_near(logits_of(model), logits_of(reference))


@pytest.mark.parametrize("head", ["absent", "duplicate", "different"])
def test_a_tied_head_is_held_once_unless_it_differs(device, head, llama, tmp_path):
    folder = shutil.copytree(llama[0], tmp_path / "model")
    tensors = safetensors.torch.load_file(llama[0] / "model.safetensors")
    if head != "absent":
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] * (1 if head == "duplicate" else -1)
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    welter.pack(folder, tmp_path / "bundle")

    model = load(tmp_path / "bundle", device_map=device, **EXACT)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (head != "different")
    assert isinstance(model.lm_head, wt.PackedLinear) and model.lm_head.layout == "palette"
    assert_same_bits(logits_of(model), logits_of(load(folder, device_map=device)))


@pytest.mark.parametrize("dtype_in_config", [True, False])
def test_a_float32_model_loads_as_it_was_and_warns_only_if_packing_was_asked_for(dtype_in_config, tmp_path, caplog):
    reference = small_model("gpt2", torch.float32)
    reference.save_pretrained(tmp_path / "model")
    if not dtype_in_config:
        edit_config(tmp_path / "model", dtype=None)
    welter.pack(tmp_path / "model", tmp_path / "bundle")
    with caplog.at_level(logging.WARNING, "welter"):
        model = load(tmp_path / "bundle")
        assert not [record for record in caplog.records if record.name == "welter"]
        load(tmp_path / "model", quantization_config=wt.WelterConfig())
    (line,) = (record.message for record in caplog.records if record.name == "welter")
    assert "packed 0 weights" in line and "MB of torch.float32" in line
    assert_same_weights(model, reference)
    assert packed_names(load(tmp_path / "bundle", dtype=torch.bfloat16))


def test_an_ordinary_checkpoint_is_packed_as_it_loads(device, llama):
    options = wt.WelterConfig("huffman", only="*.mlp.up_proj")
    model = load(llama[0], device_map=device, quantization_config=options)
    assert packed_names(model) == {f"model.layers.{layer}.mlp.up_proj.weight" for layer in (0, 1)}
    assert model.model.layers[0].mlp.up_proj.layout == "huffman"
    assert_same_weights(model, load(llama[0]))


@pytest.mark.parametrize("merge", [False, True])
@pytest.mark.parametrize("architecture", ["gemma", "gpt2", "mixtral"])
def test_an_export_is_an_ordinary_model_that_can_be_packed_again(device, architecture, merge, tmp_path):
    original, bundle = save_and_pack(small_model(architecture), tmp_path)
    load(bundle, device_map=device, quantization_config=wt.WelterConfig(merge=merge)).save_pretrained(
        tmp_path / "saved"
    )
    saved, expected = wt.load_file(tmp_path / "saved"), wt.load_file(original)
    assert saved.keys() == expected.keys()
    welter.pack(tmp_path / "saved", tmp_path / "repacked")
    for folder in ("saved", "repacked"):
        model = load(tmp_path / folder)
        assert bool(packed_names(model)) == (folder == "repacked")
        assert_same_weights(model, load(original))


def test_a_compressed_model_saves_as_an_ordinary_one(llama, tmp_path):
    wt.compress(load(llama[0]), merge=True).save_pretrained(tmp_path)
    assert_same_weights(load(tmp_path), load(llama[0]))


def test_a_shape_that_disagrees_with_the_config_is_refused_unless_that_is_waived(llama):
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        load(llama[1], intermediate_size=512)
    options = {"intermediate_size": 512, "ignore_mismatched_sizes": True, "output_loading_info": True}
    model, problems = load(llama[1], **options)
    assert problems == load(llama[0], **options)[1] and problems["mismatched_keys"]
    assert "model.layers.0.self_attn.q_proj.weight" in packed_names(model)
    assert logits_of(model).isfinite().all()


@pytest.mark.parametrize("architecture", ["llama", "mixtral"])
def test_the_bf16_model_never_exists_and_the_packed_one_is_freed(device, architecture, tmp_path, monkeypatch):
    _, bundle = save_and_pack(small_model(architecture, num_hidden_layers=4), tmp_path)
    held_bytes = watch_decoded_bytes(StoredTensor, monkeypatch)
    model = load(bundle, device_map=device)
    assert max(held_bytes) <= 2 * max(2 * weight.numel() for weight in model.parameters())

    logits_of(model)
    packed = weakref.ref(model.lm_head.weight._storage.handle.untyped_storage())
    del model
    gc.collect()
    assert packed() is None


def test_a_bundle_loads_by_its_name_on_the_hub(llama, cached_repository):
    model = load(cached_repository("owner/bundle", llama[1]), **EXACT)
    assert "lm_head.weight" in packed_names(model)
    assert_same_bits(logits_of(model), logits_of(load(llama[0])))


def test_a_corrupt_download_does_not_load(device, llama, tmp_path):
    file = shutil.copytree(llama[1], tmp_path / "bundle") / "model.safetensors"
    flip_bit(file)
    with pytest.raises(welter.Error, match=r"model\.safetensors"):
        load(file.parent, device_map=device)


def test_an_fp8_model_loads_through_its_own_quantiser(llama, tmp_path):
    folder = shutil.copytree(llama[0], tmp_path / "model")
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    for name in [name for name in tensors if "_proj" in name]:
        tensors[f"{name}_scale_inv"] = torch.rand([side // 128 for side in tensors[name].shape]) / 1000
        tensors[name] = (tensors[name] * 2000).to(torch.float8_e4m3fn)
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    welter.pack(folder, tmp_path / "bundle")
    options = {"quantization_config": FineGrainedFP8Config(dequantize=True)}
    model = load(tmp_path / "bundle", **options)
    assert_same_weights(model, load(folder, **options))
    assert 0 < model.model.layers[0].mlp.up_proj.weight.abs().max() < 1  # The scales were applied.


@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_other_quantisers_get_their_own_settings(method):
    theirs = {"quant_method": method, "bits": 4, "group_size": 64}
    config = AutoQuantizationConfig.from_dict({"quant_method": "welter", "original": theirs})
    assert config.to_dict() == AutoQuantizationConfig.from_dict(theirs).to_dict()


def test_a_quantised_text_part_is_not_taken_for_bf16(llama):
    config, text = AutoConfig.from_pretrained(llama[1]), AutoConfig.from_pretrained(llama[0])
    text.quantization_config = {"quant_method": "fp8"}
    with mock.patch.object(type(config), "get_text_config", return_value=text):
        quantizer, *_ = modeling_utils.get_hf_quantizer(config, FineGrainedFP8Config(dequantize=True), None, True, {})
    assert quantizer.quantization_config.quant_method == "fp8" and quantizer.pre_quantized


@pytest.mark.parametrize("architecture", ["qwen3", "mixtral"])
def test_torchao_quantises_a_bundle_as_it_does_the_original(architecture, tmp_path):
    int8 = pytest.importorskip("torchao.quantization").Int8WeightOnlyConfig
    folders = save_and_pack(small_model(architecture), tmp_path, max_shard_size="500KB")
    reference, model = (load(folder, quantization_config=TorchAoConfig(int8(version=2))) for folder in folders)
    assert type(model.model.layers[0].self_attn.q_proj.weight).__name__ == "Int8Tensor" and not packed_names(model)
    assert_same_bits(logits_of(model), logits_of(reference))


def test_bitsandbytes_quantises_a_bundle_as_it_does_the_original(llama):
    pytest.importorskip("bitsandbytes")
    options = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True), "device_map": "cpu"}
    reference, model = (load(folder, **options) for folder in llama)
    assert type(model.model.layers[0].self_attn.q_proj.weight).__name__ == "Params4bit"
    assert_same_bits(logits_of(model), logits_of(reference))


def test_device_map_auto_plans_with_packed_sizes(tmp_path):
    reference = small_model(num_hidden_layers=12)
    _, bundle = save_and_pack(reference, tmp_path)
    bf16_bytes = wt.weight_bytes(reference)
    model = load(bundle, device_map="auto", max_memory={"cpu": int(0.9 * bf16_bytes)})
    assert 0.7 * bf16_bytes < model.get_memory_footprint() < 0.8 * bf16_bytes
    smaller = load(bundle, device_map="auto", max_memory={"cpu": int(0.6 * bf16_bytes)}, **EXACT)
    assert {"cpu", "disk"} == set(smaller.hf_device_map.values())
    assert_same_bits(logits_of(smaller), logits_of(wt.compress(model, exact=True)))


def test_offloaded_layers_stay_packed_and_distinct(device, llama):
    from accelerate import cpu_offload

    model = cpu_offload(load(llama[1], **EXACT), execution_device=torch.device(device))
    seen = []
    layer = model.model.layers[1].mlp.up_proj
    layer._old_forward = lambda x: seen.append(type(layer.weight)) or wt.PackedLinear.forward(layer, x)
    tokens = random_tokens(device=device)
    assert_same_bits(logits_of(model, tokens), logits_of(load(llama[0], device_map=device), tokens))
    assert seen == [wt.PackedTensor] and layer.weight.is_meta


@pytest.mark.gpu
@pytest.mark.parametrize("head_device", [0, "cpu"])
def test_a_device_map_may_leave_layers_on_the_cpu(llama, head_device):
    device_map = dict.fromkeys(["model.layers.0", "model.norm", "model.rotary_emb"], 0) | {"model.layers.1": "cpu"}
    device_map |= dict.fromkeys(["model.embed_tokens", "lm_head"], head_device)
    tokens = random_tokens(device="cuda")
    model = load(llama[1], device_map=device_map, **EXACT)
    assert_same_bits(logits_of(model, tokens), logits_of(load(llama[0], device_map="cuda"), tokens))


def test_the_vocabulary_can_grow(llama):
    model, reference = load(llama[1]), load(llama[0])
    model.resize_token_embeddings(300, mean_resizing=False)
    assert "lm_head.weight" in packed_names(model)
    assert_near(logits_of(model)[..., :256], logits_of(reference))


def test_dequantize_gives_an_ordinary_model(llama):
    model = load(llama[1]).dequantize()
    assert not packed_names(model)
    assert_same_bits(logits_of(model), logits_of(load(llama[0])))
