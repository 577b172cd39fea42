"""The vLLM plugin. docs/reference/serving.md says how to use it, and which of vLLM's extension points it uses.

Every vLLM process imports `config`, `parser` and `patches`, through `welter.vllm`. Only an engine that uses Welter
imports the other modules. Throughout, `engine` is a `VllmConfig`.
"""
