import copy
import json
import shutil

import pytest
import torch
from peft import LoraConfig

import welter
import welter.torch as wt
from support import assert_near, assert_same_bits, assert_same_weights, packed_names, save_and_pack, watch_decoded_bytes
from welter.torch.files import StoredTensor

diffusers = pytest.importorskip("diffusers")


def small_transformer():
    options = {"num_attention_heads": 4, "attention_head_dim": 64, "out_channels": 4, "num_layers": 1, "sample_size": 8}
    return diffusers.DiTTransformer2DModel(**options).eval()


def small_sd3():
    options = {"num_layers": 1, "attention_head_dim": 64, "num_attention_heads": 4, "caption_projection_dim": 256}
    return diffusers.SD3Transformer2DModel(**options, joint_attention_dim=8, pooled_projection_dim=8).bfloat16()


def load(folder, **options):
    return diffusers.DiTTransformer2DModel.from_pretrained(folder, torch_dtype=torch.bfloat16, **options)


@torch.no_grad()
def output_of(model, device="cpu", dtype=torch.bfloat16):
    x = torch.randn(1, 4, 8, 8, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    return model(x, torch.tensor([3], device=device), torch.tensor([1], device=device)).sample


@pytest.fixture(scope="module")
def dit(tmp_path_factory):
    torch.manual_seed(0)
    return save_and_pack(small_transformer().bfloat16(), tmp_path_factory.mktemp("dit"))


@pytest.mark.parametrize("max_shard_size", ["1GB", "1MB"])
def test_a_pipeline_loads_with_its_transformer_packed(device, max_shard_size, tmp_path):
    transformer = small_transformer()
    vae = diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4)
    pipeline = diffusers.DiTPipeline(transformer, vae, diffusers.DDIMScheduler()).to(torch.bfloat16)
    pipeline.save_pretrained(tmp_path / "model", max_shard_size=max_shard_size)
    pipeline.save_pretrained(tmp_path / "bundle", max_shard_size=max_shard_size, bundle=True)
    welter.verify(tmp_path / "bundle", against=tmp_path / "model")

    reference, packed = (
        diffusers.DiffusionPipeline.from_pretrained(tmp_path / name, torch_dtype=torch.bfloat16).to(device)
        for name in ("model", "bundle")
    )
    assert "transformer_blocks.0.attn1.to_q.weight" in packed_names(packed.transformer)
    assert_same_weights(packed.transformer, reference.transformer)
    assert_same_weights(packed.vae, reference.vae)

    def image(pipeline):
        return pipeline([1], num_inference_steps=2, output_type="np", generator=torch.Generator().manual_seed(0)).images

    assert abs(image(packed) - image(reference)).mean() < 0.01
    exact = diffusers.PipelineQuantizationConfig(quant_mapping={"transformer": wt.WelterConfig(exact=True)})
    options = {"torch_dtype": torch.bfloat16, "quantization_config": exact}
    packed = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "bundle", **options).to(device)
    assert packed_names(packed.transformer) and (image(packed) == image(reference)).all()

    packed.vae.save_pretrained(tmp_path / "bundle" / "vae")
    assert not welter.inspect(tmp_path / "bundle/vae/diffusion_pytorch_model.safetensors")["is_bundle"]
    assert welter.verify(tmp_path / "bundle")
    assert_same_weights(load(tmp_path / "bundle" / "transformer"), reference.transformer)


def test_a_shard_is_decoded_a_tensor_at_a_time(dit, monkeypatch):
    held_bytes = watch_decoded_bytes(StoredTensor, monkeypatch)
    model = load(dit[1])
    assert max(held_bytes) < 1.5 * max(2 * weight.numel() for weight in model.parameters())


def test_a_cast_model_is_an_ordinary_one(dit, tmp_path):
    for cast in (lambda model: model.float(), lambda model: model.to(torch.float32), lambda model: model.dequantize()):
        model = cast(load(dit[1]))
        assert not packed_names(model)
        assert_same_weights(model, load(dit[0]).to(model.dtype))
        model.save_pretrained(tmp_path)
        assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())


@pytest.mark.parametrize("source", [0, 1], ids=["ordinary", "bundle"])
def test_from_pretrained_takes_a_config(source, dit, tmp_path):
    model = load(dit[source], quantization_config=wt.WelterConfig("huffman", exact=True, only="*.attn1.to_q"))
    assert packed_names(model) == {"transformer_blocks.0.attn1.to_q.weight"}
    assert model.transformer_blocks[0].attn1.to_q.layout == "huffman"
    assert_same_bits(output_of(model), output_of(load(dit[0])))
    model.save_pretrained(tmp_path)
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())


@pytest.mark.parametrize("source", [0, 1], ids=["ordinary", "bundle"])
def test_from_single_file_takes_a_config(source, tmp_path):
    original = small_sd3()
    folder = save_and_pack(original, tmp_path)[source]
    options = {"config": str(folder), "torch_dtype": torch.bfloat16, "quantization_config": wt.WelterConfig()}
    model = type(original).from_single_file(str(folder / "diffusion_pytorch_model.safetensors"), **options)
    assert "transformer_blocks.0.attn.to_q.weight" in packed_names(model)
    assert_same_weights(model, original)


def test_a_budget_is_met(dit):
    sizes = [wt.weight_bytes(load(dit[1], quantization_config=wt.WelterConfig(name))) for name in ("huffman", "auto")]
    assert sizes[0] < wt.weight_bytes(load(dit[1], quantization_config=wt.WelterConfig(memory=sum(sizes) // 2)))
    assert wt.weight_bytes(load(dit[0], quantization_config=wt.WelterConfig(memory=sum(sizes) // 2))) <= sum(sizes) // 2


def test_a_delta_loads_from_a_base_that_has_moved(dit, tmp_path):
    tuned = load(dit[0])
    tuned.transformer_blocks[0].attn1.to_q.weight.data[0] += 1
    tuned.save_pretrained(tmp_path / "tuned")
    welter.pack(tmp_path / "tuned", tmp_path / "delta", base=shutil.copytree(dit[0], tmp_path / "base"))
    moved = (tmp_path / "base").rename(tmp_path / "moved")
    assert_same_weights(load(tmp_path / "delta", quantization_config=wt.WelterConfig(base=moved)), tuned)


def test_torchao_quantises_a_bundle_as_it_does_the_original(dit):
    int8 = pytest.importorskip("torchao.quantization").Int8WeightOnlyConfig
    reference, model = (load(folder, quantization_config=diffusers.TorchAoConfig(int8(version=2))) for folder in dit)
    assert type(model.transformer_blocks[0].attn1.to_q.weight).__name__ == "Int8Tensor"
    assert_same_bits(output_of(model), output_of(reference))
    assert packed_names(load(dit[1]))


def test_waiving_mismatched_sizes_loses_no_weight(dit):
    assert_same_weights(load(dit[1], ignore_mismatched_sizes=True), load(dit[0]))


def test_a_packed_lora_loads(tmp_path):
    base = small_sd3()
    tuned = copy.deepcopy(base)
    tuned.add_adapter(LoraConfig(r=64, target_modules=["to_q"], init_lora_weights=False))
    tuned.save_lora_adapter(tmp_path / "lora")
    assert welter.pack(tmp_path / "lora", tmp_path / "bundle")
    wt.compress(base).load_lora_adapter(tmp_path / "bundle", prefix=None, use_safetensors=True, adapter_name="default")
    assert_same_weights(base, tuned)


@pytest.mark.parametrize("to_disk", [False, True])
@pytest.mark.parametrize("use_stream", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_group_offloading(device, to_disk, use_stream, dit, tmp_path):
    if use_stream and device == "cpu":
        pytest.skip("streams are for GPUs")
    model, folder = load(dit[1]), str(tmp_path) if to_disk else None
    options = {"offload_type": "leaf_level", "use_stream": use_stream, "offload_to_disk_path": folder}
    # Otherwise diffusers frees a weight from the disk while a product may still read it, whether it was packed or not.
    options["record_stream"] = use_stream and to_disk
    diffusers.hooks.apply_group_offloading(model, torch.device(device), **options)
    for _ in range(2):
        assert_near(output_of(model, device), output_of(load(dit[0])))
    assert any(tmp_path.iterdir()) if to_disk else packed_names(model)


def test_a_device_map_may_name_the_disk(dit, tmp_path):
    places = {name: "cpu" for name, _ in load(dit[0]).named_children()} | {"transformer_blocks": "disk"}
    packed, reference = (load(folder, device_map=places, offload_folder=tmp_path / folder.name) for folder in dit[::-1])
    assert_same_bits(output_of(packed), output_of(reference))
