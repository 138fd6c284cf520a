"""Whole programs, written for nvcc in the styles that learners meet, run as they stand."""

import numpy as np
import pytest

import gpt2lab
from gpt2lab import KernelError

X = np.linspace(-2, 2, 32, dtype=np.float32)

LLMC_HEADER = r"""#include <stdlib.h>
#include <cublas_v2.h>
#include <float.h>
#define WARP_SIZE 32U
extern cudaDeviceProp deviceProp;
static cublasHandle_t handle;
template <class T> __host__ __device__ T ceil_div(T a, T b) { return (a + b - 1) / b; }
__device__ float warp_max(float value) {
  for (int by = 16; by > 0; by /= 2) value = fmaxf(value, __shfl_xor_sync(0xFFFFFFFF, value, by));
  return value;
}
void check(cudaError_t error, const char* file) {
  if (error != cudaSuccess) { printf("%s: %s\n", file, cudaGetErrorString(error)); exit(EXIT_FAILURE); }
}
#define cudaCheck(error) (check(error, __FILE__))
template <class Kernel, class... Args> float benchmark(Kernel kernel, Args&&... args) {
  cudaEvent_t start;
  cudaCheck(cudaEventCreate(&start));
  kernel(std::forward<Args>(args)...);
  return 0;
}
"""
LLMC = r"""#include <stdio.h>
#include <cuda_runtime.h>
#include "common.h"
#define SCALE sqrtf(2.0f / M_PI)
void shift_cpu(float* out, const float* inp, int N) {
  #pragma omp parallel for
  for (int i = 0; i < N; i++) out[i] = inp[i];
}
__global__ void shift_kernel1(float* out, const float* inp) {
  out[threadIdx.x] = SCALE * (inp[threadIdx.x] - warp_max(fmaxf(-INFINITY, inp[threadIdx.x])));
  out[threadIdx.x] *= ceil_div(3U, WARP_SIZE);
}
void shift(int number, float* out, const float* inp) {
#ifdef ENABLE_BF16
  if (number == 2) {
#else
  if (number == 1) {
#endif
    shift_kernel1<<<1, 32>>>(out, inp);
  }
}
int main(int argc, const char** argv) { srand(0); benchmark(shift, atoi(argv[1]), nullptr, nullptr); }
"""
SAMPLE = r"""#include <assert.h>
#include <iostream>
#include <vector>
#include <algorithm>
#include "helper_cuda.h"
#include <helper_functions.h>
using namespace std;
const char* sample_name = "reverse";
constexpr int round_up(int n, int by) { return (n + by - 1) / by * by; }
struct Range {
  int last;
  Range(const vector<int>& all) : last(all.size()) {}
  __device__ Range(int count) : last(count - 1) {}
};
namespace sample {
StopWatchInterface* timer = NULL;
template <typename T, int BLOCK> __global__ void __launch_bounds__(BLOCK) reverse(T* out, const T* in) {
  __shared__ T tile[round_up(BLOCK, 8)];
  const uint32_t i = threadIdx.x;
  assert(i < BLOCK);
  tile[i] = std::max(in[i], -numeric_limits<T>::max()) + exp(T(0)) * std::bool_constant<false>::value;
  __syncthreads();
  out[i] = tile[Range(BLOCK).last - i];
}
}
extern "C" bool run_test() { cout << sample_name << endl; sample::reverse<float, 32><<<1, 32>>>(0, 0); return true; }
"""
EXTENSION = r"""#include <torch/extension.h>
#include <ATen/cuda/CUDAContext.h>
#include <cuda.h>
#define T float
#define FLOAT4(value) (reinterpret_cast<float4*>(&(value))[0])
#define DEVICE_INLINE __device__ __forceinline__
DEVICE_INLINE T relu(T x) { return fmaxf(x, 0.0f); }
#define BINDING(name) void name(torch::Tensor y, torch::Tensor x) { name##_kernel<<<1, 32>>>(y.data_ptr<T>(), 0); }
__global__ void relu_kernel(T* y, const T* x) { y[threadIdx.x] = __half2float(__float2half(0)) + relu(x[threadIdx.x]); }
BINDING(relu)
torch::Tensor forward(torch::Tensor x) {
  AT_DISPATCH_FLOATING_TYPES(x.scalar_type(), "relu", ([&] { relu_kernel<<<1, 32>>>(0, 0); }));
  return x;
}
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("forward", &forward); }
"""


def run(source, name="k", **options):
    y = np.zeros_like(X)
    gpt2lab.emulate(source, name, 1, 32, [y, X], **options)
    return y


def kernel(body, before=""):
    return f"{before}\n__global__ void k(float* y, const float* x) {{ int i = threadIdx.x; {body} }}"


def test_a_program_like_llm_c_with_its_header_beside_it(tmp_path):
    (tmp_path / "common.h").write_text(LLMC_HEADER)
    (file := tmp_path / "shift.cu").write_text(LLMC)
    np.testing.assert_allclose(run(file, "shift_kernel1"), np.sqrt(2 / np.pi) * (X - 2), atol=1e-6)


def test_a_program_like_a_sample_of_nvidia():
    np.testing.assert_array_equal(run(SAMPLE, "sample::reverse<float, 32>"), X[::-1])


def test_an_extension_of_pytorch_whose_faults_keep_their_lines():
    np.testing.assert_array_equal(run(EXTENSION, "relu_kernel"), np.maximum(X, 0))
    with pytest.raises(KernelError, match=r"Out of bounds at source\.cu:9,"):
        run(EXTENSION.replace("relu(x[threadIdx.x])", "relu(x[threadIdx.x + 1])"), "relu_kernel")


def test_cub_cute_and_curand():
    scan = "using Scan = cub::BlockScan<float, 32>; __shared__ Scan::TempStorage s; Scan(s).InclusiveSum(x[i], y[i]);"
    np.testing.assert_allclose(run(kernel(scan, "#include <cub/cub.cuh>")), X.cumsum(), atol=1e-5)
    transpose = "y[i] = cute::make_tensor(cute::make_gmem_ptr(x), cute::make_shape(4, 8))(i / 8, i % 8);"
    np.testing.assert_array_equal(run(kernel(transpose, "#include <cute/tensor.hpp>")), X.reshape(8, 4).T.ravel())
    draw = "curandStatePhilox4_32_10_t s; curand_init(1, i, 0, &s); y[i] = curand_uniform(&s);"
    drawn = run(kernel(draw, "#include <curand_kernel.h>"))
    assert len(set(drawn)) == 32 and 0 < drawn.min() < drawn.max() <= 1


def test_a_header_beside_a_file_comes_before_the_labs(tmp_path):
    (tmp_path / "common").mkdir()
    (tmp_path / "common" / "basics.cuh").write_text("#define OWN 7")
    (file := tmp_path / "k.cu").write_text(kernel("y[i] = OWN;", '#include "common/basics.cuh"'))
    assert run(file)[0] == 7


def test_null_pointers_constants_and_fast_math():
    source = "__constant__ float c[2];\n__global__ void k(float* y, const float* b) { *y = b ? *b : c[1] * 1e-20f; }"
    y, constants = np.zeros(1, np.float32), {"c": np.float32([0, 1e-20])}
    gpt2lab.emulate(source, "k", 1, 1, [y, None], constants=constants)
    assert y[0] > 0
    gpt2lab.emulate(source, "k", 1, 1, [y, None], constants=constants, fast_math=True)
    assert y[0] == 0  # subnormals are flushed
    with pytest.raises(gpt2lab.LabError, match="NumPy array"):
        gpt2lab.emulate(source, "k", 1, 1, [y, None], constants={"c": [1, 2]})


@pytest.mark.parametrize(
    ("source", "name", "advice"),
    [
        (kernel("y[i] = twice(1);", "float twice(float x) { return 2 * x; }"), "k", "twice was passed.*__device__"),
        (kernel("y[i] = N;", "constexpr int N = 3 2;"), "k", r'N was passed over.*\(1\): error: expected a ";"'),
        (kernel("", '#include "common.h"'), "k", "Put common.h beside the file"),
        (kernel("at::Half h;", "#include <torch/types.h>"), "k", "torch/types.h.*plain pointers"),
        (kernel("", 'static_assert(sizeof(int) == 2, "too wide");'), "k", "too wide"),
        (kernel("if (i) {"), "k", "not closed"),
        (kernel("y[i] = 1; } y[0] = 2;"), "k", "does not compile"),
        (kernel(""), "other", "Its kernels are: k"),
        (kernel("", "template <int TILE>"), "k", "as in k<TILE>"),
        (kernel("", "template <int TILE>"), "k<float>", "whose parameters are: int TILE"),
    ],
)
def test_what_cannot_work_says_what_to_do(source, name, advice):
    with pytest.raises(KernelError, match=f"(?s){advice}"):
        run(source, name)


# Each sets y[0] to 6, where x holds 1, 2 and 3.
IDIOMS = {
    "names of the standard headers": """
        #include "string.h"
        #include "algorithm"
        #include <cuda.h>
        #include <cudaTypedefs.h>
        #if CUDA_VERSION < 11000 || !defined(__NVCC__)
        #error too old
        #endif
        struct Pair { short first, second; };
        static_assert(FLT_MANT_DIG == 24);
        KERNEL { *y = std::max({x[0], x[2], x[1]}) + std::lround(x[0]) + offsetof(Pair, second); }""",
    "an extension in a namespace": """
        #include <torch/extension.h>
        __global__ void other(torch::PackedTensorAccessor32<float, 1> y) { y[0] = 1; }
        namespace closed {}
        namespace outer::inner { namespace {
        C10_LAUNCH_BOUNDS_1(32) KERNEL { CUDA_KERNEL_LOOP(i, 3) gpuAtomicAdd(y, x[i]); }
        }}""",
    "a namespace that a macro closes": """
        #define END }
        namespace mine { __device__ float six() { return 6; } END
        KERNEL { *y = mine::six(); }""",
    "host code that names the device": """
        __managed__ float scale = 2;
        struct View {
          const float* data;
          const View& print() const;
          __device__ float last() { return data[2]; }
        };
        KERNEL { *y = scale * View{x}.last(); }
        void launch() { for_each([] __device__(int) {}); }
        int main() { puts("no __shared__ memory"); }""",
    "arithmetic with a carry": """
        KERNEL {
          unsigned __int128 wide = ~0ull - int(x[0]);
          *y = (wide * wide >> 64 == ~0ull - 3) + 5 * (fabs(sin(x[0] * 1e22) + 0.8522008497671888) < 1e-12);
        }""",
}


@pytest.mark.parametrize("name", IDIOMS)
def test_an_idiom_compiles_and_gives_its_result(name):
    source, y = (
        IDIOMS[name].replace("KERNEL ", "__global__ void kernel(float* y, const float* x) "),
        np.zeros(1, np.float32),
    )
    gpt2lab.emulate(source, "kernel", 1, 1, [y, np.float32([1, 2, 3])])
    assert y == 6


@pytest.mark.parametrize(
    "one",
    [
        "#include <concepts>\ntemplate <std::floating_point T> __device__ T same(T x) { return x; }\n"
        "#define ONE same(1.f)",
        "#include <cstdio>\nstruct Box { Box() = default; float concept; };\n#define ONE Box{1}.concept",
        "#include <thrust/functional.h>\nstruct Same : thrust::unary_function<float, float> {\n"
        "  __device__ result_type operator()(argument_type x) { return x; } };\n#define ONE Same()(1)",
    ],
    ids=["C++20", "C++17 alone", "a Thrust functor"],
)
def test_older_and_newer_cpp_compiles(one):
    gpt2lab.emulate(f"{one}\n__global__ void f(float* y) {{ *y = ONE; }}", "f", 1, 1, [y := np.zeros(1, np.float32)])
    assert y[0] == 1


def test_special_registers_describe_the_card_and_the_launch():
    source = """#define READ(name, to) asm("mov.u32 %0, %%" #name ";" : "=r"(y[3 * blockIdx.x + to]))
    __global__ void f(int* y) { READ(smid, 0); READ(nsmid, 1); READ(dynamic_smem_size, 2); }"""
    gpt2lab.emulate(source, "f", 110, 1, [y := np.zeros((110, 3), np.int32)], shared_bytes=48)
    assert y.tolist() == [[block % 108, 108, 48] for block in range(110)]
