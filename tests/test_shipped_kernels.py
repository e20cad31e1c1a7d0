"""Each shipped kernel against NumPy, on every device."""

import collections

import numpy as np
import pytest

import arax_client as arax

rng = np.random.default_rng(7)


def random(shape, dtype):
    values = rng.uniform(1, 100, shape)
    return np.asarray(
        values + 1j * rng.uniform(-9, 9, shape) if np.dtype(dtype).kind == "c" else values, dtype
    )


def assert_close(buffer, expected):
    tolerance = {"float32": 2e-5, "complex64": 2e-5}.get(buffer.dtype.name, 1e-12)
    scale = np.abs(expected).max(initial=1) * (buffer.dtype.kind in "fc")
    np.testing.assert_allclose(buffer.get(), expected, rtol=0, atol=tolerance * scale)


def around(x):
    rows, columns = np.indices(x.shape)
    last_row, last_column = x.shape[0] - 1, x.shape[1] - 1
    sideways = x[rows, np.maximum(columns - 1, 0)] + x[rows, np.minimum(columns + 1, last_column)]
    return sideways, x[np.maximum(rows - 1, 0), columns] + x[np.minimum(rows + 1, last_row), columns]


def test_noop(device):
    task = arax.kernel("noop")()
    task.wait()
    assert task.device == device


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "uint64"])
def test_axpy_fill_and_copy(device, dtype):
    for shape in [(), (0,), (257,), (300, 301)]:
        x, y = random(shape, dtype), random(shape, dtype)
        result = arax.asarray(y)
        arax.kernel("axpy")(3, arax.asarray(x), result)
        assert_close(result.copy(), np.add(y, np.multiply(x, 3)))
        arax.kernel("fill")(result, 5)
        assert_close(result, np.full(shape, 5))


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
def test_sum(device, dtype):
    for size in [0, 1, 4096, 4097, 300_000]:
        x, out = random(size, dtype), arax.ones((), dtype)
        arax.kernel("sum")(arax.asarray(x), out)
        assert_close(out, x.sum(dtype=float))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_matmul(device, dtype):
    for (m, k, n), orders in [
        ((1, 1, 1), "CCC"),
        ((33, 70, 17), "CFC"),
        ((20, 9, 40), "FCF"),
        ((3, 0, 2), "CCC"),
    ]:
        a, b = random((m, k), dtype), random((k, n), dtype)
        out = arax.ones((m, n), dtype, orders[2])
        arax.kernel("matmul")(arax.asarray(a, order=orders[0]), arax.asarray(b, order=orders[1]), out)
        assert_close(out, a.astype(float) @ b)


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_fft(device, dtype):
    for shape, order in [((1,), "C"), ((1024,), "C"), ((3, 360), "C"), ((5, 97), "F"), ((0, 8), "C")]:
        x = arax.asarray(random(shape, dtype), order=order)
        out = arax.empty_like(x)
        arax.kernel("fft")(x, out)
        assert_close(out, np.fft.fft(x.get().astype(complex)))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_stencil_and_hotspot(device, dtype):
    for shape in [(1, 1), (1, 200), (200, 1), (67, 131), (0, 4)]:
        x, power, out = random(shape, dtype), random(shape, dtype), arax.empty(shape, dtype)
        sideways, upright = around(x.astype(float))
        arax.kernel("stencil")(arax.asarray(x), out, 0.5, 0.125)
        assert_close(out, 0.5 * x + 0.125 * (sideways + upright))
        arax.kernel("hotspot")(arax.asarray(x), arax.asarray(power), out, 0.25, 0.5, 0.125, 0.0625, 80)
        change = power + 0.5 * (sideways - 2.0 * x) + 0.125 * (upright - 2.0 * x) + 0.0625 * (80.0 - x)
        assert_close(out, x + 0.25 * change)


@pytest.mark.parametrize("dtype", ["int32", "float64"])
def test_pathfinder(device, dtype):
    for shape in [(1, 5), (2, 1), (31, 300), (8, 0)]:
        wall, out = random(shape, dtype), arax.empty(shape[1], dtype)
        arax.kernel("pathfinder")(arax.asarray(wall), out)
        best = wall[0].tolist()
        for row in wall[1:]:
            best = [cost + min(best[max(i - 1, 0) : i + 2]) for i, cost in enumerate(row)]
        assert_close(out, np.array(best))


def test_bfs(device):
    nodes = 2000
    offsets = np.r_[0, np.cumsum(rng.integers(0, 5, nodes) + (np.arange(nodes) == 0) * 5)]
    edges = rng.integers(0, nodes, offsets[-1])
    expected, waiting = np.r_[0, np.full(nodes - 1, -1)], collections.deque([0])
    depth, grew = arax.asarray(expected, np.int32), arax.ones((), np.int32)
    while waiting:
        node = waiting.popleft()
        for target in edges[offsets[node] : offsets[node + 1]]:
            if expected[target] < 0:
                expected[target] = expected[node] + 1
                waiting.append(target)
    graph, level = (arax.asarray(offsets, np.int32), arax.asarray(edges, np.int32)), 0
    while grew:
        arax.kernel("bfs")(*graph, depth, level, grew)
        level += 1
    assert level == expected.max() + 1 > 3
    assert np.array_equal(depth.get(), expected)


@pytest.mark.parametrize(
    ("offsets", "edge"), [([0, 2, 1], 1), ([-5, 1, 1], 1), ([1, 0, 1], 1), ([0, 1, 1], -1)]
)
def test_bfs_checks_every_index(device, offsets, edge):
    arguments = [arax.asarray(each, np.int32) for each in (offsets, [edge], [0, -1])]
    with pytest.raises(arax.KernelError, match="outside the graph"):
        arax.kernel("bfs")(*arguments, 0, arax.zeros((), np.int32)).wait()
