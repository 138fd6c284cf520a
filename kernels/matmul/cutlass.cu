// A block owns a BLOCK_M x BLOCK_N patch of y; a warp owns WARP_M x WARP_N of it.
// New since pipelined.cu: we only choose the shapes, and CUTLASS builds the same ring of cp.async, ldmatrix and
// mma.sync from them. Its epilogue passes the sums through shared memory, and computes
// y = Activation(sums + bias + keep * y), where `keep` is 1 for a residual add and otherwise 0.
#include <cuda/std/type_traits>

namespace std {
using cuda::std::void_t;  // CUTLASS's bias epilogue uses it, and NVRTC has no standard library
}

#include <cutlass/epilogue/thread/activation.h>
#include <cutlass/epilogue/thread/linear_combination_bias_elementwise.h>
#include <cutlass/epilogue/threadblock/default_epilogue_simt.h>
#include <cutlass/epilogue/threadblock/default_epilogue_with_broadcast.h>
#include <cutlass/gemm/threadblock/default_mma.h>

#include "common/epilogue.cuh"

using cutlass::half_t;
using cutlass::gemm::GemmShape;
using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;
namespace thread_level = cutlass::epilogue::thread;

using BlockShape = GemmShape<BLOCK_M, BLOCK_N, BLOCK_K>;
using WarpShape = GemmShape<WARP_M, WARP_N, BLOCK_K>;
using InstructionShape = GemmShape<16, 8, INSTRUCTION_K>;
constexpr int THREADS = 32 * (BLOCK_M / WARP_M) * (BLOCK_N / WARP_N);

// To CUTLASS, w is a column-major matrix of K x N. Each operand is read 8 halves at a time.
using MainLoop =
    cutlass::gemm::threadblock::DefaultMma<half_t, RowMajor, 8, half_t, ColumnMajor, 8, float, RowMajor,
                                           cutlass::arch::OpClassTensorOp, cutlass::arch::Sm80, BlockShape, WarpShape,
                                           InstructionShape, STAGES, cutlass::arch::OpMultiplyAdd>::ThreadblockMma;

using Element = cuda::std::conditional_t<sizeof(Out) == 2, half_t, float>;  // CUTLASS has its own type for half
constexpr int PACK = 16 / sizeof(Element);
#if EXACT_GELU
using Gelu = thread_level::GELU<float>;
#else
using Gelu = thread_level::GELU_taylor<float>;
#endif
using Activation = cuda::std::conditional_t<EPILOGUE == GELU_EPILOGUE, Gelu, thread_level::Identity<float>>;
using Finish = thread_level::LinearCombinationBiasElementwise<Element, float, float, Element, Element, PACK, Activation,
                                                              cutlass::plus<float>, false, float>;
using Epilogue =
    cutlass::epilogue::threadblock::DefaultEpilogueWithBroadcastTensorOp<BlockShape, MainLoop::Operator, 1, Element,
                                                                         Element, float, Finish, PACK>::Epilogue;

union SharedMemory {
  MainLoop::SharedStorage main_loop;
  Epilogue::SharedStorage epilogue;
};
static_assert(sizeof(SharedMemory) <= STAGES * (BLOCK_M + BLOCK_N) * BLOCK_K * 2, "the launch gives only the stages");

extern "C" __global__ void __launch_bounds__(THREADS)
    matmul(Out* y, const half* x, const half* w, const float* bias, int M, int N, int K, float keep) {
  extern __shared__ __align__(128) char shared_bytes[];
  auto& shared = *reinterpret_cast<SharedMemory*>(shared_bytes);
  int m = blockIdx.y * BLOCK_M;
  int n = blockIdx.x * BLOCK_N;
  int thread = threadIdx.x;
  int warp = cutlass::canonical_warp_idx_sync();
  int lane = thread % 32;

  // An iterator walks one thread through its part of each tile, and stops at the matrix's edges.
  MainLoop::IteratorA x_tiles(RowMajor(K), (half_t*)x, {M, K}, thread, {m, 0});
  MainLoop::IteratorB w_tiles(ColumnMajor(K), (half_t*)w, {K, N}, thread, {0, n});
  MainLoop::FragmentC sums;
  sums.clear();
  MainLoop main_loop(shared.main_loop, thread, warp, lane);
  main_loop((K + BLOCK_K - 1) / BLOCK_K, sums, x_tiles, w_tiles, sums);

  // y is named three times: as the output, as what `keep` scales, and as a second output that Finish never stores.
  Epilogue::OutputTileIterator::Params y_strides(RowMajor{N});
  Epilogue::OutputTileIterator y_tile(y_strides, (Element*)y, {M, N}, thread, {m, n});
  Finish::Params scales(1.0f, keep);
  Epilogue epilogue(shared.epilogue, thread, warp, lane);
  epilogue(Finish(scales), bias + n, y_tile, sums, y_tile, y_tile, {M, N}, {m, n});
}
