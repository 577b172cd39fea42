"""The vLLM plugin. vLLM enters it through `welter.vllm`, and docs/serving.md says how to use it."""
