"""Welter beside other lossless codecs, in one process, on the same `gaussian` matrix. Needs a GPU.

The peers are optional (pip install -r python/benchmarks/peers.txt). One that cannot run gets a row that says why.
"""

import argparse
import contextlib
import copy
import importlib.metadata
import io
import statistics
import tempfile
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

import welter.torch as wt
from harness import Row, distance, gaussian, report, save, time_interleaved

LARGEST_ERROR = 0.01
SMALLEST_BITS = 10


@dataclass
class Codec:
    """One matrix in one codec, as several copies that together are far larger than the cache."""

    name: str
    nbytes: int
    decoders: list[Callable[[], Tensor]]
    layers: list[Callable[[Tensor], Tensor]]


def linears(weight: Tensor, copies: int) -> nn.Sequential:
    layers = nn.Sequential(*(nn.Linear(*weight.shape[::-1], bias=False, device="meta") for _ in range(copies)))
    for layer in layers:
        layer.weight = nn.Parameter(weight.clone(), requires_grad=False)
    return layers


def welter_codecs(weight: Tensor, copies: int) -> Iterator[Codec]:
    for layout in ("palette", "huffman"):
        layers = [wt.PackedLinear.from_linear(layer, layout, exact=False) for layer in linears(weight, copies)]
        yield Codec(f"welter {layout}", layers[0].nbytes, [layer.unpack for layer in layers], list(layers))


def glyd_codecs(weight: Tensor, copies: int) -> Iterator[Codec]:
    import glyd_gpu
    from glyd_gpu.model import unpack

    for layout in ("mma12", "mma"):
        model = linears(weight, copies)
        glyd_gpu.compress(model, layout=layout, merge=False, compile=False)
        decoders = [partial(unpack, layer.p) for layer in model]
        yield Codec(f"glyd {layout}", model[0].p.nbytes(), decoders, list(model))


def dfloat11_codecs(weight: Tensor, copies: int) -> Iterator[Codec]:
    import cupy
    from dfloat11 import dfloat11

    model = linears(weight.cpu(), 1)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        dfloat11.compress_model(model, {"0": []}, folder, check_correctness=False)
    # What its loader works out for each layer.
    block_weights = model[0].output_positions.view(torch.int32).diff().max().item()
    model[0].shared_mem_size = dfloat11.threads_per_block[0] * 4 + 4 + 2 * block_weights
    hook = dfloat11.get_hook(dfloat11.threads_per_block, dfloat11.bytes_per_thread)

    def decode(layer: nn.Module) -> Tensor:
        # It launches on CuPy's stream, and would otherwise be left out of the graph.
        with cupy.cuda.ExternalStream(torch.cuda.current_stream().cuda_stream):
            hook(layer, None)
        return layer.weight

    def multiply(layer: nn.Module, x: Tensor) -> Tensor:
        return nn.functional.linear(x, decode(layer))

    layers = [copy.deepcopy(model[0]).cuda() for _ in range(copies)]
    nbytes = sum(buffer.nbytes for buffer in model.buffers())
    yield Codec("dfloat11", nbytes, [partial(decode, it) for it in layers], [partial(multiply, it) for it in layers])


def nvcomp_codecs(weight: Tensor, copies: int) -> Iterator[Codec]:
    from nvidia import nvcomp

    stream = torch.cuda.current_stream().cuda_stream
    codec = nvcomp.Codec(
        algorithm="ANS", data_type="<f2", cuda_stream=stream, execution_policy=nvcomp.ExecutionPolicy.LATENCY
    )
    out = torch.zeros_like(weight)
    source, target = (nvcomp.as_array(it.view(torch.uint8).flatten(), cuda_stream=stream) for it in (weight, out))
    encoded = [codec.encode(source) for _ in range(copies)]
    configuration = codec.decompression_config(encoded[0])

    def decode(array: object) -> Tensor:
        codec.decode(array, out=target, decompression_config=configuration)
        return out

    yield Codec("nvcomp ans", encoded[0].buffer_size, [partial(decode, array) for array in encoded], [])


PACKAGES = {"glyd-gpu": glyd_codecs, "dfloat11": dfloat11_codecs, "nvidia-nvcomp-cu13": nvcomp_codecs}


def decode_microseconds(codec: Codec) -> float:
    """Without a graph, which not every peer allows. A long product goes first, so that the host gets ahead."""
    delay = gaussian(8192, 8192)
    samples = []
    for _ in range(7):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.mm(delay, delay)
        start.record()
        for decode in codec.decoders:
            decode()
        end.record()
        end.synchronize()
        samples.append(1000 * start.elapsed_time(end) / len(codec.decoders))
    return round(statistics.median(samples), 2)


def measure(codec: Codec, weight: Tensor, dense: nn.Sequential, token_counts: list[int]) -> Iterator[Row]:
    if not torch.equal(codec.decoders[-1]().view(torch.int16).view(weight.shape), weight.view(torch.int16)):
        raise ValueError(f"{codec.name} does not return the weights")
    facts = {"codec": codec.name, "bits_per_weight": round(8 * codec.nbytes / weight.numel(), 3)}
    microseconds = decode_microseconds(codec)
    speed = round((codec.nbytes + weight.nbytes) / microseconds / 1e3, 1)
    yield facts | {"subject": "decode", "microseconds": microseconds, "gigabytes_per_second": speed}

    for tokens in token_counts if codec.layers else ():
        x = gaussian(tokens, weight.shape[1])
        expected = x.float() @ weight.float().T
        error = distance(codec.layers[0](x), expected)
        if not error <= LARGEST_ERROR:
            raise ValueError(f"{codec.name} multiplies wrongly: the relative error is {error}")
        contenders = {"bf16": dense, "codec": codec.layers}
        times = time_interleaved({name: [partial(it, x) for it in layers] * 2 for name, layers in contenders.items()})
        yield facts | {
            "subject": "product",
            "tokens": tokens,
            "microseconds": times["codec"],
            "torch_microseconds": times["bf16"],
            "speedup_over_torch": round(times["bf16"] / times["codec"], 3),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=2, default=[17408, 5120], metavar=("N", "K"))
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 8, 32, 64])
    parser.add_argument(
        "--peers", nargs="*", choices=PACKAGES, default=PACKAGES, help="dfloat11 takes a minute to encode a large shape"
    )
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()
    torch.manual_seed(1)
    torch.set_grad_enabled(False)
    torch.cuda.set_stream(torch.cuda.Stream())  # nvCOMP takes the default stream's handle, 0, to mean its own.
    weight = gaussian(*arguments.shape)
    copies = max(5, 4 * torch.cuda.get_device_properties().L2_cache_size * 8 // (SMALLEST_BITS * weight.numel()) + 1)
    dense = linears(weight, copies)
    rows: list[Row] = []
    for package, codecs in {"welter": welter_codecs, **{name: PACKAGES[name] for name in arguments.peers}}.items():
        facts: Row = {"package": package, "out_features": weight.shape[0], "in_features": weight.shape[1]}
        try:
            if package in PACKAGES:
                facts["version"] = importlib.metadata.version(package)
            for codec in codecs(weight, copies):
                for row in measure(codec, weight, dense, arguments.tokens):
                    report(rows, facts | row)
        except Exception as error:
            traceback.print_exc(limit=-3)
            report(rows, facts | {"failure": f"{type(error).__name__}: {error}"})
        save(rows, arguments.output)


if __name__ == "__main__":
    main()
