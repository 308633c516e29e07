// As much of CUDA as examples/gpu_kernel.py uses. It needs the stand-in GPU, and runs each thread in turn.
#include <cstdlib>
#include <cstring>
#include <fcntl.h>

#define __global__
enum { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost };
static struct { int x; } blockIdx, blockDim, threadIdx;

inline int cudaMalloc(float **place, size_t bytes) {
    *place = (float *)malloc(bytes);
    return open("/dev/standin0", O_RDWR) < 0;
}

inline void cudaMemcpy(void *to, void *from, size_t bytes, int) { memcpy(to, from, bytes); }
inline int cudaDeviceSynchronize() { return 0; }

inline int cudaLaunchKernel(void (*kernel)(const float *, const float *, float *, int), int blocks, int threads,
                            void **given) {
    for (blockDim.x = threads, blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
        for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++)
            kernel(*(float **)given[0], *(float **)given[1], *(float **)given[2], *(int *)given[3]);
    return 0;
}
