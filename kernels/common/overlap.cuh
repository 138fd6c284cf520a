// Programmatic dependent launch, from Hopper on: a kernel starts while the one before it is still running.
// The launcher allows that only to a kernel that calls wait_for_previous_kernel.
#pragma once

// The next kernel may start once every block of this one has come here, or has ended.
__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Waits until the kernel before has ended, and its writes can be seen. Until then a thread must write no global
// memory, and read only what no kernel of this pass writes: the weights, and what earlier passes left.
__device__ inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
