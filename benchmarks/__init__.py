"""The benchmarks. docs/performance.md has their method and figures.

Each benchmark is a module with `measure`, which returns raw figures, and `rows`, which judges them.
"""
