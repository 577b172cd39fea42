"""The packed KV cache in vLLM: an attention backend, and mixins for the worker and the scheduler.

docs/kv-cache.md says how to use it. The mixins are there for the overflow pool, of which vLLM knows nothing.
"""
