import itertools
import pathlib
import re
import subprocess
from unittest import mock

import gpytorch
import pytest
import torch

import safefit
from benchmarks import launches
from safefit._gp.kernels.products import fused, triton
from safefit._gp.kernels.products.triton import TritonProduct
from safefit._gp.kernels.stationary import RBF
from tests.gp.kernels import dense
from tests.support import exact, zoo

pytestmark = pytest.mark.xdist_group("triton")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
DTYPES = torch.float32, torch.float64


def in_small_blocks(n, d, count, dtype, smoothness, offset=0.0, ranks=1, programs=1, work=fused._WORK):
    with (
        mock.patch.dict(triton.SHAPES, {dtype: (32, 16)}),
        mock.patch.object(triton, "_PROGRAMS", programs),
        mock.patch.object(fused, "_WORK", work),
    ):
        dense.assert_right(TritonProduct(), dense.problem(n, d, count, dtype, offset), smoothness, ranks=ranks)


@pytest.mark.parametrize(("smoothness", "dtype"), list(itertools.product(dense.SMOOTHNESSES, DTYPES)))
def test_far_from_the_origin_and_at_repeated_rows(interpreted, smoothness, dtype):
    interpreted(in_small_blocks, 37, 2, 1, dtype, smoothness, 3000.0)


@pytest.mark.parametrize(("n", "d", "count"), [(1, 1, 1), (32, 1, 3), (9, 37, 1), (9, 2, 21)])
def test_any_number_of_rows_columns_and_vectors(interpreted, n, d, count):
    interpreted(in_small_blocks, n, d, count, torch.float64, 1.5)


@pytest.mark.parametrize(
    ("n", "ranks", "programs", "work"), [(70, 2, 6, 2**40), (70, 1, 1, 2**14), (10, 3, 1, 2**40)], ids=str
)
def test_shared_among_ranks_programs_and_launches(interpreted, n, ranks, programs, work):
    interpreted(in_small_blocks, n, 1, 1, torch.float64, RBF, 0.0, ranks, programs, work)


def in_the_real_blocks(dtype):
    dense.assert_right(TritonProduct(), dense.problem(13, 3, 2, dtype), 2.5)


@pytest.mark.parametrize("dtype", DTYPES)
def test_in_the_blocks_of_a_card(interpreted, dtype):
    interpreted(in_the_real_blocks, dtype)


def with_distances_that_overflow(smoothness):
    given = dense.problem(5, 1, 1, torch.float32)
    given.z = torch.arange(5.0)[:, None] * 1e25
    dense.assert_right(TritonProduct(), given, smoothness)


@pytest.mark.parametrize("smoothness", dense.SMOOTHNESSES)
def test_distances_that_overflow_give_no_nan(interpreted, smoothness):
    interpreted(with_distances_that_overflow, smoothness)


def a_step_by_triton_and_by_tiles():
    def step():
        kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.MaternKernel(ard_num_dims=2))
        _, mll = zoo.plain(*(each.to("simulated") for each in zoo.data(30)), kernel=kernel)
        return exact.by_safefit(mll), safefit.report(mll).fallbacks, safefit.plan(mll).details

    with gpytorch.settings.fast_computations(log_prob=True), gpytorch.settings.max_cholesky_size(10):
        with gpytorch.settings.num_trace_samples(3), launches.triton_on_the_simulated_device():
            ours = step()
        with gpytorch.settings.num_trace_samples(3):
            return ours, step()


@pytest.mark.usefixtures("simulated")
def test_a_step_has_the_loss_and_gradients_of_torch_tiles(interpreted):
    (ours, notes, details), (expected, _, other) = interpreted(a_step_by_triton_and_by_tiles)
    assert (notes, details.endswith("by Triton"), other.endswith("by torch tiles")) == ((), True, True)
    torch.testing.assert_close(ours, expected, rtol=1e-9, atol=1e-9)


@pytest.mark.usefixtures("simulated")
def test_a_step_at_a_million_points_takes_under_5000_launches(interpreted):
    at_full_size, (predicted, counted) = interpreted(launches.at_a_million, "Triton", 40)
    assert predicted == counted
    assert 1000 < at_full_size.launches < 5000


def compiled(kernel, capability, dtype, smoothness, features, count):
    """Compile as a launch would, which finds torch's arrays aligned."""
    library = pytest.importorskip("triton", minversion="3.3")
    from triton.backends.compiler import GPUTarget

    from safefit._gp.kernels.products import triton_kernels

    function, constants = getattr(triton_kernels, kernel), triton.constants(smoothness, features, count, dtype)
    kinds = [f"*fp{8 * dtype.itemsize}"] * 3 + ["i32"] * 2 + ["constexpr"] * len(constants)
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(3)}
    source = library.compiler.ASTSource(function, dict(zip(function.arg_names, kinds, strict=True)), constants, aligned)
    return library.compile(source, GPUTarget("cuda", capability, 32), {"num_warps": triton.WARPS})


@pytest.mark.parametrize("kernel", ["product", "gradient"])
@pytest.mark.parametrize(
    ("capability", "dtype", "smoothness", "features", "count"),
    [
        (90, torch.float32, RBF, 10, 11),
        (80, torch.float32, 2.5, 300, 4),
        (90, torch.float64, 0.5, 3, 1),
        (80, torch.float64, 1.5, 10, 4),
    ],
    ids=str,
)
def test_it_compiles_into_registers(kernel, capability, dtype, smoothness, features, count, tmp_path):
    made = compiled(kernel, capability, dtype, smoothness, features, count)
    (tmp_path / "kernel.cubin").write_bytes(made.asm["cubin"])
    tool = pathlib.Path(pytest.importorskip("triton").__file__).parent / "backends/nvidia/bin/cuobjdump"
    usage = subprocess.run([tool, "-res-usage", tmp_path / "kernel.cubin"], capture_output=True, text=True, check=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage.stdout).groups())
    assert made.metadata.shared <= 2048 * (kernel == "gradient")  # Triton 3.9 passes one sum a row through it.
    assert stack <= 32  # The assembler may spill a few words, if that lets another program run.
    if (smoothness, features) == (RBF, 10):  # The million-point case has four programs to a multiprocessor.
        assert (stack, registers <= 128) == (0, True)
    assert not re.search(r"tf32|mma|shfl", made.asm["ptx"])
    assert set(re.findall(r"ld\.global\S*?(\.v\d)?\.b\d\d", made.asm["ptx"])) == {f".v{16 // dtype.itemsize}"}
    assert "arith.extsi" in made.asm["ttir"]  # Blocks are counted in 64 bits.


@pytest.mark.gpu
@needs_cuda
@pytest.mark.parametrize(("smoothness", "dtype"), list(itertools.product(dense.SMOOTHNESSES, DTYPES)))
def test_on_a_card(smoothness, dtype):
    pytest.importorskip("triton")
    given = dense.problem(1500, 3, 11, dtype, offset=3000.0)
    dense.assert_right(TritonProduct(), given, smoothness, ranks=2, device="cuda")
    first, second = (dense.computed(TritonProduct(), given, smoothness, device="cuda") for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.gpu
@needs_cuda
def test_offsets_past_32_bits_on_a_card():
    pytest.importorskip("triton")
    from safefit._gp.kernels.products import triton_kernels

    (block, step), features = triton.SHAPES[torch.float32], 4096
    blocks = 2**31 // (features * block) + 2
    if torch.cuda.mem_get_info()[0] < 10 * 2**30:
        pytest.skip("it needs 10 GiB")
    points = torch.zeros(blocks, features, block, device="cuda")
    points[-1, -1] = 1
    vectors, last = torch.ones(blocks, 1, block, device="cuda"), blocks * block // step
    out, constants = torch.zeros_like(vectors), triton.constants(RBF, features, 1, torch.float32)
    triton_kernels.product[blocks, 1](points, vectors, out, last - 1, last, **constants, num_warps=triton.WARPS)
    torch.testing.assert_close(out[-1], torch.full_like(out[-1], step))
    torch.testing.assert_close(out[:-1], torch.full_like(out[:-1], step / torch.e))
