import os

import numpy as np
import pytest

import gpusched as gs

ONE = "__global__ void k(int* o) {\n    // 可能\n    o[0] = 1;\n}\n"
WHOLE_FILE = r"""
#include <stdio.h>
#include <stdint.h>
#include <sys/time.h>
#include <cfloat>
#include <cmath>
#include <iostream>
#include <vector>
#include "cuda_runtime.h"
#include <cuda_fp16.h>
using namespace std;
using std::cout;

#define CHECK(call) do { if ((call) != cudaSuccess) cout << "failed {"; } while (0)
#define BOTH __host__ __device__
const int FACTOR = 3;
vector<float> samples(10);

struct Scale {
    float by;
    BOTH float operator()(float x) const { return by * x; }
    void print() const { cout << by; }
};
static void report(const vector<float>& values) { for (float v : values) printf("%f}", v); }
constexpr int square(int x) { return x * x; }

namespace ns {
template <class T> __global__ void fill(T* o) {
    o[0] = Scale{FACTOR}(std::sqrt(4.0f)) + square(2) + (uint8_t)257 + (FLT_MAX > M_PI);
}
}
extern "C" __global__ void unfinished(cudaDeviceProp* unknown_to_nvrtc) {}

int main() {
    float* o;
    CHECK(cudaMalloc(&o, 4));
    ns::fill<float><<<1, 1>>>(o);
    report(samples);
}
"""


def first_output(client, source, *name, **keywords):
    return client.kernel(source, *name, **keywords)[1, 1](gs.out(1))[0][0]


def test_a_whole_program(client, tmp_path):
    (path := tmp_path / "whole.cu").write_text(WHOLE_FILE)
    assert first_output(client, path, "ns::fill<float>") == 12
    assert first_output(client, str(path), "ns::fill<int>") == 12


HOST = '\nint main() { printf("%s", std::string("x").c_str()); }\n'
K = "__global__ void k(int* o) { *o = VALUE; }"


@pytest.mark.parametrize(
    "source",
    [
        "#define MAKE(name) __global__ void name(int* o) { *o = 7; }\nMAKE(k)\n",
        '#define KERNEL extern "C" __global__\nKERNEL void k(int* o) { *o = 7; }',
        'extern "C" {\n#define VALUE 7\n' + K + "\nvoid wrap() { k<<<1, 1>>>(0); }\n}",
        "namespace { static __global__ void k(int* o) { *o = 7; } }",
        "enum { VALUE = 7 };" + K,
        "typedef struct { int a[7]; } T;\n#define VALUE sizeof(T) / 4\n" + K,
        "template <int N> struct F { static const int v = N; };\n"
        "template <> struct F<1> { static const int v = 7; };\n#define VALUE F<1>::v\n" + K,
        "template <class T = int> __device__ T f() { return 1; }\n"
        "template <> __device__ int f<int>() { return 7; }\n#define VALUE f<int>()\n" + K,
        "__device__ int operator+(int2 a, int b) { return a.x + b; }\n"
        "#define VALUE int2{3, 0} + 4\n" + K,
        "__device__ int seven() { return 7; }\n__device__ int (*chosen)() = seven;\n"
        "#define VALUE chosen()\n" + K,
        "#ifdef A\nvoid host(int a) {\n#else\nvoid host() {\n#endif\n}\n#define VALUE 7\n" + K,
        "#if 0\nit's prose {\n#endif\n#define VALUE 7\n" + K,
        'const char* help = R"x(}" )x";\n#define VALUE 7\n' + K,
        "const int VALUE = sizeof(int) > 2 ? 7 : 0;" + K,
        "struct __align__(8) A { A(); int a = 7; };\nA::A() { std::cout << 1; }\n"
        "#define VALUE sizeof(A) - 1\n" + K,
        "#include <limits>\n#define VALUE std::numeric_limits<char>::digits\n" + K,
        "#define old_lock lock\ntypedef pthread_mutex_t old_lock;\n#define VALUE 7\n" + K,
        "#define seven v2_seven\n__device__ int seven() { return 7; }\n#define VALUE v2_seven()\n"
        + K,
        "#include <stdnoreturn.h>\n#include <complex.h>\n#define VALUE 7\n" + K,
        "#include <opencv2/core.hpp>\nusing namespace cv;\nMat image;\n#define VALUE 7\n" + K,
    ],
    ids=lambda source: source[:30],
)
def test_ways_of_writing_around_host_code(client, source):
    assert first_output(client, source + HOST, "k") == 7


def test_a_block_that_one_header_opens_and_another_closes(client, tmp_path):
    (tmp_path / "begin.h").write_text('extern "C" {\n')
    (tmp_path / "end.h").write_text("}\n")
    source = '#include "begin.h"\nvoid host(FILE*);\n#include "end.h"\n#define VALUE 7\n' + K + HOST
    assert first_output(client, source, include_dirs=[tmp_path]) == 7


def test_own_integer_typedefs_as_written_for_nvrtc(client):
    source = "typedef unsigned long long uint64_t;\n__global__ void k(uint64_t* o) { *o = 7; }"
    assert first_output(client, source) == 7


def test_an_error_points_at_the_users_file_and_line(client, tmp_path):
    (tmp_path / "part.cuh").write_text("\n\n__device__ int part() { return missing; }")
    (path := tmp_path / "main.cu").write_text(
        f'#include "part.cuh"\n#define VALUE part()\n{K}{HOST}'
    )
    with pytest.raises(gs.CompileError, match=r'part\.cuh\(3\): error: identifier "missing"'):
        client.kernel(path)


@pytest.mark.parametrize("name", ["fil", None, "ns::fill"])
def test_an_unclear_name_lists_the_kernels(client, name):
    source = ONE + "namespace ns { template <class T> __global__ void fill(T*) {} }"
    with pytest.raises(gs.CompileError, match=r"kernels are: k, ns::fill<\.\.\.>"):
        client.kernel(source, name)


def test_options_and_include_folders(client, tmp_path):
    (tmp_path / "deep").mkdir()
    (tmp_path / "deep/a.h").write_text('#pragma once\n#include "../b.h"\nconst int A = B + 1;')
    (tmp_path / "b.h").write_text('#pragma once\n#include "deep/a.h"\n#define B (GIVEN * 2)')
    source = '#include <deep/a.h>\n#include "b.h"\n#define VALUE A\n' + K
    assert (
        first_output(client, source, options=["-D", "GIVEN=3", "-O3"], include_dirs=[tmp_path]) == 7
    )
    assert first_output(client, source, options=f"-DGIVEN=4 -I{tmp_path}") == 9
    with pytest.raises(gs.CompileError, match=r"(?s)deep/a\.h.*include_dirs"):
        client.kernel(source)


def test_an_edited_header_is_noticed_whatever_its_time(client, tmp_path):
    (path := tmp_path / "main.cu").write_text('#include "v.h"\n' + K)
    for value in (1, 2):
        (tmp_path / "v.h").write_text(f"#define VALUE {value}")
        os.utime(tmp_path / "v.h", (0, 0))
        assert first_output(client, path) == value


def test_files_as_editors_save_them(client, tmp_path):
    (path := tmp_path / "a b é.cu").write_bytes(ONE.replace("\n", "\r\n").encode("utf-8-sig"))
    assert first_output(client, path) == first_output(client, path.read_bytes().decode()) == 1
    for encoding in ("shift-jis", "utf-16", "utf-16-le"):
        path.write_bytes(ONE.encode(encoding))
        with pytest.raises(gs.CompileError, match="not UTF-8"):
            client.kernel(path)


@pytest.mark.parametrize(
    ("source", "keywords", "cause"),
    [
        ("missing.cu", {}, "missing.cu cannot be read"),
        ("", {}, "no __global__ function"),
        (7, {}, "text or a path"),
        (" " * (17 << 20), {}, "over 16 MiB"),
        ("__global__ void k(int& a) {}", {}, "reference"),
        ("__managed__ int m; __global__ void k() { m = 1; }", {}, "__managed__"),
        (ONE, {"options": ["--pre-include=/etc/hostname"]}, "not accepted"),
        (ONE, {"signature": "int* o"}, "for binaries"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_cannot_compile_says_why(client, source, keywords, cause):
    with pytest.raises(gs.CompileError, match=cause):
        client.kernel(source, **keywords)


@pytest.mark.parametrize("guard", ["1", "defined(__GXX_ABI_VERSION)"])
def test_a_source_cannot_read_a_file_that_was_not_sent(cpu_client, tmp_path, guard):
    from gpusched.sandbox import is_available

    if not is_available():
        pytest.skip("needs Landlock")
    (secret := tmp_path / "secret").write_text("swordfish")
    with pytest.raises(gs.CompileError, match="Permission denied") as error:
        cpu_client.kernel(f'#define PATH "{secret}"\n#if {guard}\n#include PATH\n#endif\n{ONE}')
    assert "swordfish" not in str(error.value)


def test_a_slow_compile_is_stopped_and_stalls_no_job(device):
    from concurrent.futures import ThreadPoolExecutor

    doubling = "".join(f"#define M{i + 1} M{i} M{i}\n" for i in range(40))
    with gs.local([device], compile_time=8) as client, ThreadPoolExecutor() as threads:
        launch = client.kernel(ONE)[1, 1]
        slow = threads.submit(client.kernel, f"#define M0\n{doubling}M40\n{ONE}")
        ran = [launch(np.zeros(1, "i4"))["o"][0] for _ in range(10)]
        assert (ran, slow.done()) == ([1] * 10, False)
        with pytest.raises(gs.CompileError, match=r"compile_time|compile_memory"):
            slow.result()
        assert first_output(client, "#define VALUE 7\n" + K) == 7
