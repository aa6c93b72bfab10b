"""The study that compares methods, its report, and the benchmarks.

It is installed as `sauna_study`, so imports within it are relative.
"""
