"""Several devices and several processes. `make test` runs this file on four CPU devices."""

import re
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.sparse import BCOO
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jsvd

from oracles import (
    check_state,
    check_svd,
    decaying,
    dense_gradient,
    exact,
    gaussian,
    random_sparse,
    relative_error,
)

pytestmark = pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")

# A length that nothing else in a program has, so that it is recognised in any collective.
LONG, SHORT, K = 1036, 100, 5
ROWS, COLUMNS = P("x", None), P(None, "x")


def mesh_of(kind):
    return jax.make_mesh((4,), ("x",), (kind,), devices=jax.devices()[:4])


def run_locally(f, *args, length):
    """Run `f`, and check that no message between devices grows with the split axis."""
    program = jax.jit(f).lower(*args).compile()
    pattern = r"= (.*) (?:all-gather|all-reduce|all-to-all|collective-permute)(?:-start)?\("
    shapes = re.findall(pattern, program.as_text())
    assert shapes
    sizes = {int(size) for shape in shapes for size in re.findall(r"(?<=[\[,])\d+", shape)}
    assert not {size for size in sizes if size >= length // 4}, shapes
    return program(*args)


def same_split(array, mesh, spec):
    return array.sharding.is_equivalent_to(NamedSharding(mesh, spec), array.ndim)


def workload(X, C):
    def loss(X):
        state, Z = jsvd.fit_transform(X, K, center=True)
        rebuilt = jsvd.inverse_transform(state, jsvd.transform(state, X))
        return jnp.sum(C * rebuilt) + state.explained_variance_ratio.sum(), (state, Z)

    return jax.grad(loss, has_aux=True)(X)


def test_numpy_rows_leave_the_components_split():
    X, mesh = decaying((30, 20)), mesh_of(AxisType.Auto)
    state = jsvd.fit(X, K)
    Vt = np.asarray(state.components)
    state = state.replace(components=jax.device_put(Vt, NamedSharding(mesh, COLUMNS)))
    assert relative_error(jsvd.transform(state, X), X @ Vt.T) < 1e-5
    Z = gaussian(30_000, K)
    rows = jsvd.inverse_transform(state, Z)
    assert same_split(rows, mesh, COLUMNS)
    assert relative_error(rows, Z @ Vt) < 1e-5


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("spec", [ROWS, COLUMNS])
class TestMeshes:
    @staticmethod
    def place(kind, spec, *arrays):
        """Split the long axis of each array."""
        mesh = mesh_of(kind)
        arrays = [A if spec == ROWS else A.T for A in arrays]
        return mesh, arrays, jax.device_put(arrays, NamedSharding(mesh, spec))

    def test_fit_and_gradient(self, kind, spec):
        X, C = decaying((LONG, SHORT)), gaussian(LONG, SHORT)
        mesh, whole, split = self.place(kind, spec, X, C)
        with jax.set_mesh(mesh):
            gradient, (state, Z) = run_locally(workload, *split, length=LONG)
        check_state(whole[0], jax.device_get(state), center=True, Z=Z)
        assert relative_error(gradient, jax.jit(workload)(*whole)[0]) < 1e-3
        assert same_split(Z, mesh, P(spec[0], None))
        assert same_split(state.components, mesh, P(None, spec[1]))

    def test_plain_calls(self, kind, spec):
        mesh, [X], [split] = self.place(kind, spec, decaying((LONG, SHORT)))
        result = jsvd.svd(split, K)
        check_svd(X, result)
        assert same_split(result.U, mesh, P(spec[0], None))
        assert same_split(result.Vt, mesh, P(None, spec[1]))

    def test_update(self, kind, spec):
        mesh, [X], [split] = self.place(kind, spec, decaying((LONG, SHORT)))

        def first(X):
            return jsvd.update(jsvd.empty_state(X.shape[1], K, center=True), X)

        with jax.set_mesh(mesh):
            state = run_locally(first, split, length=LONG)
        check_state(X, jax.device_get(state), center=True)


@pytest.mark.parametrize("spec", [ROWS, COLUMNS])
def test_split_short_side_given_by_in_shardings(spec):
    X = decaying((LONG, 1200)) if spec == ROWS else decaying((1200, LONG))
    sharding = NamedSharding(mesh_of(AxisType.Auto), spec)
    program = jax.jit(lambda X: jsvd.svd(X, K), in_shardings=sharding).lower(X).compile()
    assert not re.search(rf"\b{LONG}\b[^=]* all-(gather|reduce)", program.as_text())
    check_svd(X, program(X))


def test_long_sums_stay_local():
    X = gaussian(4 * 40_001, 8) + 1
    split = jax.device_put(X, NamedSharding(mesh_of(AxisType.Auto), ROWS))
    check_svd(X, run_locally(lambda X: jsvd.svd(X, 2), split, length=len(X)))


@pytest.mark.parametrize("kind", ["dense", "sparse"])
def test_shard_map(kind):
    X, C = random_sparse((LONG, SHORT)), gaussian(LONG, SHORT)

    def own_block(X):
        """Give every device a BCOO block of one shape, padded with out-of-range indices."""
        indices = jnp.argwhere(X, size=X.size // 8, fill_value=X.shape)
        return BCOO((X.at[*indices.T].get(mode="fill", fill_value=0), indices), shape=X.shape)

    def local(X, C):
        def loss(X):
            block = own_block(X) if kind == "sparse" else X
            state, Z = jsvd.fit_transform(block, K, center=True, axis_name="x")
            streamed = jsvd.update(jsvd.empty_state(SHORT, K), block, axis_name="x")
            value = jnp.sum(C * jsvd.inverse_transform(state, Z))
            return jax.lax.psum(value, "x"), (state, streamed)

        return jax.grad(loss, has_aux=True)(X)

    mapped = jax.shard_map(local, mesh=mesh_of(AxisType.Auto), in_specs=ROWS, out_specs=(ROWS, P()))
    gradient, (state, streamed) = run_locally(mapped, X.toarray(), C, length=LONG)
    check_state(X, state, center=True, implicit=True)
    check_state(X, streamed)

    # The rebuilt matrix is the rank-k approximation of the centred one, plus the mean.
    stored = X.toarray() != 0
    expected = dense_gradient(exact(X) - exact(X).mean(0), C, K)
    expected = expected - expected.mean(0) + C.mean(0)
    assert relative_error(np.asarray(gradient)[stored], expected[stored]) < 1e-3


def test_layer():
    pytest.importorskip("flax")
    X, C, auto = decaying((LONG, 16)), gaussian(LONG, K), mesh_of(AxisType.Auto)
    plain = jsvd.linen.TruncatedSVD(K, False, center=True, whiten=True)
    variables = jax.device_get(plain.clone(use_running_average=True).init(jax.random.key(0), X))

    def step(X, C, layer=plain):
        def loss(X):
            y, new = layer.apply(variables, X, mutable="batch_stats")
            return jnp.sum(y * C), new["batch_stats"]["running"]["basis"]

        return jax.grad(loss, has_aux=True)(X)

    named, whole = plain.clone(axis_name="x"), jax.jit(step)(X, C)
    manual = jax.shard_map(
        lambda X, C: step(X, C, named), mesh=auto, in_specs=ROWS, out_specs=(ROWS, P())
    )
    for mesh, sharded in (auto, step), (mesh_of(AxisType.Explicit), step), (auto, manual):
        with jax.set_mesh(mesh):
            actual = run_locally(sharded, *jax.device_put((X, C), ROWS), length=LONG)
        for ours, expected in zip(actual, whole, strict=True):
            assert relative_error(ours, expected) < 1e-3


_PROCESS = """
import sys, jax, numpy as np
jax.config.update("jax_num_cpu_devices", 1)
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1])
import jsvd
X = np.random.default_rng(0).standard_normal((400, 90)).astype("f")
rows = jax.NamedSharding(jax.make_mesh((2,), ("x",)), jax.P("x", None))
mine = jax.make_array_from_process_local_data(rows, np.split(X, 2)[jax.process_index()])
state, Z = jsvd.fit_transform(mine, 5)
np.testing.assert_allclose(state.singular_values, np.linalg.svd(X)[1][:5], rtol=1e-4)
assert Z.addressable_data(0).shape == (200, 5)
"""


def test_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    processes = [subprocess.Popen([sys.executable, "-c", _PROCESS, address, i]) for i in "01"]
    try:
        assert [process.wait(120) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
