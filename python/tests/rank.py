"""One rank of test_parallel.py: torchrun rank.py FOLDER DEVICE. It saves what each bundle in the folder does."""

import os
import sys
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

import welter.torch as wt
from support import logits_of, random_tokens


def load(bundle, mesh, **options):
    config = DistributedConfig(tp_plan="auto", enable_expert_parallel=bundle.parent.name == "expert_parallel")
    return AutoModelForCausalLM.from_pretrained(bundle, distributed_config=config, device_mesh=mesh, **options)


def observe(bundle, mesh):
    model, problems = load(bundle, mesh, output_loading_info=True)
    parts = {name: getattr(weight, "_local_tensor", weight) for name, weight in model.named_parameters()}
    tokens = random_tokens(device=model.device)
    return {
        "problems": any(problems.values()),
        "packed": {name: part.unpack().cpu() for name, part in parts.items() if isinstance(part, wt.PackedTensor)},
        "weight_bytes": wt.weight_bytes(model),
        "logits": logits_of(model).cpu(),
        "logits_with_autograd": model(tokens).logits.detach().cpu(),
        "generated": model.generate(tokens, max_new_tokens=2, pad_token_id=0).cpu(),
        "huffman_logits": logits_of(wt.compress(model, "huffman")).cpu(),
        "huffman_bytes": wt.weight_bytes(model),
    }


def refusal(action, *args, **kwargs):
    try:
        action(*args, **kwargs)
    except (ValueError, RuntimeError) as error:
        return str(error)


def collect_through_the_host():
    """gloo crashes on some collectives of CUDA tensors. The result keeps these registrations alive."""
    library, collectives = torch.library.Library("_c10d_functional", "IMPL"), torch.ops._c10d_functional

    def through_the_host(name, tensor, *arguments):
        return collectives.wait_tensor(getattr(collectives, name)(tensor.cpu(), *arguments)).to(tensor.device)

    for name in ("all_gather_into_tensor", "reduce_scatter_tensor", "all_reduce", "all_to_all_single"):
        library.impl(name, partial(through_the_host, name), "CUDA")
    return library


def main(folder, device):
    rank = int(os.environ["RANK"])
    has_own_gpu = device == "cuda" and torch.cuda.device_count() > 1  # NCCL refuses to share one.
    os.environ["LOCAL_RANK"] = str(rank if has_own_gpu else 0)
    dist.init_process_group("nccl" if has_own_gpu else "gloo", f"file://{folder}/store", rank=rank, world_size=2)
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    _library = None if has_own_gpu else collect_through_the_host()
    mesh = dist.DeviceMesh.from_group(dist.group.WORLD, device)

    seen = {bundle.parent.name: observe(bundle, mesh) for bundle in sorted(folder.glob("*/bundle"))}
    model, bundle = folder / "llama/model", folder / "llama/bundle"
    exact = load(model, mesh, quantization_config=wt.WelterConfig(exact=True))
    seen["exact"] = logits_of(exact).cpu(), logits_of(load(model, mesh)).cpu(), wt.weight_bytes(exact)
    exact.save_pretrained(folder / "saved")
    for name, value in {"merge": True, "memory": "1GiB", "decode_ahead": True}.items():
        options = {name: value}
        seen[name] = [
            refusal(load, bundle, mesh, quantization_config=wt.WelterConfig(**options)),
            refusal(wt.compress, exact, **options),
        ]
    seen["fsdp"] = refusal(wt.compress, fully_shard(torch.nn.Linear(8, 8), mesh=mesh))
    torch.save(seen, folder / f"rank{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
