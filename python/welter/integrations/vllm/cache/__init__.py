"""The packed KV cache in vLLM: an attention backend, and a mixin for the worker. docs/kv-cache.md describes it."""
