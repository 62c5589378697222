import array
import dataclasses
import enum

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpusched as gs
from support import INDEX, SAXPY, floats, saxpy_over

SOURCE = f"""
#include <cuComplex.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>

template <class T> __global__ void copy(const T* in, T* out, size_t n) {{
    {INDEX}
    if (i < n) out[i] = in[i];
}}
template <class T> __global__ void store(T* out, T value) {{ *out = value; }}
__global__ void add_one(int* z, int n) {{ {INDEX} if (i < n) z[i] += 1; }}
__global__ void is_same(const int* a, const int* b, bool* same) {{ *same = a == b; }}

enum Colour {{ red, green, blue }};
struct Gap {{ char a; double b; }};
struct Point {{ float x, y, z; }};
struct Nested : Gap {{ Point points[2]; short4 v; Colour colour; }};
struct Matrix {{ int width; const float* in; float* out; }};
__global__ void negate(Matrix m) {{ m.out[threadIdx.x] = -m.in[threadIdx.x] * m.width; }}
__global__ void twice_b(Gap* gaps) {{ Gap& g = gaps[threadIdx.x]; g.b = 2 * g.b + g.a; }}
__global__ void sum_rows(float** rows, const int* lengths, float* sums) {{
    for (int i = 0; i < lengths[threadIdx.x]; i++) sums[threadIdx.x] += rows[threadIdx.x][i]++;
}}
"""


@pytest.fixture(scope="module")
def kernel(client):
    return lambda name: client.kernel(SOURCE, name)


class Colour(enum.Enum):
    BLUE = 2


@dataclasses.dataclass
class Point:
    z: float
    y: float
    x: float


@pytest.mark.parametrize(
    ("element", "value", "stored"),
    [
        ("float", 2, 2.0),
        ("float", np.float64(0.5), 0.5),
        ("double", 0.1, 0.1),
        ("int", np.uint8(200), 200),
        ("int", -(2**31), -(2**31)),
        ("unsigned long long", 2**64 - 1, 2**64 - 1),
        ("char", "a", 97),
        ("bool", True, True),
        ("half", 1.5, 1.5),
        ("__nv_bfloat16", 1e30, ml_dtypes.bfloat16(1e30)),
        ("Colour", Colour.BLUE, 2),
        ("int4", (5, 6, 7, 8), [5, 6, 7, 8]),
        ("float3", np.array([1.0, 2, 3]), [1, 2, 3]),
        ("cuDoubleComplex", 1 - 2j, 1 - 2j),
        ("Point", (1, 2, 3), (1, 2, 3)),
        ("Point", {"y": 2, "x": 1, "z": 3}, (1, 2, 3)),
        ("Point", Point(3, 2, 1), (1, 2, 3)),
        ("Gap", np.array((1, 2.5), "i1,f8")[()], (1, 2.5)),
    ],
)
def test_a_value_is_packed_by_its_parameters_type(kernel, element, value, stored):
    assert kernel(f"store<{element}>")[1, 1](gs.out(1), value)["out"].tolist() == [stored]


def test_a_nested_struct_with_a_base_class(kernel):
    value = (1, 2.5, [(1, 2, 3), (4, 5, 6)], (7, 8, 9, 10), 2)
    (stored,) = kernel("store<Nested>")[1, 1](gs.out(1), value)["out"]
    assert (stored["b"], stored["points"][1]["y"], stored["v"][3], stored["colour"]) == (
        2.5,
        5,
        10,
        2,
    )


@pytest.mark.parametrize(
    ("element", "value", "cause"),
    [
        ("int", 2**31, "outside -2147483648 to 2147483647"),
        ("int", 1.5, "needs an integer"),
        ("int", "7", "needs an integer"),
        ("int", np.arange(2), "an array of int64"),
        ("unsigned", -1, "outside 0 to"),
        ("float", 1e300, "too large"),
        ("float", 10**400, "too large"),
        ("float", 1j, "needs a number"),
        ("float", None, "needs a number"),
        ("half", 70_000, "too large"),
        ("bool", 2, "outside 0 to 1"),
        ("int4", (1, 2, 3), "3 values"),
        ("Point", (1, 2, "3"), "field z"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_value_that_does_not_fit_names_its_parameter(kernel, element, value, cause):
    with pytest.raises(gs.ArgumentError, match=f"Parameter value .*{cause}"):
        kernel(f"store<{element}>")[1, 1](gs.out(1), value)


@pytest.mark.parametrize(
    ("arguments", "keywords", "cause"),
    [
        ((1, None), {}, "none for y, n"),
        ((1, None, None, 0, 0), {}, "takes 4 arguments, and got 5"),
        ((1, None, None, 0), {"a": 1}, "got a twice"),
        ((1, None, None), {"size": 1}, "no parameter 'size'"),
    ],
)
def test_a_wrong_argument_list_shows_the_signature(client, arguments, keywords, cause):
    with pytest.raises(gs.ArgumentError, match=cause) as error:
        saxpy_over(client, 1)(*arguments, **keywords)
    assert "saxpy(float a, const float* x, float* y, size_t n)" in str(error.value)


class Tensor:
    def __init__(self, device):
        self.device = device

    def __dlpack_device__(self):
        return self.device, 0

    def __array__(self, dtype=None, copy=None):
        return np.arange(3, dtype=np.int32)


@pytest.mark.parametrize(
    ("given", "flat"),
    [
        (np.arange(6, dtype="i4").reshape(2, 3).T, [0, 3, 1, 4, 2, 5]),
        (np.arange(3, dtype=">i4"), [0, 1, 2]),
        (np.arange(3, dtype="i4")[::-1], [2, 1, 0]),
        (np.broadcast_to(np.int32(4), 3), [4, 4, 4]),
        (np.array(9, "i4"), [9]),
        ([[1, 2.0], [3, 4]], [1, 2, 3, 4]),
        (array.array("i", [4, 5]), [4, 5]),
        (Tensor(device=1), [0, 1, 2]),
    ],
)
def test_what_converts_to_an_array_arrives_flat(kernel, given, flat):
    n = len(flat)
    assert kernel("copy<int>").over(n)(given, gs.out(n), n)["out"].tolist() == flat


def test_a_large_transposed_array_in_the_other_byte_order(kernel):
    given = np.arange(3000 * 3001, dtype=">i4").reshape(3000, 3001).T
    expected = given + 1
    kernel("add_one").over(given.size)(given, given.size)
    assert_array_equal(given, expected)


@pytest.mark.parametrize(
    ("element", "given", "cause"),
    [
        ("int", np.arange(3), r"int64, where it needs int32.*astype\(np.int32\)"),
        ("float", np.ones(3), r"float64, where it needs float32.*astype\(np.float32\)"),
        ("int", [1, 2.5], "2.5, which does not fit"),
        ("int", [2**31], "do not fit int32"),
        ("float", [1e300], "does not fit float32"),
        ("int", ["1"], "do not fit"),
        ("int", [[1], [2, 3]], "do not fit"),
        ("int", 3, "needs an array"),
        ("int", {1}, "needs an array"),
        ("int", Tensor(device=2), r"GPU tensor.*\.cpu\(\)"),
        ("int", np.ma.masked_equal(np.arange(3, dtype="i4"), 1), "mask"),
        ("int", gs.out(1), "is const"),
        ("uchar4", np.zeros((4, 4, 3), "u1"), "groups of 4"),
        ("Gap", np.zeros(1, "i1,f4"), "5-byte elements.*16 bytes"),
    ],
)
def test_an_array_of_the_wrong_kind_is_refused(kernel, element, given, cause):
    with pytest.raises(gs.ArgumentError, match=f"Parameter in .*{cause}"):
        kernel(f"copy<{element}>").over(1)(given, gs.out(1), 1)


@pytest.mark.parametrize(
    ("element", "given", "n"),
    [
        ("uchar4", np.arange(24, dtype="u1").reshape(2, 3, 4), 6),
        ("Point", np.arange(6, dtype="f4").reshape(2, 3), 2),
        ("cuDoubleComplex", np.array([1j, 2]), 2),
        ("half", np.array([1, 2], "f2"), 2),
        ("__nv_bfloat16", np.array([1, 2], ml_dtypes.bfloat16), 2),
        ("bool", np.array([True, False]), 2),
    ],
)
def test_arrays_of_compound_and_small_types(kernel, element, given, n):
    copied = kernel(f"copy<{element}>").over(n)(given, np.zeros_like(given), n)["out"]
    assert_array_equal(copied, given)


@pytest.mark.parametrize(
    "dtype",
    [
        [("a", "i1"), ("b", "f8")],
        [("b", ">f8"), ("a", "i1")],
        np.dtype([("a", "i1"), ("b", "f8")], True),
    ],
    ids=["packed", "reordered", "aligned"],
)
def test_records_are_laid_out_as_the_struct_is(kernel, dtype):
    gaps = np.zeros(2, dtype)
    gaps["a"], gaps["b"] = [1, 2], [0.25, 10]
    kernel("twice_b")[1, 2](gaps)
    assert gaps["b"].tolist() == [1.5, 22]


def test_thrusts_complex_numbers(client):
    source = """#include <thrust/complex.h>
    __global__ void k(thrust::complex<float>* z, thrust::complex<float> by) {
        *z = thrust::conj(*z) * by;
    }"""
    assert client.kernel(source)[1, 1]([1j], 2j)["z"][0] == 2


def test_a_list_of_tuples_for_an_array_of_structs(kernel):
    assert kernel("twice_b")[1, 2]([(1, 0.25), (2, 10)])["gaps"]["b"].tolist() == [1.5, 22]


def test_arrays_inside_a_struct(kernel):
    out = np.zeros(2, np.float32)
    assert kernel("negate")[1, 2]((10, floats(1, 2), out))["m.out"] is out
    assert_array_equal(out, [-10, -20])


def test_arrays_of_different_lengths_for_a_pointer_to_pointers(kernel):
    lengths = [3, 0, 1, 100_000]
    rows = [np.ones(n, np.float32) for n in lengths]
    submitted = kernel("sum_rows")[1, 4].submit(rows, lengths, gs.out(4)).result()
    assert_array_equal(submitted["sums"], lengths)
    assert [row.sum() for row in submitted["rows"]] == [2 * n for n in lengths]
    assert_array_equal(kernel("sum_rows")[1, 4](rows, lengths, gs.out(4))["sums"], lengths)
    assert [row.sum() for row in rows] == [2 * n for n in lengths]
    with pytest.raises(gs.ArgumentError, match=r"item 1 .*float64"):
        kernel("sum_rows")[1, 2]([rows[0], np.ones(2)], lengths, gs.out(2))


def test_a_call_writes_through_a_view(kernel):
    z = np.zeros(4, np.int32)
    kernel("add_one").over(2)(z[::2], 2)
    assert_array_equal(z, [1, 0, 1, 0])


def test_lists_read_only_and_const_arrays_are_never_written_back(kernel):
    add_one, listed, frozen, marked = (
        kernel("add_one").over(1),
        [1],
        np.ones(1, "i4"),
        np.ones(1, "i4"),
    )
    frozen.flags.writeable = False
    assert add_one(listed, 1)["z"][0] == add_one(frozen, 1)["z"][0] == 2
    assert "z" not in add_one(gs.const(marked), 1)
    assert listed[0] == frozen[0] == marked[0] == 1


def test_the_same_array_twice_is_one_buffer(client, kernel):
    y = floats(1, 2, 3)
    saxpy_over(client, 3)(1, y[:], y, 3)
    assert_array_equal(y, [2, 4, 6])
    a = np.zeros(2, "i4")
    assert next(kernel("is_same")[1, 1].map([{}], a=a, b=a, same=gs.out(1)))["same"][0]
    assert kernel("is_same")[1, 1](a, a, gs.out(1))["same"][0]
    assert not kernel("is_same")[1, 1](a, a.copy(), gs.out(1))["same"][0]


def test_other_overlaps_with_a_written_array_are_refused(client):
    z = floats(1, 2, 3, 4)
    with pytest.raises(gs.ArgumentError, match="x and y overlap"):
        saxpy_over(client, 3)(1, z[:3], z[1:], 3)
    saxpy_over(client, 2)(1, z[::2], z[1::2], 2)
    assert_array_equal(z, [1, 3, 3, 7])


@pytest.mark.parametrize("shape", [(0,), (3, 0)])
def test_empty_arrays_give_an_empty_result(client, shape):
    kernel, x = client.kernel(SAXPY), np.zeros(shape, np.float32)
    for launch in (kernel.over(shape), kernel[0, 256], kernel[1, 32]):
        assert launch(1, x, gs.out(shape), 0)["y"].shape == shape


@pytest.mark.parametrize("size", [1, 15, 16, 17, 16_383, 16_401, 65_535, 65_536, 65_537])
def test_every_byte_of_a_small_array_goes_there_and_back(client, size):
    source = f"""__global__ void k(const char* x, char* y, char* z, int n) {{
        {INDEX}
        if (i < n) y[i] += x[i], z[i] += x[i];
    }}"""
    launch = client.kernel(source).over(size)
    for x, y in np.random.default_rng(size).integers(1, 60, (2, 2, size), np.int8):
        expected, result = x + y, launch(x, y, gs.out(size, np.int8), size)
        assert np.array_equal(y, expected)
        assert np.array_equal(result["z"], x)


TABLE = """
struct Point { float x, y, z; };
struct Table { float rows[2][3]; };
__constant__ float filter[3][3];
__global__ void k(Table t, Point p, const float* x, float* o) {
    *o = t.rows[1][0] + filter[1][0];
}"""


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        ({"t": ([[1, 2], [3, 4], [5, 6]],)}, r"shape \(3, 2\), whose rows"),
        ({"p": np.zeros(1, [(name, "f4") for name in "yxw"])}, "got y, x, w, where Point has"),
        ({"p": (1, 2, np.ma.masked)}, "field z"),
        ({"x": [1, None]}, "one is None"),
    ],
)
def test_values_that_would_land_in_the_wrong_places_are_refused(client, wrong, cause):
    launch = client.kernel(TABLE)[1, 1]
    right = {"t": ([[1, 2, 3], [4, 5, 6]],), "p": (1, 2, 3), "x": [1], "o": gs.out(1)}
    assert launch.options(constants={"filter": [[0, 0, 0], [3, 0, 0]]})(**right)["o"] == 7
    with pytest.raises(gs.ArgumentError, match="whose rows"):
        launch.options(constants={"filter": [[1, 2], [3, 4]]})
    with pytest.raises(gs.ArgumentError, match=cause):
        launch(**right | wrong)


def test_an_enum_keeps_its_sign(client):
    source = """enum class Up : unsigned char { A = 200 }; enum class Down : signed char { A = -3 };
    __global__ void k(const Up* u, Down d, Up* up, Down* down) { *up = *u, *down = d; }"""
    result = client.kernel(source)[1, 1]([200], -3, gs.out(1), gs.out(1))
    assert (result["up"][0], result["down"][0]) == (200, -3)


def test_structs_within_a_struct_bring_their_arrays(client):
    source = """struct View { const int* p; int n; }; struct Views { View v[2]; };
    __global__ void k(Views s, int* o) { *o = s.v[1].p[s.v[1].n]; }"""
    assert client.kernel(source)[1, 1](([([1], 0), ([2, 7], 1)],), gs.out(1))["o"] == 7
