"""Each swizzle and descriptor form that the emulator has, against NumPy: in the emulator, and on a Hopper GPU.

The kernels include nothing of the lab's. They copy shared memory as it lies, and NumPy says where each element belongs.
"""

import numpy as np
import pytest

import gpt2lab
from gpt2lab.runtime.cards import card_named
from gpt2lab.runtime.compiler import compile_kernel
from gpt2lab.runtime.detection import gpu
from gpt2lab.runtime.emulated import Emulator
from gpt2lab.runtime.launch import TensorMap, checked_launch

PRELUDE = r"""
struct alignas(64) Map { unsigned char bytes[128]; };
#define KERNEL extern "C" __global__ void
#define MAP const __grid_constant__ Map
extern __shared__ __align__(1024) unsigned words[];
__device__ unsigned at(const void* pointer) { return unsigned(__cvta_generic_to_shared(pointer)); }
__device__ void expect(unsigned barrier, int bytes) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; fence.mbarrier_init.release.cluster; fence.proxy.async;"
               "mbarrier.arrive.expect_tx.release.cta.shared::cta.b64 _, [%0], %1;"
               ::"r"(barrier), "r"(bytes) : "memory");
}
__device__ void await(unsigned barrier) {
  asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%0], 0;"
               "@!p bra again; }" ::"r"(barrier) : "memory");
}
__device__ void fill(const unsigned* image, int count) {
  for (int i = threadIdx.x; i < count; i += blockDim.x) words[i] = image[i];
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  __syncthreads();
}
"""
SHARED_BYTES = 40 * 1024
RNG = np.random.default_rng(0)


@pytest.fixture(params=["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "emulator":
        return Emulator(card_named("H100"), races=True, count=True)
    if gpu().capability != 90:
        pytest.skip("needs Hopper")
    return gpu()


def launch(device, source, name, grid, block, *arguments):
    kernel = compile_kernel(PRELUDE + source, name, "sm_90a", "forms.cu", {})  # so that ptxas sees it everywhere
    with device.current():
        device.prepare(checked_launch(device, kernel, grid, block, arguments, SHARED_BYTES))()


def shuffled(offsets, swizzle):
    """Where bytes lie once the 16-byte units of each 128-byte line have been exchanged by the line's number."""
    line, unit, byte = offsets // 128, offsets % 128 // 16, offsets % 16
    return 128 * line + 16 * (unit ^ line % max(swizzle // 16, 1)) + byte


TILES = r"""
KERNEL load(unsigned* image, MAP map, int skip, int bytes, int plane, int row, int column) {
  unsigned barrier = at(words + 8192);
  if (threadIdx.x == 0) {
    expect(barrier, bytes);
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.tile.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3, %4}], [%5];"
                 ::"r"(at(words) + skip), "l"(&map), "r"(column), "r"(row), "r"(plane), "r"(barrier) : "memory");
  }
  __syncthreads();
  await(barrier);
  for (int i = skip / 4 + threadIdx.x; i < (skip + bytes) / 4; i += blockDim.x) image[i] = words[i];
}

KERNEL store(MAP map, const unsigned* image, int skip, int bytes, int plane, int row, int column, int adds) {
  fill(image, (skip + bytes) / 4);
  if (threadIdx.x != 0) return;
  if (adds) {
    asm volatile("cp.reduce.async.bulk.tensor.3d.global.shared::cta.add.tile.bulk_group [%0, {%1, %2, %3}], [%4];"
                 ::"l"(&map), "r"(column), "r"(row), "r"(plane), "r"(at(words) + skip) : "memory");
  } else {
    asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.tile.bulk_group [%0, {%1, %2, %3}], [%4];"
                 ::"l"(&map), "r"(column), "r"(row), "r"(plane), "r"(at(words) + skip) : "memory");
  }
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;" ::: "memory");
}
"""
tile_forms = pytest.mark.parametrize(
    ("swizzle", "dtype", "skip"),
    [(swizzle, dtype, 0) for swizzle in (0, 32, 64, 128) for dtype in (np.float16, np.float32)]
    + [(swizzle, np.float16, 384) for swizzle in (32, 64, 128)],  # the pattern goes by the address, not by the tile
)


def tile_form(swizzle, dtype, skip):
    """The box, and where each of its elements lies in shared memory."""
    size = np.dtype(dtype).itemsize
    box = 2, 12, (swizzle or 48) // size
    return box, shuffled(skip + size * np.arange(np.prod(box)).reshape(box), swizzle) // size


@tile_forms
@pytest.mark.parametrize("corner", [(0, 1, 8), (2, 15, 72), (-1, -3, -8), (0, 40, 0)], ids=str)
def test_a_tile_lands_swizzled_with_zeros_for_what_lies_outside(device, swizzle, dtype, skip, corner):
    box, places = tile_form(swizzle, dtype, skip)
    array = RNG.integers(1, 1000, (3, 20, 80)).astype(dtype)
    image, size = device.upload(np.zeros(2048, np.uint32)), places.size * array.itemsize
    mapped = TensorMap(device.upload(array)[..., :77], box, swizzle=bool(swizzle))
    launch(device, TILES, "load", 1, 64, image, mapped, skip, size, *corner)
    window = tuple(slice(64 + first, 64 + first + side) for first, side in zip(corner, box, strict=True))
    np.testing.assert_array_equal(device.download(image).view(dtype)[places], np.pad(array[..., :77], 64)[window])


@tile_forms
@pytest.mark.parametrize(("corner", "adds"), [((0, 1, 8), 0), ((2, 15, 72), 0), ((2, 15, 64), 1)], ids=str)
def test_a_tile_is_stored_or_added_up_to_the_edges(device, swizzle, dtype, skip, corner, adds):
    box, places = tile_form(swizzle, dtype, skip)
    array, image = RNG.integers(1, 500, (3, 20, 88)).astype(dtype), RNG.integers(1, 500, 4096).astype(dtype)
    there, size = device.upload(array), places.size * array.itemsize
    mapped = TensorMap(there[..., :80], box, swizzle=bool(swizzle))
    launch(device, TILES, "store", 1, 64, mapped, device.upload(image.view(np.uint32)), skip, size, *corner, adds)
    inside = array[..., :80][tuple(slice(first, first + side) for first, side in zip(corner, box, strict=True))]
    inside[...] = inside * adds + image[places][tuple(map(slice, inside.shape))]
    np.testing.assert_array_equal(device.download(there), array)


N = 128
B_START = 16 * 1024
ELEMENT_BYTES = {"f16": 2, "bf16": 2, "tf32": 4}
PRODUCT = r"""
KERNEL multiply(unsigned* sums, const unsigned* image, const unsigned* fragments, unsigned long long a,
                unsigned long long b, int adds) {
  fill(image, 10240);
  unsigned d[COUNT], r[4];
  _Pragma("unroll") for (int i = 0; i < COUNT; ++i) d[i] = sums[threadIdx.x * COUNT + i];
  _Pragma("unroll") for (int i = 0; i < 4; ++i) r[i] = fragments[threadIdx.x * 4 + i];
  a += at(words) % 262144 / 16;
  b += at(words) % 262144 / 16;
  asm volatile("{ .reg .pred p; setp.ne.b32 p, ADDS, 0; wgmma.fence.sync.aligned;"
               "wgmma.mma_async.sync.aligned.FORM;"
               "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; }"
               : OUTPUTS : "l"(a), "l"(b), "r"(adds), "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]) : "memory");
  _Pragma("unroll") for (int i = 0; i < COUNT; ++i) sums[threadIdx.x * COUNT + i] = d[i];
}
"""


def bits_of(matrix, kind):
    if kind == "bf16":
        return (matrix.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
    return matrix.astype(np.float16).view(np.uint16) if kind == "f16" else matrix.astype(np.float32).view(np.uint32)


def put_operand(image, bits, start, swizzle, is_transposed):
    """Lays (rows, K) out from core matrices of 8 lines, with gaps between them. Gives the descriptor."""
    row, k = np.indices(bits.shape)
    size, line = bits.itemsize, swizzle or 16
    if not is_transposed:
        start += 32 * (swizzle >= 64)  # the second step along K of a wider tile
        leading, stride = (16, 8 * line) if swizzle else (144, 304)
        offsets = row // 8 * stride + row % 8 * line + k * size // 16 * leading + k * size % 16
    else:
        along_k, along_rows = (8 * line, 24 * line) if swizzle else (144, 304)
        leading, stride = (along_rows, along_k) if swizzle else (along_k, along_rows)
        offsets = row * size // line * along_rows + row * size % line + k // 8 * along_k + k % 8 * line
    image.view(bits.dtype)[shuffled(start + offsets, swizzle) // size] = bits
    return start // 16 | leading // 16 << 16 | stride // 16 << 32 | {0: 0, 128: 1, 64: 2, 32: 3}[swizzle] << 62


def in_fragments(matrix, each):
    """For each thread: of every 4 x `each` columns, its `each` in its upper row, and then those in its lower one."""
    thread, tile, lower, element = np.ogrid[:128, : matrix.shape[1] // (4 * each), :2, :each]
    rows = thread // 32 * 16 + thread % 32 // 4 + 8 * lower
    return np.ascontiguousarray(matrix[rows, (4 * tile + thread % 4) * each + element].reshape(128, -1))


def check_product(device, swizzle, kind="f16", a_form="k", b_form="k", sum_type="f32", sign=1, adds=1):
    """A form is "k" if rows run along K, "mn" if the operand is transposed, and for A also "registers"."""
    K, count = 32 // ELEMENT_BYTES[kind], N // 2 if sum_type == "f32" else N // 4
    a, b, old = (RNG.integers(-4, 5, shape) for shape in ((64, K), (N, K), (64, N)))
    image = np.zeros(SHARED_BYTES // 4, np.uint32)
    a_descriptor = put_operand(image, bits_of(a, kind), 0, swizzle, a_form == "mn")
    b_descriptor = put_operand(image, bits_of(b, kind), B_START, swizzle, b_form == "mn")

    def names(first, end):
        return "{" + ", ".join(f"%{number}" for number in range(first, end)) + "}"

    operands = [names(0, count), names(count + 3, count + 7) if a_form == "registers" else f"%{count}"]
    operands += [f"%{count + 1}", "p", str(sign), "1"]
    operands += [str(int(form == "mn")) for form in (a_form, b_form) if form != "registers" and kind != "tf32"]
    source = PRODUCT.replace("FORM", f"m64n{N}k{K}.{sum_type}.{kind}.{kind} {', '.join(operands)}")
    source = source.replace("OUTPUTS", ", ".join(f'"+r"(d[{number}])' for number in range(count)))
    source = source.replace("ADDS", f"%{count + 2}").replace("COUNT", str(count))

    dtype = np.float32 if sum_type == "f32" else np.float16
    sums = device.upload(in_fragments(old.astype(dtype), 2).view(np.uint32))
    fragments = device.upload(in_fragments(bits_of(a, kind), 4 // ELEMENT_BYTES[kind]).view(np.uint32))
    launch(device, source, "multiply", 1, 128, sums, device.upload(image), fragments, a_descriptor, b_descriptor, adds)
    np.testing.assert_array_equal(device.download(sums).view(dtype), in_fragments(sign * a @ b.T + adds * old, 2))


@pytest.mark.parametrize("swizzle", [0, 32, 64, 128])
@pytest.mark.parametrize(
    ("kind", "a_form", "b_form"),
    [
        *[("f16", a_form, b_form) for a_form in ("k", "mn", "registers") for b_form in ("k", "mn")],
        ("bf16", "mn", "k"),
        ("tf32", "k", "k"),
        ("tf32", "registers", "k"),
    ],
)
def test_wgmma_reads_what_its_descriptors_describe(device, swizzle, kind, a_form, b_form):
    check_product(device, swizzle, kind, a_form, b_form)


@pytest.mark.parametrize("options", [{"adds": 0}, {"sign": -1}, {"sum_type": "f16"}], ids=str)
def test_wgmma_drops_the_old_sums_negates_and_sums_in_halves(device, options):
    check_product(device, 128, **options)


@pytest.mark.parametrize(("count", "transposed"), [(4, False), (2, True), (1, False)])
def test_stmatrix_stores_a_row_where_each_lane_points(device, count, transposed):
    source = rf"""
    KERNEL scatter(unsigned* rows, const unsigned* tiles) {{
      const unsigned* own = tiles + threadIdx.x;
      asm volatile("stmatrix.sync.aligned.m8n8.x{count}{".trans" * transposed}.shared.b16 [%0],"
                   "{{{", ".join(f"%{number + 1}" for number in range(count))}}};"
                   ::"r"(at(words + 4 * (threadIdx.x ^ 1))), "r"(own[0]), "r"(own[32]), "r"(own[64]), "r"(own[96])
                   : "memory");
      __syncwarp();
      for (int i = threadIdx.x; i < {32 * count}; i += 32) rows[i] = words[i];
    }}"""
    tiles, rows = np.arange(256, dtype=np.uint16).reshape(4, 8, 8), device.upload(np.zeros((8 * count, 4), np.uint32))
    launch(device, source, "scatter", 1, 32, rows, device.upload(tiles.view(np.uint32)))
    expected = (tiles.swapaxes(1, 2) if transposed else tiles).reshape(32, 8)[np.arange(8 * count) ^ 1]
    np.testing.assert_array_equal(device.download(rows).view(np.uint16), expected)


CLUSTER = r"""
// Each of four blocks gets 32 words by each of four ways, and then adds all that it has to its row of `out`.
KERNEL __cluster_dims__(2, 1, 2) exchange(unsigned* out, const unsigned* in) {
  unsigned rank, next, leads, lane = threadIdx.x, barrier = at(words + 256);
  unsigned block = blockIdx.z * gridDim.x + blockIdx.x;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(next) : "r"(at(words)), "r"((rank + 1) % 4));
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(leads));
  words[128 + lane] = 1000 * block + lane;
  if (leads) expect(barrier, 384);
  asm volatile("fence.proxy.async; barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  if (leads) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 " [%0], [%1], 32, [%2], %3;"
                 ::"r"(at(words + 8 * rank)), "l"(in + 8 * block), "r"(barrier), "h"((unsigned short)15) : "memory");
    asm volatile("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], 128, [%2];"
                 ::"r"(next + 128), "r"(at(words + 128)), "r"(next + 1024) : "memory");
  }
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %1, [%2];"
               ::"r"(next + 256 + 4 * lane), "r"(block), "r"(next + 1024) : "memory");
  asm volatile("ld.shared::cluster.u32 %0, [%1];" : "=r"(next) : "r"(next + 512 + 4 * lane) : "memory");
  words[96 + lane] = next;
  await(barrier);
  asm volatile("fence.proxy.async; barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  if (leads) {
    asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.u32 [%0], [%1], 512;"
                 "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"
                 ::"l"(out + 128 * block), "r"(at(words)) : "memory");
  }
}
"""


def test_the_blocks_of_a_cluster_reach_each_other(device):
    given, out = RNG.integers(1 << 20, size=(8, 8), dtype=np.uint32), device.upload(np.ones((8, 4, 32), np.uint32))
    launch(device, CLUSTER, "exchange", (4, 1, 2), 32, out, device.upload(given))
    got, lanes = device.download(out) - 1, np.arange(32)
    for members in [0, 1, 4, 5], [2, 3, 6, 7]:
        for rank, block in enumerate(members):
            before, after = members[rank - 1], members[(rank + 1) % 4]
            expected = given[members].ravel(), 1000 * before + lanes, np.full(32, before), 1000 * after + lanes
            np.testing.assert_array_equal(got[block], expected)
    if isinstance(device, Emulator):
        assert (device.counts.bulk_load_bytes, device.counts.bulk_store_bytes) == (given.nbytes, got.nbytes)


def test_a_kernel_on_the_toolkits_own_wrappers_runs():
    source = """
    #include <cuda.h>
    #include <cuda/barrier>
    #include <cooperative_groups.h>
    namespace engine = cuda::device::experimental;
    using Barrier = cuda::barrier<cuda::thread_scope_block>;

    __global__ void __cluster_dims__(2) swap_halves(const __grid_constant__ CUtensorMap map) {
      __shared__ alignas(128) float tile[4][16];
      #pragma nv_diag_suppress static_var_with_dynamic_init
      __shared__ Barrier landed;
      auto cluster = cooperative_groups::this_cluster();
      if (threadIdx.x == 0) {
        init(&landed, blockDim.x);
        engine::fence_proxy_async_shared_cta();
      }
      __syncthreads();
      Barrier::arrival_token token;
      if (threadIdx.x == 0) {
        engine::cp_async_bulk_tensor_2d_global_to_shared(tile, &map, 0, 4 * blockIdx.x, landed);
        token = cuda::device::barrier_arrive_tx(landed, 1, sizeof(tile));
      } else {
        token = landed.arrive();
      }
      landed.wait(std::move(token));
      cluster.sync();
      float theirs = cluster.map_shared_rank(&tile[0][0], cluster.block_rank() ^ 1)[threadIdx.x];
      cluster.sync();
      tile[threadIdx.x / 16][threadIdx.x % 16] = theirs;
      engine::fence_proxy_async_shared_cta();
      __syncthreads();
      if (threadIdx.x == 0) {
        engine::cp_async_bulk_tensor_2d_shared_to_global(&map, 0, 4 * blockIdx.x, tile);
        engine::cp_async_bulk_commit_group();
        engine::cp_async_bulk_wait_group_read<0>();
      }
    }"""
    x = np.arange(128, dtype=np.float32).reshape(8, 16)
    expected = np.roll(x, 4, axis=0)
    counts = gpt2lab.emulate(source, "swap_halves", 2, 64, [TensorMap(x, (4, 16), swizzle=False)], gpu="H100")
    np.testing.assert_array_equal(x, expected)
    assert (counts.bulk_load_bytes, counts.bulk_store_bytes, counts.global_load_sectors) == (512, 512, 0)
