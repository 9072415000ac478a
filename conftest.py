"""Set-up shared by the tests and the docstring examples."""

import gc
import importlib.metadata
import importlib.util
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import jsvd

# The suite's time is compilation. These flags skip the tuning of CPU machine code; one test of the
# contract runs without them, and so do all if XLA_FLAGS is set.
_FLAGS = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
_FLAGS += " --xla_cpu_parallel_codegen_split_count=1"
if importlib.metadata.version("jaxlib").startswith("0.10."):
    _FLAGS += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", _FLAGS)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # workers share a GPU
jax.config.update("jax_traceback_in_locations_limit", 0)  # a fifth of the time for lowering
# JAX's caches hold millions of objects, and a full collection takes seconds.
gc.set_threshold(50_000, 20, 1000)

collect_ignore = [] if importlib.util.find_spec("flax") else ["jsvd/nnx.py", "jsvd/linen.py"]


def pytest_sessionfinish():
    gc.freeze()  # pytest collects five times as it ends, and Python once more


@pytest.fixture(autouse=True)
def _names_for_docstrings(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, jsvd=jsvd, np=np, scipy=scipy)
