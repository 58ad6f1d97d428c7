"""Triton source. Importing any module here imports Triton."""
