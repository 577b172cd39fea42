"""The packed KV cache in vLLM: an attention backend, and a mixin for the worker. See docs/reference/kv-cache.md."""
