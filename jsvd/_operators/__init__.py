"""Matrices as the solvers and the derivative see them: through their products."""
