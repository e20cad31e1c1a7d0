"""Buffers behave like NumPy's arrays, as far as they go."""

import copy
import gc
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import arax_client as arax

GRID = np.arange(6000.0).reshape(60, 100)
PARTICLE = np.dtype([("position", "f4", 3), ("id", "i2")], align=True)


def read_only(array):
    array.flags.writeable = False
    return array


class Tensor:
    """Speaks only DLPack, as another library's tensor would."""

    def __dlpack__(self, **options):
        return GRID.__dlpack__(**options)

    def __dlpack_device__(self):
        return GRID.__dlpack_device__()


@pytest.mark.parametrize(
    "source",
    [
        GRID,
        GRID.T,
        GRID[:, :4],
        GRID[::-2, ::3],
        GRID.astype(">f4"),
        read_only(GRID.copy()),
        np.broadcast_to(GRID[0], (9, 100)),
        [[1, 2], [3, 4]],
        3.5,
        [True, False],
        np.zeros((0, 3)),
        np.array([1 + 2j], ">c8"),
        np.array(["2027-01-04"], "M8[D]"),
        np.array([((1, 2, 3), 4)] * 3, PARTICLE),
        np.array([(1, 2.5)], [("a", ">i4"), ("b", ">f8")]),
    ],
)
def test_what_goes_in_comes_out(either_carrier, source):
    buffer, expected = arax.asarray(source), np.asarray(source)
    assert np.array_equal(buffer.get(), expected)
    assert np.array_equal(arax.asnumpy(buffer.copy()), expected)
    assert (buffer.shape, buffer.size, buffer.ndim) == (expected.shape, expected.size, expected.ndim)
    assert (buffer.nbytes, buffer.dtype) == (expected.nbytes, expected.dtype.newbyteorder("="))


def test_a_kernel_sees_the_layout_that_cupy_would_give(server):
    first_three = arax.OpenCLKernel(
        "kernel void k(global const double *x, global double *out) {"
        "out[get_global_id(0)] = x[get_global_id(0)]; }",
        "k",
    )
    for source, expected in [
        (GRID.T, [0, 1, 2]),
        (GRID[:, :2], [0, 1, 100]),
        (GRID.astype(">f8"), [0, 1, 2]),
    ]:
        out = arax.empty(3)
        first_three(1, 3, (arax.asarray(source), out))
        assert out.get().tolist() == expected
    assert arax.asarray(GRID.T).strides == GRID.T.strides
    assert arax.asarray(GRID.T, order="C").strides == (480, 8)


def test_a_dlpack_tensor_is_copied(server):
    assert np.array_equal(arax.asarray(Tensor(), np.float32).get(), GRID.astype(np.float32))


@pytest.mark.parametrize(
    "make",
    [
        lambda xp: xp.zeros((2, 3), np.int8),
        lambda xp: xp.ones((40, 300), order="F"),
        lambda xp: xp.full(5000, 2.5, np.float16),
        lambda xp: xp.full((2, 2), [1, 2]),
        lambda xp: xp.full((), 1j),
        lambda xp: xp.full(3, -0.0),
        lambda xp: xp.arange(5),
        lambda xp: xp.arange(1, 2, 0.25, dtype=np.float32),
        lambda xp: xp.zeros_like(xp.asarray(GRID.T)),
        lambda xp: xp.ones_like([[1, 2]], dtype=np.uint8),
        lambda xp: xp.full_like(xp.arange(4), 9, shape=(2, 5)),
    ],
)
def test_creation_follows_numpy(server, make):
    buffer, expected = make(arax), make(np)
    assert (buffer.dtype, buffer.shape, buffer.strides) == (expected.dtype, expected.shape, expected.strides)
    assert buffer.get().tobytes() == expected.tobytes()


def test_views_share_memory_as_numpy_views_do(server):
    @given(st.data(), npst.array_shapes(min_dims=0, min_side=0), st.sampled_from("CF"))
    def check(data, shape, order):
        array = np.array(np.arange(np.prod(shape), dtype=np.int32).reshape(shape), order=order)
        buffer = arax.asarray(array)
        index = data.draw(npst.basic_indices(shape, allow_newaxis=True))
        part = array[index]
        if not part.flags.forc:
            with pytest.raises(ValueError, match="contiguous"):
                buffer[index]
            return
        assert np.array_equal(buffer[index].get(), part)
        array[index] = buffer[index] = data.draw(st.sampled_from([-1, -part]))
        assert np.array_equal(buffer.get(), array)

    check()


def test_reshape_and_view(server):
    buffer = arax.arange(12, dtype=np.int32)
    buffer.reshape(3, -1)[1].view(np.uint8).fill(255)
    assert buffer.get().tolist() == [0, 1, 2, 3, -1, -1, -1, -1, 8, 9, 10, 11]
    assert buffer[4:].ptr == buffer.ptr + 16
    assert buffer[-1].item() == 11
    assert [row.get().tolist() for row in buffer[:4].reshape(2, 2)] == [[0, 1], [2, 3]]
    buffer[1:4] = buffer[:3]
    assert buffer[:4].get().tolist() == [0, 0, 1, 2]


def test_fill_takes_any_element(server):
    for dtype, value in [
        (np.complex128, 1 - 2j),
        (np.float16, 0.5),
        (bool, True),
        (PARTICLE, ((1, 2, 3), 4)),
    ]:
        buffer = arax.empty((3, 2), dtype)
        buffer.fill(value)
        assert np.array_equal(buffer.get(), np.full((3, 2), np.array(value, dtype)))


@pytest.mark.parametrize("size", [10, 3_000_000])
def test_the_host_array_is_free_as_soon_as_set_returns(either_carrier, size):
    host, buffer, out = np.ones(size, np.int32), arax.empty(size, np.int32), np.zeros(2 * size, np.int32)
    buffer.set(host)
    host[:] = 5
    buffer[1:].set(host[1:])
    assert buffer.get(out=out[::2]).base is out
    assert (out[0], out.sum()) == (1, 5 * size - 4)


def test_map_gives_the_memory_itself(either_carrier):
    axpy, buffer = arax.kernel("axpy"), arax.ones(5000)
    with arax.Queue(device="own1"):
        axpy(1, buffer, buffer)
        with buffer.map() as array:
            assert array.sum() == 10_000
            array[0] = 50
            assert buffer[0].item() == 50
            with pytest.raises(ValueError, match="mapped"):
                axpy(1, buffer[:1], buffer[1:2])
        axpy(1, buffer, buffer)
    with buffer[:2].map(readonly=True) as array:
        assert array.tolist() == [100, 4]
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 1
    assert set(buffer.locations) == {"host", "own1"}


def test_two_maps_are_the_same_memory(server):
    buffer = arax.zeros(100_000)
    addresses = set()
    for _ in range(2):
        with buffer.map() as array:
            addresses.add(array.ctypes.data)
    assert len(addresses) == 1


def test_an_array_kept_after_free_or_close_stays_as_it_was(main_server):
    with main_server.connect():
        buffer = arax.full(100_000, 7)
        with buffer.map() as kept:
            pass
        buffer.free()
        for _ in range(3):
            assert arax.asarray(np.ones(100_000, int)).get().sum() == 100_000
        assert kept.sum() == 700_000
    gc.collect()
    main_server.status()
    assert kept.sum() == 700_000


def test_a_freed_buffer_still_serves_the_tasks_already_submitted(server):
    gate, x, out = server.gate(), arax.full(5000, 3, np.int32), arax.zeros(5000, np.int32)
    arax.kernel("hold")(gate.number)
    arax.kernel("axpy")(2, x, out)
    x.free()
    assert arax.asarray(np.full(5000, 9, np.int32)).get().sum() == 45_000
    gate.open()
    assert out.get().sum() == 30_000
    with pytest.raises(ValueError, match="freed"):
        x.get()
    with pytest.raises(ValueError, match="'x' has been freed"):
        arax.kernel("axpy")(2, x, out)


def test_collected_buffers_are_freed(server):
    for _ in range(200):
        arax.ones(1000)[5:].fill(2)
    arax.synchronize()
    assert [each["buffers"] for each in arax.status()["clients"] if each["name"] == "test"] == [0]


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (lambda b: b + b, TypeError, "no arithmetic"),
        (lambda b: b == 1, TypeError, "no arithmetic"),
        (lambda b: b.set(np.zeros(4)), ValueError, "shape"),
        (lambda b: b.set(np.zeros(3, complex)), TypeError, "complex128"),
        (lambda b: b.get(out=np.zeros(3, np.int8)), TypeError, "int8"),
        (lambda b: b.get(out=read_only(np.zeros(3))), ValueError, "read-only"),
        (lambda b: b[[0, 1]], TypeError, "integers and slices"),
        (lambda b: b[3], IndexError, "out of bounds"),
        (lambda b: b.reshape(2, 2), ValueError, "reshape"),
        (lambda b: b.item(), ValueError, "one element"),
        (lambda b: b.fill([1, 2]), ValueError, "one value"),
        (pickle.dumps, TypeError, "pickled"),
        (copy.deepcopy, TypeError, "buffer.copy"),
        (lambda b: arax.zeros(-1), ValueError, "shape"),
        (lambda b: arax.zeros(3, object), TypeError, "numbers"),
        (lambda b: arax.zeros(3, access="fast"), ValueError, "read_only"),
        (lambda b: arax.zeros(1 << 50), arax.OutOfMemory, "larger than any memory"),
    ],
)
def test_a_mistake_raises_at_the_call_and_loses_nothing(server, mistake, error, words):
    buffer = arax.arange(3.0)
    with pytest.raises(error, match=words):
        mistake(buffer)
    assert buffer.get().tolist() == [0, 1, 2]


def test_more_than_two_gibibytes_arrive_whole(either_carrier):
    period = np.random.default_rng(0).integers(0, 256, 1_000_003, np.uint8)
    source = np.broadcast_to(period, (2150, period.size))
    assert source.nbytes > 1 << 31
    buffer = arax.asarray(source)
    with arax.Queue(device="shared"):
        buffer[-1, -5:].fill(1)
    result = buffer.get()
    assert all(np.array_equal(row, period) for row in result[:-1])
    assert np.array_equal(result[-1], np.r_[period[:-5], [1] * 5])


@pytest.mark.parametrize("shape", [(1, 3_000_001), (1733, 1733), (3_000_001,)])
@pytest.mark.parametrize("order", "CF")
def test_a_large_copy_keeps_every_element_in_its_place(server, shape, order):
    host = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)[::-1]
    x = arax.empty(shape, np.int64, order)
    x.set(host)
    assert np.array_equal(x.get(np.empty(shape, np.int64)), host)
