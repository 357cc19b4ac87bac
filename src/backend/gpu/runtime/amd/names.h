// HIP under CUDA's names, as far as this layer uses them.
#pragma once

#ifdef __HIP__
#include <hip/hip_runtime.h>

#undef __grid_constant__
#define __grid_constant__
// HIP's own would take CUDA's count of blocks on an SM for one of wavefronts on each of its four 64-lane units.
#undef __launch_bounds__
#define __launch_bounds__(threads, ...)                  \
  __attribute__((amdgpu_flat_work_group_size(1, threads) \
                     __VA_OPT__(, amdgpu_waves_per_eu((((threads) * (__VA_ARGS__)) + 255) / 256))))

__device__ inline uint4 __ldcs(const uint4* from) { return *from; }
#else
#include <hip/hip_runtime_api.h>
#endif

#define CUDART_CB
#define cudaDevAttrGlobalMemoryBusWidth hipDeviceAttributeMemoryBusWidth
#define cudaDevAttrMemoryClockRate hipDeviceAttributeMemoryClockRate
#define cudaDeviceProp hipDeviceProp_t
#define cudaErrorMemoryAllocation hipErrorOutOfMemory
#define cudaFreeHost hipHostFree
#define cudaGraphInstantiate hipGraphInstantiateWithFlags
#define cudaGraphInstantiateFlagUseNodePriority 0  // HIP has no such flag before ROCm 6.
// Coherent, so that an event is enough to make a kernel's writes visible to the host.
#define cudaMallocHost(data, bytes) hipHostMalloc(data, bytes, hipHostMallocCoherent)
#define cudaStreamGetCaptureInfo hipStreamGetCaptureInfo_v2
#define cudaStreamWaitEvent(stream, event) hipStreamWaitEvent(stream, event, 0)
#define sharedMemPerBlockOptin sharedMemPerBlock

#if HIP_VERSION >= 50300000
#define cudaGraphRetainUserObject hipGraphRetainUserObject
#define cudaGraphUserObjectMove hipGraphUserObjectMove
#define cudaUserObjectCreate hipUserObjectCreate
#define cudaUserObjectNoDestructorSync hipUserObjectNoDestructorSync
#define cudaUserObject_t hipUserObject_t
#else  // Nothing tells when a graph ends, so what it owns lasts as long as the process.
#define cudaGraphRetainUserObject(...) hipSuccess
#define cudaUserObjectCreate(owner, object, drop, ...) ((void)(drop), *(owner) = (object), hipSuccess)
#define cudaUserObject_t void*
#endif

// These differ only in the prefix.
#define cudaDeviceGetAttribute hipDeviceGetAttribute
#define cudaDeviceGetStreamPriorityRange hipDeviceGetStreamPriorityRange
#define cudaErrorNotReady hipErrorNotReady
#define cudaErrorStreamCaptureInvalidated hipErrorStreamCaptureInvalidated
#define cudaError_t hipError_t
#define cudaEventCreateWithFlags hipEventCreateWithFlags
#define cudaEventDefault hipEventDefault
#define cudaEventDestroy hipEventDestroy
#define cudaEventDisableTiming hipEventDisableTiming
#define cudaEventElapsedTime hipEventElapsedTime
#define cudaEventQuery hipEventQuery
#define cudaEventRecord hipEventRecord
#define cudaEventSynchronize hipEventSynchronize
#define cudaEvent_t hipEvent_t
#define cudaFree hipFree
#define cudaFuncAttributes hipFuncAttributes
#define cudaFuncGetAttributes hipFuncGetAttributes
#define cudaGetDevice hipGetDevice
#define cudaGetDeviceProperties hipGetDeviceProperties
#define cudaGetErrorString hipGetErrorString
#define cudaGetLastError hipGetLastError
#define cudaGraphDestroy hipGraphDestroy
#define cudaGraphExecDestroy hipGraphExecDestroy
#define cudaGraphExec_t hipGraphExec_t
#define cudaGraphGetNodes hipGraphGetNodes
#define cudaGraphLaunch hipGraphLaunch
#define cudaGraph_t hipGraph_t
#define cudaLaunchKernel hipLaunchKernel
#define cudaMalloc hipMalloc
#define cudaMemGetInfo hipMemGetInfo
#define cudaMemcpy2DAsync hipMemcpy2DAsync
#define cudaMemcpyAsync hipMemcpyAsync
#define cudaMemcpyDefault hipMemcpyDefault
#define cudaMemcpyHostToDevice hipMemcpyHostToDevice
#define cudaMemsetAsync hipMemsetAsync
#define cudaRuntimeGetVersion hipRuntimeGetVersion
#define cudaSetDevice hipSetDevice
#define cudaStreamBeginCapture hipStreamBeginCapture
#define cudaStreamCaptureMode hipStreamCaptureMode
#define cudaStreamCaptureModeRelaxed hipStreamCaptureModeRelaxed
#define cudaStreamCaptureStatus hipStreamCaptureStatus
#define cudaStreamCaptureStatusActive hipStreamCaptureStatusActive
#define cudaStreamCaptureStatusInvalidated hipStreamCaptureStatusInvalidated
#define cudaStreamCaptureStatusNone hipStreamCaptureStatusNone
#define cudaStreamCreateWithFlags hipStreamCreateWithFlags
#define cudaStreamCreateWithPriority hipStreamCreateWithPriority
#define cudaStreamDestroy hipStreamDestroy
#define cudaStreamEndCapture hipStreamEndCapture
#define cudaStreamNonBlocking hipStreamNonBlocking
#define cudaStreamPerThread hipStreamPerThread
#define cudaStreamSynchronize hipStreamSynchronize
#define cudaStream_t hipStream_t
#define cudaSuccess hipSuccess
#define cudaThreadExchangeStreamCaptureMode hipThreadExchangeStreamCaptureMode
