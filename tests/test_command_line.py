import errno
import json

import numpy as np
import pytest

import gpusched as gs
from gpusched_cli.saving import replacing
from support import HUNGRY, SAXPY, command

GREY = """
__global__ void grey(const uchar4* in, unsigned char* out) {
    __shared__ uchar4 tile[4000];
    tile[threadIdx.x] = in[threadIdx.x];
    __syncthreads();
    out[threadIdx.x] = tile[in->x].y;
}
template <int N> __global__ void later() {}"""


@pytest.fixture
def run(tmp_path, client, monkeypatch):
    monkeypatch.setenv("GPUSCHED_ADDRESS", client.address)
    (tmp_path / "a.cu").write_text(
        SAXPY + '__global__ void talk() { printf("\\033[2Jhi\u202e可"); }'
    )
    np.save(tmp_path / "x.npy", np.arange(6, dtype=np.float32).reshape(2, 3))
    return lambda *words: command("run", "a.cu", *words, cwd=tmp_path)


def test_inspect_says_what_limits_occupancy(tmp_path):
    (path := tmp_path / "grey.cu").write_text(GREY)
    report = " ".join(command("inspect", path, "--arch", "sm_75").stdout.split())
    assert "grey(const uchar4* in, unsigned char* out) on sm_75" in report
    assert "shared memory 16,000 bytes" in report
    assert " 64 4 25% shared memory 128 " in report
    assert "later<...> is a template" in report
    assert (
        ".entry _Z5laterILi3E"
        in command("inspect", path, "later<3>", "--arch=sm_90", "--ptx").stdout
    )
    assert json.loads(command("inspect", path, "--json").stdout)["templates"] == ["later"]
    assert "not for sm_35" in command("inspect", path, "--arch", "sm_35").stderr


def test_inspect_from_python_reports_spills():
    (report,) = gs.inspect(HUNGRY, arch="sm_80", options=["--maxrregcount=32"]).kernels
    assert (report.info.registers, report.largest_block) == (32, 1024)
    assert report.info.spilled_bytes > 0
    assert report.info.local_bytes > 0


def test_run_reads_and_writes_npy_files(run, tmp_path):
    done = run("saxpy", "a=2", "x=x.npy", "y=out:2x3", "n=6", "--save", "y=y.npy")
    assert "kernel " in done.stdout
    assert np.load(tmp_path / "y.npy").tolist() == [[0, 2, 4], [6, 8, 10]]
    run("saxpy", "a=-1", "x=x.npy", "y=y.npy", "n=6", "--grid", "1", "--block", "32")
    assert np.load(tmp_path / "y.out.npy").tolist() == [[0, 1, 2], [3, 4, 5]]
    assert np.load(tmp_path / "y.npy").max() == 10


def test_run_covers_every_element_of_nested_lists(run, tmp_path):
    ones = str([[1] * 300] * 2)
    run("saxpy", "a=2", f"x={ones}", f"y={ones}", "n=600")
    assert np.load(tmp_path / "y.out.npy").tolist() == [[3] * 300] * 2
    source = "__global__ void k(const float2* a, float* b) { if (!threadIdx.x) *b = a[1].y; }"
    (tmp_path / "a.cu").write_text(source)
    run("k", "a=[(1, 2), (3, 4)]", "b=out:2")
    assert np.load(tmp_path / "b.out.npy").tolist() == [4, 0]


PLANE = """#include <cuda_bf16.h>
__global__ void plane(const __nv_bfloat16* a, __nv_bfloat16* b, int* c) {
    if (!threadIdx.x && !threadIdx.y) *b = *a;
}"""


def test_run_loses_no_output_and_guesses_no_axes(run, tmp_path):
    (tmp_path / "a.cu").write_text(PLANE)
    np.save(tmp_path / "b.out.npy", np.float32([1.5]))
    words = "plane", "a=b.out.npy", "b=out:1", "c=out:1"
    assert "along 2 axes" in run(*words).stderr
    assert "b and c would both" in run(*words, "--save", "c=./b.out.npy").stderr
    assert not run(*words, "--over", "1x1").returncode
    assert np.load(tmp_path / "b.out.npy").tolist() == [1.5]


def test_a_save_that_fails_leaves_the_old_file(tmp_path):
    (path := tmp_path / "kept.npy").write_text("old")

    def fill_the_disk():
        with replacing(path) as file:
            file.write(b"half")
            raise OSError(errno.ENOSPC, "No space left")

    with pytest.raises(gs.Error, match="No space left"):
        fill_the_disk()
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


def test_what_a_kernel_prints_stays_text(run, monkeypatch):
    assert run("talk", "--over", "1").stdout.startswith("\\x1b[2Jhi\\u202e可\n")
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert "\\u53ef" in run("talk", "--over", "1").stdout


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["a=2", "x=none.npy"], "none.npy does not exist"),
        (["a=two"], "a=two is no number"),
        (["a"], "not name=value"),
        (["a=2", "x=x.npy", "y=out:1", "n=6"], "Give --over"),
        (["a=2", "x=x.npy"], "none for y, n"),
        (["--save", "x=z.npy"], "no output"),
        (["--save", "n=z.npy"], "no output"),
        (["--save", "y=no/folder/z.npy"], "cannot be written"),
        (["--save", "y=x.npy/z.npy"], "cannot be written"),
        (["a=2", "x=[1,2,3]", "y=out:1", "n=3"], "Give --over"),
        (["y=out:1:,"], "no dtype"),
        (["--over", "1,000"], "Write 1000 or 1x000"),
    ],
)
def test_run_explains_bad_input(run, words, cause):
    done = run("saxpy", *words)
    assert done.returncode == 1
    assert cause in done.stderr
    assert "Traceback" not in done.stderr
