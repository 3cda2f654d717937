// FP16 without CUDA's headers, which NVRTC does not have.

using Half = unsigned short;

__device__ inline Half to_half(float value) {
    Half bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}
