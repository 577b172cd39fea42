"""Usage: vllm_plain.py MODEL REPORT. Serves an ordinary model in a process in which only vLLM imports Welter.

It notes what Welter imports and replaces. Then, for each name that Welter imported from vLLM, it serves the model again
with that name hidden from Welter. REPORT gets a JSON object for each run.
"""

import builtins
import inspect
import json
import multiprocessing
import sys
from pathlib import Path

from vllm import LLM, SamplingParams
from vllm.model_executor.models import registry


def serve(model, hidden, results):
    def importing(module, scope=None, local=None, names=(), level=0, original=builtins.__import__):
        if module.split(".")[0] == "vllm" and (scope or {}).get("__name__", "").startswith("welter"):
            asked = {f"{module}.{name}" for name in names or ("",)}
            imported.update(asked)
            if hidden in asked:
                raise ImportError(f"{hidden} has been renamed")
        return original(module, scope, local, names, level)

    imported = set()
    builtins.__import__ = importing
    sizes = {"max_model_len": 32, "kv_cache_memory_bytes": 16 << 20, "gpu_memory_utilization": 0.1}
    llm = LLM(model, enforce_eager=True, skip_tokenizer_init=True, **sizes)
    sampling = SamplingParams(max_tokens=4, temperature=0, detokenize=False)
    (result,) = llm.generate({"prompt_token_ids": [5, 6, 7]}, sampling, use_tqdm=False)
    modules = [name for name in sys.modules if name.startswith(("welter.torch", "welter.integrations.vllm."))]
    report = {"modules": sorted(modules), "patches": sorted(set(patches())), "imported": sorted(imported)}
    results.send(report | {"hidden": hidden, "tokens": list(result.outputs[0].token_ids)})


def patches():
    """The functions in vLLM's modules and classes whose code is Welter's."""
    for module in [module for name, module in list(sys.modules.items()) if name.startswith("vllm.")]:
        members = list(vars(module).values())
        for owner in (module, *(each for each in members if issubclass(type(each), type))):
            for name, value in vars(owner).items():
                if inspect.isfunction(value) and value.__globals__["__name__"].startswith("welter"):
                    yield f"{owner.__name__}.{name}"


def in_a_child(model, hidden):
    """A fork, so that vLLM is imported only once."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe()
    child = context.Process(target=serve, args=(model, hidden, sender))
    child.start()
    sender.close()
    report = receiver.recv()
    child.kill()
    return report


if __name__ == "__main__":
    registry._run_in_subprocess = lambda run: run()
    reports = [in_a_child(sys.argv[1], None)]
    reports += [in_a_child(sys.argv[1], name) for name in reports[0]["imported"]]
    Path(sys.argv[2]).write_text(json.dumps(reports))
