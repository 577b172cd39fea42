"""Welter inside other libraries. Each package here finds a library's layers and hands them to `welter.torch`."""
