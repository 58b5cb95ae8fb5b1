// Compiles only if Fusee's own declarations agree with NVIDIA's headers.

#include <cuda.h>
#include <nvrtc.h>

#include <string_view>
#include <type_traits>

#include "backend/gpu/nvrtc_api.h"
#include "runtime/cuda/driver.h"

using namespace fusee::cuda;
using fusee::gpu::NvrtcProgram;

template <class Ours, class Theirs>
constexpr bool stands_for = std::is_same_v<Ours, Theirs> || (std::is_same_v<Ours, int> && std::is_enum_v<Theirs>);
template <class Ours, class Theirs>
constexpr bool stands_for<Ours*, Theirs*> = std::is_const_v<Ours> == std::is_const_v<Theirs> &&
                                            stands_for<std::remove_const_t<Ours>, std::remove_const_t<Theirs>>;

#define STANDS_FOR(Ours, Theirs) \
  template <>                    \
  constexpr bool stands_for<Ours, Theirs> = true;
STANDS_FOR(Address, CUdeviceptr)
STANDS_FOR(Context, CUcontext)
STANDS_FOR(Module, CUmodule)
STANDS_FOR(Function, CUfunction)
STANDS_FOR(Graph, CUgraph)
STANDS_FOR(GraphNode, CUgraphNode)
STANDS_FOR(GraphExec, CUgraphExec)
STANDS_FOR(Event, CUevent)
STANDS_FOR(Stream, CUstream)
STANDS_FOR(LaunchConfig, CUlaunchConfig)
STANDS_FOR(KernelNode, CUDA_KERNEL_NODE_PARAMS)
STANDS_FOR(Edge, CUgraphEdgeData)
STANDS_FOR(NvrtcProgram, nvrtcProgram)

template <class Ours, class Theirs>
constexpr bool same_call = false;
template <class Result, class... Parameters, class TheirResult, class... TheirParameters>
constexpr bool same_call<Result(Parameters...), TheirResult(TheirParameters...)> =
    stands_for<Result, TheirResult> && (stands_for<Parameters, TheirParameters> && ...);

// The header renames a function that has a newer version, and the library still has the old one under the old name.
#define AFTER_RENAMING(symbol) QUOTED(symbol)
#define QUOTED(symbol) #symbol
#define CHECK_FUNCTION(name, symbol, Result, ...)                    \
  static_assert(same_call<Result(__VA_ARGS__), decltype(::symbol)>); \
  static_assert(std::string_view(#symbol) == AFTER_RENAMING(symbol));
#define CHECK_DRIVER_FUNCTION(name, symbol, ...)                     \
  static_assert(same_call<Status(__VA_ARGS__), decltype(::symbol)>); \
  static_assert(std::string_view(#symbol) == AFTER_RENAMING(symbol));
#define CHECK_CONSTANT(name, official, value) static_assert(name == official);
FUSEE_NVRTC_FUNCTIONS(CHECK_FUNCTION)
FUSEE_CUDA_FUNCTIONS(CHECK_DRIVER_FUNCTION)
FUSEE_CUDA_CONSTANTS(CHECK_CONSTANT)

#define SAME_FIELD(Ours, ours, Theirs, theirs) \
  static_assert(sizeof(Ours) == sizeof(Theirs) && offsetof(Ours, ours) == offsetof(Theirs, theirs));
SAME_FIELD(LaunchAttribute, id, CUlaunchAttribute, id)
SAME_FIELD(LaunchAttribute, value, CUlaunchAttribute, value.programmaticStreamSerializationAllowed)
SAME_FIELD(LaunchConfig, geometry.blocks, CUlaunchConfig, gridDimX)
SAME_FIELD(LaunchConfig, geometry.threads, CUlaunchConfig, blockDimX)
SAME_FIELD(LaunchConfig, geometry.shared_bytes, CUlaunchConfig, sharedMemBytes)
SAME_FIELD(LaunchConfig, stream, CUlaunchConfig, hStream)
SAME_FIELD(LaunchConfig, attributes, CUlaunchConfig, attrs)
SAME_FIELD(LaunchConfig, attribute_count, CUlaunchConfig, numAttrs)
SAME_FIELD(KernelNode, function, CUDA_KERNEL_NODE_PARAMS, func)
SAME_FIELD(KernelNode, geometry.blocks, CUDA_KERNEL_NODE_PARAMS, gridDimX)
SAME_FIELD(KernelNode, geometry.threads, CUDA_KERNEL_NODE_PARAMS, blockDimX)
SAME_FIELD(KernelNode, geometry.shared_bytes, CUDA_KERNEL_NODE_PARAMS, sharedMemBytes)
SAME_FIELD(KernelNode, arguments, CUDA_KERNEL_NODE_PARAMS, kernelParams)
SAME_FIELD(KernelNode, extra, CUDA_KERNEL_NODE_PARAMS, extra)
SAME_FIELD(KernelNode, context, CUDA_KERNEL_NODE_PARAMS, ctx)
SAME_FIELD(Edge, from_port, CUgraphEdgeData, from_port)
SAME_FIELD(Edge, to_port, CUgraphEdgeData, to_port)
SAME_FIELD(Edge, type, CUgraphEdgeData, type)
