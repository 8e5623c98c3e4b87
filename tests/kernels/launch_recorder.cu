// Stands between an export's launcher and the CUDA runtime, through the linker's --wrap, and prints what the
// launcher asks for. That needs no GPU.
#include <cuda.h>
#include <cuda_runtime.h>

#include <cstdio>

template <typename T>
static void print(const T* values, int count) {
  for (int i = 0; i < count; ++i) std::printf(" %lld", static_cast<long long>(values[i]));
}

static CUresult encode(CUtensorMap*, CUtensorMapDataType type, cuuint32_t rank, void* base,
                       const cuuint64_t* shape, const cuuint64_t* strides, const cuuint32_t* box,
                       const cuuint32_t*, CUtensorMapInterleave, CUtensorMapSwizzle swizzle,
                       CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill) {
  std::printf("map %zu %d %d %d", reinterpret_cast<size_t>(base), type, swizzle, promotion);
  print(shape, rank), print(strides, rank - 1), print(box, rank);
  std::printf("\n");
  std::fflush(stdout);
  return CUDA_SUCCESS;
}

extern "C" {
cudaError_t __wrap_cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) { return *value = 132, cudaSuccess; }
cudaError_t __wrap_cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }
cudaError_t __wrap_cudaGetDriverEntryPointByVersion(const char*, void** function, unsigned, unsigned long long,
                                                    void*) {
  return *function = reinterpret_cast<void*>(encode), cudaSuccess;
}
cudaError_t __wrap_cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void*, void**) {
  std::printf("launch %zu %u", config->dynamicSmemBytes, config->numAttrs);
  print(&config->gridDim.x, 3), print(&config->blockDim.x, 3);
  std::printf("\n");
  std::fflush(stdout);
  return cudaSuccess;
}
}
