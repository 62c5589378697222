import re
import struct

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpusched as gs
from gpusched.protocol.kernels import Source
from gpusched_worker.compiler.service import Compiler
from support import SAXPY, floats

SIGNATURE = "float a, const float* x, float* y, size_t n"
PTX, CUBIN = 1, 2


@pytest.fixture(scope="module")
def compiler(tmp_path_factory):
    return Compiler(tmp_path_factory.mktemp("cache"), 1 << 20)


@pytest.fixture(scope="module")
def target(client):
    return client.devices()[0].target.replace("cpu", "sm_80")


@pytest.fixture(scope="module")
def binaries(compiler, target):
    source = Source("a.cu", {"a.cu": SAXPY})
    other = "sm_75" if target != "sm_75" else "sm_90"
    cubins = {arch: compiler.build(source, arch).image for arch in (other, target)}
    return {
        "ptx": compiler.inspect(source, "sm_75").ptx.encode(),
        "cubin": cubins[target],
        "fatbin": fatbin(*((CUBIN, arch, image) for arch, image in cubins.items())),
        "foreign": cubins[other],
    }


def fatbin(*held):
    """Each entry's header points to its compile options, which are empty."""
    header = struct.Struct("<HHIQ4xIHHI8xQ16xI12x")
    entries = b"".join(
        header.pack(kind, 0x101, 80, len(image), 64, 8, 1, int(arch[3:]), 0x11, 72) + image
        for kind, arch, image in held
    )
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(entries)) + entries


def build(compiler, target, binary, signature=None, kernel=None):
    return compiler.build(Source("file", {}, kernel, (), binary, signature), target).info


@pytest.mark.parametrize("form", ["ptx", "cubin", "fatbin"])
def test_a_declared_signature_is_checked_against_the_binary(compiler, target, binaries, form):
    assert build(compiler, target, binaries[form], SIGNATURE).signature == f"saxpy({SIGNATURE})"
    with pytest.raises(gs.CompileError, match=r"\[4, 8, 8, 4\] bytes.*\[4, 8, 8, 8\]"):
        build(compiler, target, binaries[form], SIGNATURE.replace("size_t", "int"))
    with pytest.raises(gs.CompileError, match="kernels are: saxpy"):
        build(compiler, target, binaries[form], kernel="daxpy")


@pytest.mark.parametrize("form", ["whole", "shard"])
def test_ptx_may_use_what_only_its_card_has(compiler, binaries, form):
    ptx = binaries["ptx"].replace(b"sm_75", b"sm_90a")
    ptx = ptx.replace(b"ret;", b"wgmma.fence.sync.aligned;\nret;")
    source = Source("file", {}, binary=ptx, form=form)
    assert compiler.build(source, "sm_90").info.name == "saxpy"
    with pytest.raises(gs.CompileError, match="cannot be built for sm_100"):
        compiler.build(source, "sm_100")


def test_a_binary_that_does_not_fit_names_both_sides(compiler, target, binaries):
    with pytest.raises(gs.CompileError, match=rf"built for sm_\d+, and the card is {target}"):
        build(compiler, target, binaries["foreign"])
    with pytest.raises(gs.CompileError, match=r"99\.1; current version is"):
        build(compiler, target, re.sub(rb"\.version \S+", b".version 99.1", binaries["ptx"]))


@pytest.mark.parametrize("form", ["ptx", "cubin", "fatbin"])
def test_a_cut_binary_is_refused(compiler, target, binaries, form):
    for length in (1, 20, len(binaries[form]) // 2, len(binaries[form]) - 9):
        with pytest.raises(gs.CompileError):
            build(compiler, target, binaries[form][:length])


@pytest.mark.parametrize(
    "typed",
    [
        "__global__ void saxpy(\n{});",
        "{};",
        "void __launch_bounds__(256) saxpy({}) {{",
        "// x, y\n{} /* ; */",
    ],
)
def test_a_signature_as_people_paste_it(compiler, target, binaries, typed):
    info = build(compiler, target, binaries["cubin"], typed.format(SIGNATURE))
    assert info.signature == f"saxpy({SIGNATURE})"


def test_a_cubin_for_one_card_goes_to_no_later_one(compiler, binaries):
    ptx = Source("file", {}, binary=binaries["ptx"].replace(b"sm_75", b"sm_100a"))
    cubin = compiler.build(ptx, "sm_100").image
    assert build(compiler, "sm_100", cubin).name == "saxpy"
    with pytest.raises(gs.CompileError, match="sm_100 alone, and the card is sm_103"):
        build(compiler, "sm_103", cubin)


def test_ptx_stands_in_for_a_compressed_cubin(compiler, target, binaries):
    compressed, ptx = (CUBIN, target, b"\x28\xb5\x2f\xfd" * 2), binaries["ptx"] + b"\0"
    both = fatbin(compressed, (PTX, "sm_75", ptx + bytes(-len(ptx) % 8)))
    assert build(compiler, target, both).name == "saxpy"
    with pytest.raises(gs.CompileError, match="is compressed"):
        build(compiler, target, fatbin(compressed))


def test_the_cpu_device_refuses_binaries(cpu_client, binaries, tmp_path):
    (path := tmp_path / "A.CUBIN").write_bytes(binaries["cubin"])
    with pytest.raises(gs.CompileError, match="a binary needs a card"):
        cpu_client.kernel(f"{path}\n")
    with pytest.raises(gs.CompileError, match="saxpy cannot be read"):
        cpu_client.kernel("kernels/saxpy")
    with pytest.raises(gs.CompileError, match="a binary needs a card"):
        cpu_client.kernel(binaries["ptx"].decode())


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["ptx", "cubin", "fatbin"])
def test_binaries_run(client, binaries, form, tmp_path):
    (path := tmp_path / f"saxpy.{form}").write_bytes(binaries[form])
    declared = client.kernel(path, "saxpy", signature=SIGNATURE).over(2)
    assert_array_equal(declared(2, floats(1, 2), y=gs.out(2), n=2)["y"], [2, 4])

    bare, y = client.kernel(path).over(2), floats(0, 0)
    bare(np.float32(2), floats(1, 2), y, np.uint64(2))
    assert_array_equal(y, [2, 4])
    for a in (2.0, np.float64(2)):
        with pytest.raises(gs.ArgumentError, match="NumPy scalar of 4 bytes"):
            bare(a, floats(1, 2), y, np.uint64(2))
