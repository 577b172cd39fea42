"""How the plugin enters vLLM: what it leaves alone, extends and refuses. `make test-vllm` runs this."""

import abc
import importlib
import inspect
import json
import pkgutil
import resource
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import welter
import welter.vllm
from vllm_support import assert_same_logits, engine, load

pytestmark = pytest.mark.usefixtures("private_vllm")

PLUGIN = "welter.integrations.vllm"


def config_of(folder, **options):
    from vllm import EngineArgs

    return EngineArgs(str(folder), skip_tokenizer_init=True, enforce_eager=True, **options).create_engine_config()


def test_an_ordinary_model_is_left_alone_and_starts_whatever_vllm_renames(llama, tmp_path):
    script, file = Path(__file__).with_name("vllm_plain.py"), tmp_path / "reports.json"
    subprocess.run([sys.executable, script, llama[0], file], check=True)
    usual, *renamed = json.loads(file.read_text())
    assert usual["modules"] == [f"{PLUGIN}.{name}" for name in ("config", "parser", "patches")]
    assert usual["patches"] == ["VllmConfig.__post_init__"]
    assert len(renamed) >= 5 and all(report["tokens"] == usual["tokens"] for report in renamed)


@pytest.mark.vllm_ci
def test_only_an_engine_that_uses_welter_gets_its_worker_and_none_gets_a_scheduler(llama):
    def classes_of(folder, **options):
        config = config_of(folder, **options)
        return [
            "welter" in str(name) for name in (config.parallel_config.worker_cls, config.scheduler_config.scheduler_cls)
        ]

    assert classes_of(llama[1]) == classes_of(llama[0], quantization="welter") == [True, False]
    assert classes_of(llama[0], additional_config={"welter": {"kv_cache": "palette"}}) == [True, False]
    assert classes_of(llama[0]) == classes_of(llama[0], additional_config={"other": 1}) == [False, False]


def test_configs_with_other_fields_pass_through():
    from welter.integrations.vllm.parser import _BundleParser

    class Parser:
        def parse(self, *, result):
            return result

    assert not welter.vllm._uses_welter(object())
    for result in (object(), ({}, None, None), ({"quantization_config": "fp8"}, None)):
        assert type("Extended", (_BundleParser, Parser), {})().parse(result=result) is result


def test_the_users_own_worker_and_scheduler_stay_in_use(llama, monkeypatch):
    from vllm.utils.import_utils import resolve_obj_by_qualname
    from vllm.v1.core.sched.scheduler import Scheduler

    usual = resolve_obj_by_qualname(config_of(llama[0]).parallel_config.worker_cls)
    own = {
        "worker_cls": type("OwnWorker", (usual, *usual.__bases__), {}),
        "scheduler_cls": type("Own", (Scheduler,), {}),
    }
    for name, value in own.items():
        monkeypatch.setattr(sys.modules[__name__], name, value, raising=False)
    names = {name: f"{__name__}.{name}" for name in own}
    with engine(llama[1], welter={"kv_cache": "palette"}, async_scheduling=False, **names) as llm:
        assert_same_logits(llm, load(llama[0]))
        assert llm.collective_rpc(lambda worker: isinstance(worker.worker, own["worker_cls"])) == [True]
        assert isinstance(llm.llm_engine.engine_core.engine_core.scheduler, own["scheduler_cls"])


@pytest.mark.vllm_ci
def test_our_classes_have_every_method_that_this_vllm_demands():
    """Also those that only a GPU's runner would create. The loaders are mixins, and get theirs from vLLM's."""
    found = pkgutil.walk_packages(importlib.import_module(PLUGIN).__path__, f"{PLUGIN}.")
    modules = [importlib.import_module(each.name) for each in found if not each.name.endswith("loader")]
    classes = [each for module in modules for _, each in inspect.getmembers(module, inspect.isclass)]
    ours = [each for each in classes if isinstance(each, abc.ABCMeta) and each.__module__.startswith("welter.")]
    assert len(ours) >= 8
    missing = {each.__name__: each.__abstractmethods__ for each in ours if inspect.isabstract(each)}
    assert missing == {"PagesBackend": {"get_builder_cls", "get_impl_cls"}}  # It is only the base of our two backends.


def test_an_older_vllm_is_refused_by_its_number_and_a_newer_one_is_tried(llama, monkeypatch):
    monkeypatch.setattr("vllm.__version__", "0.31.2")
    config_of(llama[0])
    with pytest.raises(welter.Error, match=r"vllm 0\.31\.2.*vllm>=0\.32"):
        config_of(llama[1])
    monkeypatch.setattr("vllm.__version__", "0.50.0")
    assert "welter" in config_of(llama[1]).parallel_config.worker_cls


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layout": "zip"}, "unknown layout 'zip'"),
        ({"additional_config": {"welter": {"layuot": "huffman"}}}, "takes .*layout.*not .*layuot"),
        ({"welter": {"exact": "yes"}}, "takes .*true or false.*not .*yes"),
        ({"welter": {"memory": "1kB"}}, "least"),
        ({"welter": {"plan": "no-plan.json"}}, "no-plan.json"),
        ({"load_format": "runai_streamer"}, "cannot read a bundle"),
        ({"cpu_offload_gb": 1, "cpu_offload_params": {"mlp"}}, "--cpu-offload-params does not work"),
        ({"linear_backend": "cutlass"}, "--linear-backend cutlass does not work"),
    ],
)
def test_bad_options_are_refused(options, message, llama):
    with pytest.raises((ValueError, welter.Error), match=message), engine(llama[1], **options):
        pass


@pytest.mark.parametrize("choice", ["variable", "name", "class"])
def test_the_older_ray_executor_is_refused_by_name(choice, llama, monkeypatch):
    from welter.integrations.vllm.options import options_of

    module = pytest.importorskip("vllm.v1.executor.ray_executor", reason="this vLLM has no older Ray executor")
    older, config = module.RayDistributedExecutor, config_of(llama[1])
    config.parallel_config.distributed_executor_backend = "ray"  # Afterwards, or vLLM would need Ray itself.
    options_of(config)
    if choice == "variable":
        monkeypatch.setenv("VLLM_USE_RAY_V2_EXECUTOR_BACKEND", "0")
    else:
        executor = type("Own", (older,), {}) if choice == "class" else f"{older.__module__}.{older.__name__}"
        config.parallel_config.distributed_executor_backend = executor
    with pytest.raises(welter.Error, match="the older Ray executor"):
        options_of(config)


@pytest.mark.parametrize(
    ("version", "ranks", "has_pdl", "fuses"),
    [("0.32.1", 2, True, False), ("0.32.1", 1, True, True), ("0.32.1", 2, False, True), ("0.33.0", 2, True, True)],
)
def test_an_mlp_keeps_its_barrier_before_an_all_reduce_that_reads_early(
    version, ranks, has_pdl, fuses, llama, monkeypatch
):
    from welter.integrations.vllm import model

    config = config_of(llama[1])
    config.parallel_config.tensor_parallel_size = ranks
    monkeypatch.setattr("vllm.__version__", version)
    monkeypatch.setattr(model, "_has_pdl", lambda _: has_pdl)
    assert model.may_fuse_swiglu(config) == fuses


@pytest.mark.parametrize(
    ("exact", "ranks", "enables"), [("auto", 1, True), (False, 1, True), ("auto", 2, False), (True, 1, False)]
)
def test_inductors_kernels_take_part_in_pdl_where_that_is_safe(exact, ranks, enables, llama, monkeypatch):
    from torch._inductor import config as inductor

    from welter.integrations.vllm import model

    config = config_of(llama[1])
    config.additional_config, config.parallel_config.tensor_parallel_size = {"welter": {"exact": exact}}, ranks
    monkeypatch.setattr("vllm.__version__", "0.32.1")
    monkeypatch.setattr(model, "_has_pdl", lambda _: True)
    monkeypatch.setattr(model.norm, "prefer_our_norm", lambda _: None)
    model.prepare_engine(config)
    with inductor.patch(config.compilation_config.inductor_compile_config):
        assert inductor.triton.enable_pdl == enables


@pytest.mark.parametrize("is_pdl", [False, True])
@pytest.mark.parametrize("kind", ["no load", "two loads", "reduction", "scan"])
def test_under_pdl_every_compiled_kernel_starts_by_waiting(kind, is_pdl, monkeypatch):
    """Inductor writes its Triton code here, but never runs it."""
    from torch._inductor.codegen.triton import TritonKernel, TritonScheduling

    from welter.integrations.vllm import patches

    sources = []

    def keep(scheduling, source, *_):
        sources.append(source)
        raise EOFError

    monkeypatch.setattr(TritonScheduling, "define_kernel", keep)
    monkeypatch.setattr("torch.utils._triton.triton_hash_with_backend", lambda: "none")
    patches.wait_first_in_compiled_kernels.__wrapped__()
    functions = {"no load": torch.zeros_like, "two loads": lambda x: x + x.t(), "reduction": lambda x: x.softmax(0)}
    function = functions.get(kind, lambda x: (x + 1).cumsum(1))
    options = {"cpu_backend": "triton", "triton.enable_pdl": is_pdl, "fx_graph_cache": False}
    torch.compiler.reset()
    with pytest.raises(Exception, match="EOFError"):
        torch.compile(lambda x: function(x), options=options)(torch.ones(64, 64))
    body = sources[0].rpartition("\ndef ")[2].splitlines()[1:3]
    assert ([line.strip() for line in body] == [TritonKernel.GDC_WAIT, TritonKernel.GDC_LAUNCH]) == is_pdl


@pytest.mark.vllm_ci
@pytest.mark.parametrize("step", ["execute_model", "execute_dummy_batch"])
def test_calls_within_a_step_map_no_new_stack_at_any_depth(step):
    """A call that crosses the end of one of CPython's chunks of stack maps another, and faults in its first page."""
    from vllm.v1.worker.worker_base import WorkerBase

    from welter.integrations.vllm.worker import Worker

    calls = 200

    def at_depth(depth, function):
        return at_depth(depth - 1, function) if depth else function()

    def faults_of_calls():
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        for _ in range(calls):
            at_depth(100, int)
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

    base = type("Base", (WorkerBase,), {step: lambda worker: faults_of_calls()})
    worker = object.__new__(type("Mixed", (Worker, base), {}))
    assert max(at_depth(depth, getattr(worker, step)) for depth in range(0, 400, 7)) < calls
