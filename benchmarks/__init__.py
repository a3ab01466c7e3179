"""Measurements that take too long for the tests. See docs/benchmarks.md."""
