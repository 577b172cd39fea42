"""The nodes in a real ComfyUI, through its HTTP API, against its own loaders.

WELTER_TEST_COMFYUI names ComfyUI's folder, to which nothing is written. WELTER_TEST_COMFYUI_PYTHON names its Python, if
that is not this one. test_comfyui_layers.py has the tests that need no ComfyUI.
"""

import http.client
import itertools
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import welter
import welter.torch as wt
from support import assert_same_bits, flip_bit
from welter.integrations.comfyui.install import NODE_PACK, install

COMFYUI = os.environ.get("WELTER_TEST_COMFYUI")
PYTHON = os.environ.get("WELTER_TEST_COMFYUI_PYTHON", sys.executable)
pytestmark = pytest.mark.skipif(not COMFYUI, reason="needs ComfyUI: set WELTER_TEST_COMFYUI to its folder")

CLASSIC = "--disable-dynamic-vram"
SERVERS = [
    pytest.param(["--cpu", "--bf16-unet", "--bf16-text-enc"], id="cpu-bf16"),
    pytest.param(["--cpu"], id="cpu"),  # Diffusion models are held in FP32, and text encoders in FP16.
    pytest.param([CLASSIC], id="cuda-classic", marks=pytest.mark.gpu),
    pytest.param([CLASSIC, "--disable-cuda-malloc"], id="cuda-buffers", marks=pytest.mark.gpu),
    pytest.param([], id="cuda-dynamic", marks=pytest.mark.gpu),
]
# Each model's LoRA, the width of its text, and the shape of its latents.
FLUX = "flux", 768, [1, 16, 8, 8]
MODELS = dict.fromkeys(["flux", "flux-diffusers", "flux-scaled"], FLUX)
MODELS |= {"unet": ("unet", 768, [1, 4, 4, 4]), "wan": ("wan", 4096, [1, 16, 2, 8, 8])}

fresh_numbers = itertools.count(1)  # ComfyUI does not run a node again for the same inputs.


class Node:
    """A node of a workflow. It stands for its first output, and `node[1]` for its second."""

    def __init__(self, kind, output=0, **inputs):
        self.kind, self.output, self.inputs = kind, output, inputs

    def __getitem__(self, output):
        other = Node(self.kind, output)
        other.inputs = self.inputs
        return other

    def add_to(self, prompt):
        inputs = {name: each.add_to(prompt) if isinstance(each, Node) else each for name, each in self.inputs.items()}
        prompt[str(id(self.inputs))] = {"class_type": self.kind, "inputs": inputs}
        return [str(id(self.inputs)), self.output]


class Server:
    def __init__(self, folder, flags):
        self.folder, self.log = folder, folder / "log"
        self.is_fp32 = flags == ["--cpu"]
        self.is_dynamic = not {"--cpu", CLASSIC} & set(flags)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        command = [Path(PYTHON).absolute(), Path(COMFYUI, "main.py").absolute(), *flags]
        command += ["--listen", "127.0.0.1", "--port", str(self.port), "--disable-api-nodes", "--disable-auto-launch"]
        command += ["--base-directory", folder, "--database-url", "sqlite:///:memory:", "--front-end-root", folder]
        command += ["--cache-lru", "16"]
        environment = os.environ | {"HF_HUB_OFFLINE": "1"}
        with self.log.open("w") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder, env=environment)

    def ask(self, path, body=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=300)
        try:
            connection.request("GET" if body is None else "POST", path, body and json.dumps(body))
            return json.loads(connection.getresponse().read() or "null")
        finally:
            connection.close()

    def wait_for(self, answer):
        deadline = time.monotonic() + 600
        while not (result := answer()):
            assert self.process.poll() is None and time.monotonic() < deadline, self.log.read_text()[-4000:]
            time.sleep(0.05)
        return result

    def submit(self, prompt):
        """Each output node's result. If a node fails, this raises its message."""
        queued = self.ask("/prompt", {"prompt": prompt})
        assert "prompt_id" in queued and not queued["node_errors"], queued
        (history,) = self.wait_for(lambda: self.ask(f"/history/{queued['prompt_id']}")).values()
        for kind, details in history["status"]["messages"]:
            if kind == "execution_error":
                raise RuntimeError(details["exception_message"] + "".join(details["traceback"]))
        return history["outputs"]

    def run(self, node):
        name, _ = node.add_to(prompt := {})
        output = self.submit(prompt).get(name, {})
        return json.loads(output["text"][0]) if "text" in output else output


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("comfyui")
    (folder / "custom_nodes").mkdir()
    (folder / "custom_nodes/probes.py").symlink_to(Path(__file__).with_name("comfyui_probes.py"))
    install(folder)
    return folder


@pytest.fixture(scope="module", params=SERVERS)
def server(request, folder):
    server = Server(folder, request.param)
    try:
        server.wait_for(lambda: "To see the GUI" in server.log.read_text())
        if server.is_dynamic and "DynamicVRAM support detected" not in server.log.read_text():
            pytest.skip("ComfyUI cannot use dynamic VRAM on this machine")
        print("ComfyUI", server.ask("/system_stats")["system"]["comfyui_version"])
        if not (folder / "models/checkpoints/sd.safetensors").exists():
            server.run(Node("MakeModels"))
            for file in list(folder.glob("models/*/*.safetensors")):
                welter.pack(file, file.with_suffix(".welter.safetensors"))
        yield server
    finally:
        server.process.kill()
        server.process.wait()


def stock_model(name, weight_dtype="default"):
    return Node("UNETLoader", unet_name=f"{name}.safetensors", weight_dtype=weight_dtype)


def packed_model(name, weight_dtype="default", layout="palette"):
    return Node("WelterDiffusionModelLoader", unet_name=f"{name}.safetensors", weight_dtype=weight_dtype, layout=layout)


def with_lora(model, name):
    return Node("LoraLoaderModelOnly", model=model, lora_name=f"{name}.safetensors", strength_model=1.0)


def sample(model, text, latents, seed=0):
    options = {"steps": 2, "cfg": 1.0, "sampler_name": "euler", "scheduler": "simple", "denoise": 1.0}
    return Node("KSampler", model=model, positive=text, negative=text, latent_image=latents, seed=seed, **options)


def draw(server, model, kind=FLUX, seed=0):
    """A report on FLUX's image, or on another model's latents."""
    inputs = Node("Inputs", width=kind[1], shape=str(kind[2]))
    result = sample(model, inputs, inputs[1], seed)
    if kind is FLUX:
        result = Node("VAEDecode", samples=result, vae=Node("VAELoader", vae_name="flux.welter.safetensors"))
    return server.run(Node("Report", result=result, model=model))


def assert_same_in_less_memory(packed, stock, most=0.92):
    assert packed["digest"] == stock["digest"] and stock["spread"] > 0.01
    assert packed["told_bytes"] < most * stock["told_bytes"]
    is_estimate = packed["patches"] and packed["loaded_bytes"] < packed["held_bytes"]  # Some LoRAs are not merged.
    assert packed["told_bytes"] >= packed["held_bytes"] if is_estimate else packed["told_bytes"] == packed["held_bytes"]


@pytest.mark.parametrize("name", MODELS)
def test_a_model_draws_the_stock_loaders_bits_from_either_file(server, name):
    stock = draw(server, stock_model(name), MODELS[name])
    for model in (packed_model(name), packed_model(f"{name}.welter", layout="huffman")):
        assert_same_in_less_memory(draw(server, model, MODELS[name]), stock)


@pytest.mark.parametrize("name", MODELS)
def test_a_lora_is_merged_into_packed_weights_and_taken_out_again(server, name):
    kind, seed = MODELS[name], next(fresh_numbers)
    stock, packed = stock_model(name), packed_model(f"{name}.welter")
    tuned = draw(server, with_lora(packed, f"{kind[0]}.welter"), kind, seed)
    plain = draw(server, packed, kind, seed)
    assert tuned["patches"] > 5 and tuned["digest"] != plain["digest"]
    assert_same_in_less_memory(plain, draw(server, stock, kind, seed))
    assert_same_in_less_memory(tuned, draw(server, with_lora(stock, kind[0]), kind, seed))


def test_a_pickle_loads_too(server):
    models = server.folder / "models/diffusion_models"
    torch.save(wt.load_file(models / "flux.safetensors"), models / "flux.pt")
    model = Node("WelterDiffusionModelLoader", unet_name="flux.pt", weight_dtype="default", layout="palette")
    assert_same_in_less_memory(draw(server, model), draw(server, stock_model("flux")))


@pytest.mark.parametrize("weight_dtype", ["fp8_e4m3fn", "fp8_e4m3fn_fast", "fp8_e5m2"])
def test_a_model_is_cast_as_the_stock_loader_casts_it(server, weight_dtype):
    for change in (lambda model: model, lambda model: with_lora(model, "flux")):
        packed, stock = (draw(server, change(load("flux", weight_dtype))) for load in (packed_model, stock_model))
        assert_same_in_less_memory(packed, stock, most=0.95)


@pytest.mark.parametrize("name", ["flux", "flux-scaled", "unet"])
def test_a_model_loads_in_part_and_unloads_in_part(server, name):
    kind, seed, packed = MODELS[name], next(fresh_numbers), packed_model(f"{name}.welter")
    stock = draw(server, stock_model(name), kind, seed)
    for fraction in (0.8, 0.95, 0.7):
        report = draw(server, Node("WithRoomFor", model=packed, fraction=fraction), kind, seed)
        assert_same_in_less_memory(report, stock)
        assert 0 < report["loaded_bytes"] <= fraction * report["told_bytes"]


@pytest.mark.parametrize("name", ["flux", "flux-scaled", "unet"])
def test_a_lora_applies_to_offloaded_layers(server, name):
    if server.is_dynamic and name == "flux-scaled":
        pytest.skip("dynamic VRAM rounds an FP8 layer's LoRA by whether it has room, and cannot be given less")
    kind = MODELS[name]
    packed, stock = (
        draw(server, Node("WithRoomFor", model=with_lora(load(name), kind[0]), fraction=1e-6), kind)
        for load in (packed_model, stock_model)
    )
    assert_same_in_less_memory(packed, stock)
    assert packed["loaded_bytes"] < packed["told_bytes"] / 10
    assert packed["digest"] != draw(server, stock_model(name), kind)["digest"]


def test_room_is_kept_for_weights_that_a_lora_makes_larger(server):
    """On a CPU, the BF16 layers of this file are held in FP32, so half of their bits are zero until it is merged."""
    model = with_lora(packed_model("flux-scaled.welter", layout="huffman"), "flux")
    inputs = Node("Inputs", width=8, shape="[1]")
    told = server.run(Node("Report", result=inputs, model=model))["told_bytes"]
    assert 0.9 * told < draw(server, model)["held_bytes"] < 1.01 * told


@pytest.mark.parametrize("name", ["flux", "flux-scaled"])
def test_an_offloaded_weight_is_pinned_packed_and_takes_no_buffer(server, name):
    model = packed_model(name, layout="huffman")
    report = server.run(Node("AsOnGpu", model=model, key="diffusion_model.single_blocks.0.linear1.weight"))
    assert report == {"pins_all": True, "left_pinned": 0, "places": [None, 1024]}


def test_dynamic_vrams_own_parser_reads_a_packed_file(server):
    original = wt.load_file(server.folder / "models/loras/flux.safetensors")
    expected = {name: ["Tensor", pytest.approx(each.sum().item(), abs=1e-4)] for name, each in original.items()}
    assert server.run(Node("ReadAsWithDynamicVram", name="flux.welter.safetensors")) == expected


@pytest.mark.parametrize("change", ["LoadedAgain", "Compiled"])
def test_a_model_is_copied_for_another_gpu_and_compiled(server, change):
    model = Node(change, model=packed_model("flux.welter"))
    assert_same_in_less_memory(draw(server, model), draw(server, stock_model("flux")))


def test_a_lora_as_a_hook_and_a_merge_of_models(server):
    inputs = Node("Inputs", width=768, shape=str(FLUX[2]))
    hook = Node("CreateHookLoraModelOnly", lora_name="flux.safetensors", strength_model=1.0)
    text = Node("ConditioningSetProperties", cond_NEW=inputs, strength=1.0, set_cond_area="default", hooks=hook)
    digests = []
    for load in (packed_model, stock_model):
        model = load("flux")
        merged = Node("ModelMergeSimple", model1=model, model2=load("flux-diffusers"), ratio=0.5)
        results = sample(model, text, inputs[1]), sample(model, inputs, inputs[1]), sample(merged, inputs, inputs[1])
        digests.append([server.run(Node("Report", result=result, model=model))["digest"] for result in results])
    assert digests[0] == digests[1] and len(set(digests[0])) == 3


def test_models_from_either_loader_merge_under_a_lora(server):
    digests = set()
    for first, second in itertools.product((packed_model, stock_model), repeat=2):
        merged = Node("ModelMergeSimple", model1=first("flux"), model2=second("flux-diffusers"), ratio=0.5)
        digests.add(draw(server, with_lora(merged, "flux"))["digest"])
    assert len(digests) == 1 and draw(server, merged)["digest"] not in digests


def test_a_lora_survives_hooks_and_saving_before_and_after_the_first_image(server):
    inputs, seed = Node("Inputs", width=768, shape=str(FLUX[2])), next(fresh_numbers)
    hook = Node("CreateHookLoraModelOnly", lora_name="flux.safetensors", strength_model=0.5)
    text = Node("ConditioningSetProperties", cond_NEW=inputs, strength=1.0, set_cond_area="default", hooks=hook)
    digests = []
    for load in (packed_model, stock_model):
        model = with_lora(load("flux"), "flux")
        for turn, each in enumerate([inputs, text, inputs]):
            server.run(Node("ModelSave", model=model, filename_prefix=f"between{next(fresh_numbers)}"))
            result = sample(model, each, inputs[1], 1000 * seed + turn)
            digests.append(server.run(Node("Report", result=result, model=model))["digest"])
    assert digests[:3] == digests[3:]


@pytest.mark.parametrize("name", ["flux", "flux-scaled"])
@pytest.mark.parametrize("fraction", [1e-6, 2.0])
def test_a_saved_model_is_the_stock_loaders(server, name, fraction):
    saved = []
    for load in (packed_model, stock_model):
        model, prefix = Node("WithRoomFor", model=with_lora(load(name), "flux"), fraction=fraction), next(fresh_numbers)
        server.run(Node("ModelSave", model=model, filename_prefix=f"saved{prefix}"))
        saved.append(wt.load_file(*server.folder.glob(f"output/saved{prefix}_*")))
    assert saved[0].keys() == saved[1].keys()
    for key, weight in saved[1].items():
        assert_same_bits(saved[0][key], weight)


@pytest.mark.parametrize("count", [1, 2])
def test_text_encoders_give_the_stock_loaders_bits(server, count):
    def encode(clip):
        return server.run(Node("Report", result=Node("CLIPTextEncode", clip=clip, text="a lighthouse"), model=clip))

    stock = Node("CLIPLoader", clip_name="clip.safetensors", type="sd3")
    packed = Node("WelterTextEncoderLoader", clip_name1="clip.welter.safetensors", type="sd3", layout="palette")
    if count == 2:
        stock = Node("DualCLIPLoader", clip_name1="clip.safetensors", clip_name2="clip.safetensors", type="sd3")
        packed.inputs |= {"clip_name2": "none", "clip_name3": "clip.safetensors"}
    assert_same_in_less_memory(encode(packed), encode(stock), most=0.95)


@pytest.mark.parametrize("has_lora", [False, True])
def test_a_checkpoint_draws_the_stock_loaders_image(server, has_lora):
    def reports(loader):
        model, clip = loader, loader[1]
        if has_lora:
            strengths = {"strength_model": 1.0, "strength_clip": 1.0}
            model = Node("LoraLoader", model=model, clip=clip, lora_name="unet.safetensors", **strengths)
            clip = model[1]
        text = Node("CLIPTextEncode", clip=clip, text="a lighthouse")
        latents = sample(model, text, Node("EmptyLatentImage", width=32, height=32, batch_size=1))
        image = Node("VAEDecode", samples=latents, vae=loader[2])
        return [server.run(Node("Report", result=image, model=part)) for part in (model, clip)]

    stock = reports(Node("CheckpointLoaderSimple", ckpt_name="sd.safetensors"))
    packed = reports(Node("WelterCheckpointLoader", ckpt_name="sd.welter.safetensors", layout="palette"))
    for ours, theirs in zip(packed, stock, strict=True):
        assert_same_in_less_memory(ours, theirs, most=0.95)
        assert bool(ours["patches"]) == has_lora


@pytest.mark.parametrize("name", ["flux-large", "flux-large.welter"])
def test_the_original_never_exists_whole(server, name):
    original_bytes = (server.folder / "models/diffusion_models/flux-large.safetensors").stat().st_size
    original_bytes *= 2 if server.is_fp32 else 1
    before = server.run(Node("ResetPeak", count=next(fresh_numbers)))
    peak = server.run(Node("PeakMemory", after=packed_model(name)))
    print(f"The peak rose by {(peak - before) / original_bytes:.0%} of the original")
    assert peak - before < 0.95 * original_bytes


def test_a_bad_file_is_named_and_the_next_load_works(server):
    models = server.folder / "models"
    whole = (models / "diffusion_models/flux.welter.safetensors").read_bytes()
    (models / "diffusion_models/cut.safetensors").write_bytes(whole[: len(whole) // 2])
    (models / "diffusion_models/flipped.safetensors").write_bytes(whole)
    flip_bit(models / "diffusion_models/flipped.safetensors")
    for folder in ("diffusion_models", "checkpoints"):
        (models / folder / "vae.safetensors").write_bytes((models / "vae/flux.safetensors").read_bytes())
    for name in ("cut", "flipped", "vae"):
        with pytest.raises(RuntimeError, match=rf"^.*{name}\.safetensors"):
            draw(server, packed_model(name))
    with pytest.raises(RuntimeError, match=r"vae\.safetensors as a checkpoint"):
        draw(server, Node("WelterCheckpointLoader", ckpt_name="vae.safetensors", layout="palette"))
    stock = draw(server, stock_model("flux", "fp8_e5m2"), seed=next(fresh_numbers))
    assert stock["held_bytes"] == stock["told_bytes"]


def test_the_example_workflow_is_offered_and_draws(server):
    assert server.ask("/workflow_templates")["welter"] == ["flux"]
    workflow = server.ask("/api/workflow_templates/welter/flux.json")
    assert workflow == json.loads((NODE_PACK / "example_workflows/flux.json").read_text())
    links = {link[0]: [str(link[1]), link[2]] for link in workflow["links"]}
    small = {"unet_name": "flux.welter.safetensors", "vae_name": "flux.safetensors", "width": 64, "height": 64}
    small |= {"clip_name1": "clip.safetensors", "clip_name2": "none", "steps": 2}
    prompt = {}
    for node in workflow["nodes"]:  # As the browser does, this gives the widgets' values to the inputs without a link.
        inputs = {each["name"]: links[each["link"]] for each in node["inputs"]}
        order = server.ask(f"/object_info/{node['type']}")[node["type"]]["input_order"]
        names = [name for name in order["required"] + order.get("optional", []) if name not in inputs]
        values = [value for value in node["widgets_values"] if value != "fixed"]  # The seed has a second widget.
        inputs |= {name: small.get(name, value) for name, value in zip(names, values, strict=True)}
        prompt[str(node["id"])] = {"class_type": node["type"], "inputs": inputs}
    (output,) = server.submit(prompt).values()
    assert (server.folder / "output" / output["images"][0]["filename"]).read_bytes().startswith(b"\x89PNG")


def test_a_model_loads_again_after_a_user_unloads_it(server):
    """ComfyUI does that outside inference mode. This comes last, since on a CPU its own scaled models then fail."""
    packed, seed = with_lora(packed_model("flux"), "flux"), next(fresh_numbers)
    before = draw(server, packed, seed=seed)
    server.ask("/free", {"unload_models": True})
    server.run(Node("ResetPeak", count=seed))  # The request is served after this at the latest.
    after = draw(server, Node("WithRoomFor", model=packed, fraction=2.0), seed=seed)
    assert after["digest"] == before["digest"] and after["held_bytes"] == before["held_bytes"]
