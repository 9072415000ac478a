"""Derivatives of the truncated SVD.

`subspaces` differentiates the leading singular subspaces, with one linear solve. What happens
inside them is a k x k problem, in `core`.
"""
