#pragma once

// The part of cuda.h that Fusee uses, so that building needs no toolkit. A test holds it against the real header.

#include <cstddef>
#include <cstdint>

namespace fusee::cuda {

using Status = int;
using Address = uint64_t;
using Context = struct OpaqueContext*;
using Module = struct OpaqueModule*;
using Function = struct OpaqueFunction*;
using Graph = struct OpaqueGraph*;
using GraphNode = struct OpaqueGraphNode*;
using GraphExec = struct OpaqueGraphExec*;
using Event = struct OpaqueEvent*;
using Stream = void*;

// Our name, the header's, and the value.
#define FUSEE_CUDA_CONSTANTS(X)                                                     \
  X(device_threads, CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK, 1)                   \
  X(device_processors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 16)                \
  X(device_major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 75)                 \
  X(device_minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 76)                 \
  X(device_shared_bytes, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 97) \
  X(function_shared_bytes, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 8)      \
  X(function_carve_out, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 9)      \
  X(carve_out_most_shared, CU_SHAREDMEM_CARVEOUT_MAX_SHARED, 100)                   \
  X(launch_early, CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, 6)         \
  X(port_programmatic, CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC, 1)                   \
  X(edge_programmatic, CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC, 1)                    \
  X(not_capturing, CU_STREAM_CAPTURE_STATUS_NONE, 0)                                \
  X(host_memory_mapped, CU_MEMHOSTALLOC_DEVICEMAP, 2)

#define FUSEE_CONSTANT(name, official, value) inline constexpr int name = value;
FUSEE_CUDA_CONSTANTS(FUSEE_CONSTANT)
#undef FUSEE_CONSTANT

struct Geometry {
  unsigned blocks[3];
  unsigned threads[3];
  unsigned shared_bytes;
};

struct LaunchAttribute {
  int id = 0;
  alignas(8) int value[16] = {};
};

struct LaunchConfig {
  Geometry geometry;
  Stream stream = nullptr;
  LaunchAttribute* attributes = nullptr;
  unsigned attribute_count = 0;
};

struct KernelNode {
  Function function = nullptr;
  Geometry geometry;
  void** arguments = nullptr;
  void** extra = nullptr;
  void* kernel = nullptr;
  Context context = nullptr;
};

struct Edge {
  uint8_t from_port = 0;
  uint8_t to_port = 0;
  uint8_t type = 0;
  uint8_t reserved[5] = {};
};

// Our name, the library's symbol, and the parameters.
#define FUSEE_CUDA_FUNCTIONS(X)                                                                               \
  X(initialize, cuInit, unsigned)                                                                             \
  X(version, cuDriverGetVersion, int*)                                                                        \
  X(error_name, cuGetErrorName, Status, const char**)                                                         \
  X(error_text, cuGetErrorString, Status, const char**)                                                       \
  X(count_devices, cuDeviceGetCount, int*)                                                                    \
  X(get_device, cuDeviceGet, int*, int)                                                                       \
  X(device_name, cuDeviceGetName, char*, int, int)                                                            \
  X(device_attribute, cuDeviceGetAttribute, int*, int, int)                                                   \
  X(retain_primary_context, cuDevicePrimaryCtxRetain, Context*, int)                                          \
  X(get_context, cuCtxGetCurrent, Context*)                                                                   \
  X(set_context, cuCtxSetCurrent, Context)                                                                    \
  X(synchronize_context, cuCtxSynchronize)                                                                    \
  X(synchronize_stream, cuStreamSynchronize, Stream)                                                          \
  X(capture_status, cuStreamIsCapturing, Stream, int*)                                                        \
  X(load_module, cuModuleLoadData, Module*, const void*)                                                      \
  X(get_function, cuModuleGetFunction, Function*, Module, const char*)                                        \
  X(set_function_attribute, cuFuncSetAttribute, Function, int, int)                                           \
  X(launch, cuLaunchKernelEx, const LaunchConfig*, Function, void**, void**)                                  \
  X(allocate, cuMemAlloc_v2, Address*, size_t)                                                                \
  X(release, cuMemFree_v2, Address)                                                                           \
  X(allocate_host, cuMemHostAlloc, void**, size_t, unsigned)                                                  \
  X(map_host, cuMemHostGetDevicePointer_v2, Address*, void*, unsigned)                                        \
  X(upload, cuMemcpyHtoDAsync_v2, Address, const void*, size_t, Stream)                                       \
  X(download, cuMemcpyDtoHAsync_v2, void*, Address, size_t, Stream)                                           \
  X(copy, cuMemcpyDtoDAsync_v2, Address, Address, size_t, Stream)                                             \
  X(fill_words, cuMemsetD32Async, Address, unsigned, size_t, Stream)                                          \
  X(create_event, cuEventCreate, Event*, unsigned)                                                            \
  X(record_event, cuEventRecord, Event, Stream)                                                               \
  X(milliseconds_between, cuEventElapsedTime_v2, float*, Event, Event)                                        \
  X(destroy_event, cuEventDestroy_v2, Event)                                                                  \
  X(create_graph, cuGraphCreate, Graph*, unsigned)                                                            \
  X(add_kernel_node, cuGraphAddKernelNode_v2, GraphNode*, Graph, const GraphNode*, size_t, const KernelNode*) \
  X(add_edges, cuGraphAddDependencies_v2, Graph, const GraphNode*, const GraphNode*, const Edge*, size_t)     \
  X(instantiate_graph, cuGraphInstantiateWithFlags, GraphExec*, Graph, unsigned long long)                    \
  X(patch_kernel_node, cuGraphExecKernelNodeSetParams_v2, GraphExec, GraphNode, const KernelNode*)            \
  X(launch_graph, cuGraphLaunch, GraphExec, Stream)                                                           \
  X(destroy_graph, cuGraphDestroy, Graph)                                                                     \
  X(destroy_graph_exec, cuGraphExecDestroy, GraphExec)

[[noreturn]] void fail_call(const char* symbol, Status status);

/// A function of the driver. Calling it throws if it fails.
template <class... Parameters>
struct Entry {
  const char* symbol;
  /// Null if the driver is too old to have it.
  Status (*unchecked)(Parameters...) = nullptr;

  void operator()(Parameters... arguments) const {
    if (const Status status = unchecked(arguments...); status != 0) fail_call(symbol, status);
  }
};

struct Driver {
#define FUSEE_ENTRY(name, symbol, ...) Entry<__VA_ARGS__> name{#symbol};
  FUSEE_CUDA_FUNCTIONS(FUSEE_ENTRY)
#undef FUSEE_ENTRY
};

/// Loads the driver if this is its first use. Only `add_edges` and `milliseconds_between` may be missing.
const Driver& driver();

/// The latest release of CUDA that the driver supports, as in 12040 for 12.4.
int driver_version();

/// Makes a context the thread's for a while.
class ContextScope {
 public:
  explicit ContextScope(Context context);
  ContextScope(const ContextScope&) = delete;
  ~ContextScope();

 private:
  Context context_;
  Context previous_ = nullptr;
};

/// Whether work on the stream goes into a graph that someone else is capturing.
bool is_being_captured(Stream stream);

}  // namespace fusee::cuda
