"""Decides which trial comes next, and tells Optuna how trials ended. One thread, and no MPI."""

from hpsearch.study.search.search import Search

__all__ = ["Search"]
