// Stands in for libcuda, as one sm_90 device whose memory is the host's. It refuses what cuda.h forbids, makes copies
// at once, and runs no kernel. Each event is a line of a log: a word, and then numbers.

#include <cuda.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <vector>

struct CUctx_st {};
struct CUmod_st {};

struct CUevent_st {
  int moment = -1;
};

struct CUfunc_st {
  int parameters = 0;
  unsigned shared_limit = 48 * 1024;
};

struct CUgraphNode_st {
  CUgraph graph;
  std::vector<size_t> arguments;
  CUgraphNode after = nullptr;
  bool is_early = false;
};

struct CUgraph_st {
  std::vector<CUgraphNode> nodes;
};

struct CUgraphExec_st {
  CUgraph graph;
  std::vector<CUgraphNode_st> nodes;
};

namespace {

constexpr int most_shared_bytes = 227 * 1024;

CUctx_st primary;
thread_local CUcontext current = nullptr;
std::map<std::string, int> parameter_counts;
std::string events;
CUstream captured = nullptr;

int driver_version() {
  const char* given = std::getenv("MOCK_DRIVER_VERSION");
  return given != nullptr ? std::atoi(given) : CUDA_VERSION;
}

#define EXPECT(condition) \
  if (!(condition)) return std::fprintf(stderr, "%s: not %s\n", __func__, #condition), CUDA_ERROR_INVALID_VALUE
#define IN_CONTEXT EXPECT(current == &primary)

CUresult note(const char* event, const std::vector<size_t>& numbers = {}) {
  events += event;
  for (size_t number : numbers) events += ' ' + std::to_string(number);
  events += '\n';
  return CUDA_SUCCESS;
}

size_t number(const void* pointer) { return reinterpret_cast<size_t>(pointer); }

CUresult note_kernel(CUstream stream, bool is_early, std::vector<size_t> arguments) {
  arguments.insert(arguments.begin(), {number(stream), is_early});
  return note("kernel", arguments);
}

template <class Launch>
CUresult read_arguments(const Launch& launch, CUfunction function, void** pointers, std::vector<size_t>& arguments) {
  EXPECT(launch.gridDimX >= 1 && launch.gridDimY == 1 && launch.gridDimZ == 1);
  EXPECT(launch.blockDimX >= 1 && launch.blockDimX <= 1024 && launch.blockDimY == 1 && launch.blockDimZ == 1);
  EXPECT(launch.sharedMemBytes <= function->shared_limit);
  arguments.clear();
  for (int i = 0; i < function->parameters; ++i) arguments.push_back(*static_cast<size_t*>(pointers[i]));
  return CUDA_SUCCESS;
}

CUresult move(const char* event, size_t to, size_t from, size_t bytes, CUstream stream) {
  IN_CONTEXT;
  std::memcpy(reinterpret_cast<void*>(to), reinterpret_cast<void*>(from), bytes);
  return note(event, {number(stream), to, from, bytes});
}

}  // namespace

extern "C" {

void mock_declare(const char* name, int parameters) { parameter_counts[name] = parameters; }
void mock_capture(CUstream stream) { captured = stream; }
bool mock_has_context() { return current != nullptr; }

const char* mock_take_events() {
  static std::string taken;
  taken = std::move(events);
  events.clear();
  return taken.c_str();
}

// NVRTC asks any driver that it finds for its cache.
CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_SUPPORTED; }

CUresult cuInit(unsigned flags) { return flags == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE; }
CUresult cuDriverGetVersion(int* version) { return *version = driver_version(), CUDA_SUCCESS; }
CUresult cuGetErrorName(CUresult, const char** name) { return *name = "CUDA_ERROR_INVALID_VALUE", CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult, const char** text) { return *text = "invalid argument", CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int* count) { return *count = 1, CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return *device = ordinal, CUDA_SUCCESS; }
CUresult cuDeviceGetName(char* name, int size, CUdevice) { return std::snprintf(name, size, "Mock"), CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return *context = &primary, CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext* context) { return *context = current, CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext context) { return current = context, CUDA_SUCCESS; }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  const std::map<CUdevice_attribute, int> values{
      {CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK, 1024},
      {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 132},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 9},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 0},
      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, most_shared_bytes}};
  EXPECT(values.count(attribute) == 1);
  return *value = values.at(attribute), CUDA_SUCCESS;
}

CUresult cuCtxSynchronize() {
  IN_CONTEXT;
  EXPECT(captured == nullptr);
  return note("wait");
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  IN_CONTEXT;
  EXPECT(flags == CU_EVENT_DEFAULT);
  *event = new CUevent_st;
  return CUDA_SUCCESS;
}

/// Each event comes a millisecond after the one before.
CUresult cuEventRecord(CUevent event, CUstream stream) {
  static int now = 0;
  IN_CONTEXT;
  event->moment = now++;
  return note("event", {number(stream)});
}

CUresult cuEventElapsedTime_v2(float* milliseconds, CUevent start, CUevent end) {
  EXPECT(start->moment >= 0 && end->moment >= 0);
  *milliseconds = static_cast<float>(end->moment - start->moment);
  return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
  delete event;
  return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
  IN_CONTEXT;
  EXPECT(captured == nullptr || stream != captured);
  return note("wait", {number(stream)});
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  IN_CONTEXT;
  *status = captured != nullptr && stream == captured ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  IN_CONTEXT;
  EXPECT(std::memcmp(image, "\177ELF", 4) == 0);
  // NVRTC is of the same release as the header.
  if (driver_version() / 1000 < CUDA_VERSION / 1000) return CUDA_ERROR_INVALID_IMAGE;
  return *module = new CUmod_st, CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char* name) {
  // Tests that only load programs declare no kernels.
  EXPECT(parameter_counts.empty() || parameter_counts.count(name) == 1);
  return *function = new CUfunc_st{parameter_counts.empty() ? 0 : parameter_counts[name]}, CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT && value <= 100) return CUDA_SUCCESS;
  EXPECT(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && value <= most_shared_bytes);
  return function->shared_limit = value, CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  IN_CONTEXT;
  EXPECT(bytes > 0);
  return *address = number(std::memset(std::malloc(bytes), 0xff, bytes)), CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
  IN_CONTEXT;
  return std::free(reinterpret_cast<void*>(address)), CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void** memory, size_t bytes, unsigned flags) {
  IN_CONTEXT;
  EXPECT((flags & CU_MEMHOSTALLOC_DEVICEMAP) != 0);
  return *memory = std::memset(std::malloc(bytes), 0xff, bytes), CUDA_SUCCESS;
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* memory, unsigned flags) {
  EXPECT(flags == 0);
  return *address = number(memory), CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  return move("upload", to, number(from), bytes, stream);
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return move("download", number(to), from, bytes, stream);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return move("copy", to, from, bytes, stream);
}

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t count, CUstream stream) {
  EXPECT(to % 4 == 0 && count > 0);
  const std::vector<unsigned> words(count, value);
  return move("fill", to, number(words.data()), count * sizeof value, stream);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** pointers, void** extra) {
  IN_CONTEXT;
  std::vector<size_t> arguments;
  EXPECT(extra == nullptr && read_arguments(*config, function, pointers, arguments) == CUDA_SUCCESS);
  EXPECT(config->numAttrs == 0 || config->attrs->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
  return note_kernel(config->hStream,
                     config->numAttrs == 1 && config->attrs->value.programmaticStreamSerializationAllowed == 1,
                     arguments);
}

CUresult cuGraphCreate(CUgraph* graph, unsigned flags) {
  EXPECT(flags == 0);
  return *graph = new CUgraph_st, CUDA_SUCCESS;
}

CUresult cuGraphAddKernelNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* after, size_t count,
                              const CUDA_KERNEL_NODE_PARAMS* kernel) {
  IN_CONTEXT;
  EXPECT(count <= 1 && kernel->extra == nullptr);
  graph->nodes.push_back(*node = new CUgraphNode_st{graph, {}, count == 1 ? *after : nullptr});
  return read_arguments(*kernel, kernel->func, kernel->kernelParams, (*node)->arguments);
}

CUresult cuGraphAddDependencies_v2(CUgraph graph, const CUgraphNode* from, const CUgraphNode* to,
                                   const CUgraphEdgeData* edge, size_t count) {
  EXPECT(count == 1 && (*from)->graph == graph && (*to)->graph == graph && (*to)->after == nullptr);
  const CUgraphEdgeData programmatic{CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC, 0, CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC};
  EXPECT(std::memcmp(edge, &programmatic, sizeof programmatic) == 0);
  (*to)->after = *from;
  return (*to)->is_early = true, CUDA_SUCCESS;
}

CUresult cuGraphInstantiate(CUgraphExec* instance, CUgraph graph, unsigned long long) {
  IN_CONTEXT;
  *instance = new CUgraphExec_st{graph};
  CUgraphNode previous = nullptr;
  for (CUgraphNode node : graph->nodes) {
    EXPECT(node->after == previous);
    (*instance)->nodes.push_back(*(previous = node));
  }
  return note("instantiate");
}

CUresult cuGraphExecKernelNodeSetParams(CUgraphExec instance, CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS* kernel) {
  IN_CONTEXT;
  size_t index = 0;
  while (index < instance->graph->nodes.size() && instance->graph->nodes[index] != node) ++index;
  EXPECT(index < instance->graph->nodes.size());
  note("patch", {index});
  return read_arguments(*kernel, kernel->func, kernel->kernelParams, instance->nodes[index].arguments);
}

CUresult cuGraphLaunch(CUgraphExec instance, CUstream stream) {
  IN_CONTEXT;
  note("replay");
  for (const CUgraphNode_st& node : instance->nodes) note_kernel(stream, node.is_early, node.arguments);
  return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) { return graph->nodes.clear(), CUDA_SUCCESS; }
CUresult cuGraphExecDestroy(CUgraphExec instance) { return delete instance, note("destroy"); }
}
