"""Blanking a file's host code must leave its kernels meaning what they meant."""

import pytest

import gpusched as gs

K = "\n__global__ void k(int* o) { *o = VALUE; }"
HOST = '\nint main() {\n#include "host.inc"\n}\n'
OVERLOADED = "\n__device__ int f(double) { return 1; }\n#define VALUE f(0)" + K
FILES = {
    "host.inc": "std::string only_for_the_host;",
    "values.inc": '5, 6,\n#include "more.inc"',
    "more.inc": "SEVEN",
    "body.inc": "*o = seven();",
    "members.inc": "char b[3]; char c[3];",
    "methods.inl": "void print() { std::cout << 1; } char b;",
    "names.def": "X(RED) X(GREEN)",
    "macros.h": '#define MEMBER char b[5];\n#define BOTH MEMBER\n#define POP _Pragma("pack(pop)")',
}


@pytest.mark.parametrize(
    "source",
    [
        'const int SEVEN = 7;\n__constant__ int T[9] = {\n#include "values.inc"\n};\n'
        "#define VALUE T[2]" + K,
        '__device__ int seven() { return 7; }\n__global__ void k(int* o) {\n#include "body.inc"\n}',
        'struct S { char a;\n#include "members.inc"\n};\n#define VALUE sizeof(S)' + K,
        '#define X(n) n,\nenum { A = 5,\n#include "names.def"\n};\n#define VALUE GREEN' + K,
        '#include "macros.h"\nstruct S { char a; BOTH void print() {} char c; };\n'
        "#define VALUE sizeof(S)" + K,
        '#include "macros.h"\n_Pragma("pack(push, 1)")\nstruct Unused {};\n'
        "struct S { char a; short b; int c; };\nPOP\n#define VALUE sizeof(S)" + K,
        "struct S { char a; __builtin_align__(4) char b; };\n#define VALUE sizeof(S) - 1" + K,
        "#define MORE __device__ int f(int) { return 7; }\nMORE\nvoid host() {}" + OVERLOADED,
        "namespace longer { __device__ int f(int) { return 7; } }\n"
        "namespace l = longer;\nusing namespace l;" + OVERLOADED,
        "#define BEGIN namespace n {\n#define END }\nBEGIN\nvoid host() {}\n"
        "__device__ int f() { return 7; }\nEND\nvoid other() {}\n#define VALUE n::f()" + K,
        "template <class T> struct W { enum { v = 1 }; };\n#define VALUE W<float>::v\n"
        "#define WIDTH(T, n) template <> struct W<T> { enum { v = n }; }\nWIDTH(float, 7);" + K,
        "#define PAIR(T) __device__ struct { T x = 7; }\nPAIR(int) g;\n#define VALUE g.x" + K,
        'struct S { char a[6];\n#include "methods.inl"\n};\n#define VALUE sizeof(S)' + K,
        '#define LOOP(f) void f() { _Pragma("omp parallel") std::vector<int> v; }\n'
        "LOOP(host)\n#define VALUE 7" + K,
        '#include "macros.h"\n#define QUIET\n#define PUSH QUIET _Pragma("pack(push, 1)")\nPUSH\n'
        "struct S { char a; short b; int c; };\nPOP\n#define VALUE sizeof(S)" + K,
        "namespace a { __device__ int f(int) { return 7; } }\n#define USE using namespace a;\nUSE"
        + OVERLOADED,
        "#define TIME(n) void time_##n() { struct timeval t; }\nTIME(a)\n#define VALUE 7" + K,
        "struct P { int x; __device__ constexpr P(int x = 0) : x(x) {} };\n"
        "__device__ const struct P t[2] { P(3), P(7) };\n#define VALUE t[1].x" + K,
        '#if __has_include("macros.h") && !__has_include("none.h")\n#define VALUE 7\n#endif' + K,
        "#if __CUDACC_VER_MAJOR__ > 9 && !defined(__GNUC__)\n#define VALUE 7\n#endif" + K,
    ],
)
@pytest.mark.parametrize("host", ["", HOST])
def test_a_kernel_keeps_its_meaning(client, tmp_path, source, host):
    for name, text in (FILES | {"main.cu": source + host}).items():
        (tmp_path / name).write_text(text + "\n")
    assert client.kernel(tmp_path / "main.cu", "k")[1, 1](gs.out(1))["o"] == 7


def test_a_linked_header_looks_beside_the_link(client, tmp_path):
    (library := tmp_path / "library").mkdir()
    (library / "common.h").write_text('#include "value.h"\n')
    for folder, value in ((library, 1), (tmp_path, 7)):
        (folder / "value.h").write_text(f"#define VALUE {value}\n")
    (tmp_path / "common.h").symlink_to(library / "common.h")
    launch = client.kernel('/* ours */ #include "common.h"' + K, options=["-I", tmp_path])[1, 1]
    assert launch(gs.out(1))["o"] == 7


def test_the_cpu_device_refuses_types_that_its_compiler_sees_otherwise(cpu_client):
    source = "#ifdef __GXX_ABI_VERSION\n#define T double\n#else\n#define T float\n#endif\n"
    for parameter in ("T a", "T* a"):
        with pytest.raises(gs.CompileError, match="another size for g"):
            cpu_client.kernel(f"{source}__global__ void k({parameter}) {{}}")
