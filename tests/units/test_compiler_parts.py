import os
import random

import pytest

from gpusched.protocol.kernels import Binary, KernelInfo, Source
from gpusched_worker.compiler import nvrtc
from gpusched_worker.compiler.cache import Cache
from gpusched_worker.compiler.cubin import Cubin
from gpusched_worker.compiler.prune import Program
from gpusched_worker.compiler.service import Compiler
from support import ROOT

SOUP = (
    '{ } ( ) [ ] < > ; , = :: : " \' /* */ // \\\n \n \n #if #else #endif #define R"( )" <<< '
    "namespace extern struct enum using template operator __global__ __device__ const k F 0"
)


@pytest.mark.parametrize("seed", range(4))
def test_pruning_any_text_only_blanks_it(seed):
    generator = random.Random(seed)
    for _ in range(500):
        text = " ".join(generator.choices(SOUP.split(" "), k=generator.randrange(60)))
        pruned = Program(Source("a", {"a": text})).pruned("k")["a"]
        assert all(
            new == old or (new == " " and old != "\n")
            for new, old in zip(pruned, text, strict=True)
        )


def test_the_cache_drops_the_least_recently_used(tmp_path):
    binary = Binary(KernelInfo("k", (), 0, 0, 0, 0, 0, "", "", False), "k", bytes(10_000))
    cache = Cache(tmp_path, 35_000)
    for age, key in enumerate("abc"):
        cache.put(key, binary)
        os.utime(tmp_path / f"{key}.kernel", (age, age))
    assert cache.get("a") == binary
    cache.put("d", binary)
    assert [key for key in "abcd" if cache.get(key)] == ["a", "c", "d"]


def test_the_contexts_own_ptx_assembles_for_the_oldest_card():
    code = (ROOT / "workers/gpusched_worker/cuda/builtin.ptx").read_bytes() + b"\0"
    image = nvrtc.link("builtin.ptx", code, nvrtc.architectures()[0], [])
    assert sorted(Cubin(image).kernels) == ["chores", "stir"]


@pytest.mark.parametrize("form", ["shard", "checked"])
@pytest.mark.parametrize("example", ["matmul", "histogram", "heat"])
def test_rewritten_ptx_assembles_and_still_fills_a_block(example, form, tmp_path):
    source = Source("k.cu", {"k.cu": (ROOT / f"examples/{example}.cu").read_text()}, form=form)
    binary = Compiler(tmp_path, 0).build(source, "sm_80")
    assert "gpusched_shard" in Cubin(binary.image).symbols
    assert Cubin(binary.image).resources(binary.symbol)["registers"] <= 64
