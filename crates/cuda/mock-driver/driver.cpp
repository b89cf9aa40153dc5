// The mocks of the driver API and of NVRTC.
#include <algorithm>

#include "mock.h"

static void* const STREAM = (void*)0x57;

struct Node { Task task; std::vector<size_t> dependencies; };
using Graph = std::vector<Node>;

static bool is_initialized;
static thread_local bool has_context;
static std::map<const char*, size_t> allocations;
static size_t used_bytes;
static Graph* capture;
// The dependencies of the next captured node. A node's handle is its 1-based position in the graph.
static std::vector<size_t> last_nodes;

static int get_gpu_count() { return read_setting("MOCK_GPU_COUNT", 1); }
static size_t get_total_bytes() { return read_setting("MOCK_TOTAL_BYTES", 8'000'000'000); }

void enqueue(void* stream, Task task) {
    REQUIRE(has_context && stream == STREAM);
    if (!capture) return task();
    capture->push_back({task, last_nodes});
    last_nodes = {capture->size()};
}

bool is_allocated(const void* start, size_t bytes) {
    auto next = allocations.upper_bound((const char*)start);
    if (next-- == allocations.begin()) return false;
    return (const char*)start + bytes <= next->first + next->second;
}

API cuDriverGetVersion(int* version) { return *version = read_setting("MOCK_DRIVER_VERSION", 13000), 0; }
API cuInit(unsigned flags) { REQUIRE(flags == 0); return is_initialized = true, 0; }
API cuDeviceGetCount(int* count) { REQUIRE(is_initialized); return *count = get_gpu_count(), 0; }
API cuDeviceGet(int* device, int ordinal) { REQUIRE(ordinal < get_gpu_count()); return *device = ordinal, 0; }
API cuDeviceGetName(char* name, int capacity, int) { return snprintf(name, capacity, "mock"), 0; }
API cuDeviceTotalMem_v2(size_t* bytes, int) { return *bytes = get_total_bytes(), 0; }

API cuDeviceGetAttribute(int* value, int attribute, int) {
    enum { MULTIPROCESSOR_COUNT = 16, MAJOR = 75, MINOR = 76 };
    int capability = read_setting("MOCK_CAPABILITY", 90);
    *value = std::map<int, int>{{MULTIPROCESSOR_COUNT, 1}, {MAJOR, capability / 10}, {MINOR, capability % 10}}.at(attribute);
    return 0;
}

API cuDevicePrimaryCtxRetain(void** context, int device) {
    REQUIRE(is_initialized);
    if (get_gpu_count() > 1) fprintf(stderr, "selected GPU %d\n", device);
    return *context = &is_initialized, 0;
}

API cuDevicePrimaryCtxRelease_v2(int) { REQUIRE(allocations.empty()); return 0; }
API cuCtxSetCurrent(void* context) { return has_context = context == &is_initialized, 0; }
API cuStreamCreate(void** stream, unsigned) { REQUIRE(has_context); return *stream = STREAM, 0; }
API cuStreamDestroy_v2(void* stream) { REQUIRE(stream == STREAM); return 0; }
API cuStreamSynchronize(void* stream) { REQUIRE(stream == STREAM && !capture); return 0; }

API cuMemGetInfo_v2(size_t* free, size_t* total) {
    return *total = get_total_bytes(), *free = read_setting("MOCK_FREE_BYTES", *total - used_bytes), 0;
}

// New memory is filled with NaN, as is a guard region after it that must not be overwritten.
constexpr size_t GUARD_BYTES = 256;

API cuMemAlloc_v2(char** address, size_t bytes) {
    REQUIRE(has_context && bytes > 0);
    if (used_bytes + bytes > get_total_bytes()) return 2;
    REQUIRE(posix_memalign((void**)address, 256, bytes + GUARD_BYTES) == 0);
    memset(*address, 0xff, bytes + GUARD_BYTES);
    return used_bytes += allocations[*address] = bytes, 0;
}

API cuMemFree_v2(char* address) {
    size_t bytes = allocations.at(address);
    REQUIRE(!capture && std::count(address + bytes, address + bytes + GUARD_BYTES, char(0xff)) == GUARD_BYTES);
    return used_bytes -= bytes, allocations.erase(address), free(address), 0;
}

API cuMemsetD8Async(void* destination, unsigned char value, size_t bytes, void* stream) {
    REQUIRE(is_allocated(destination, bytes));
    return enqueue(stream, [=] { memset(destination, value, bytes); }), 0;
}

API cuMemcpyHtoDAsync_v2(void* destination, const void* source, size_t bytes, void* stream) {
    REQUIRE(is_allocated(destination, bytes) && !capture);
    return enqueue(stream, [=] { memcpy(destination, source, bytes); }), 0;
}

API cuMemcpyDtoHAsync_v2(void* destination, const void* source, size_t bytes, void* stream) {
    REQUIRE(is_allocated(source, bytes) && !capture);
    return enqueue(stream, [=] { memcpy(destination, source, bytes); }), 0;
}

static const char CUBIN[] = "\177ELF";

API cuModuleLoadData(void** module, const void* image) {
    REQUIRE(has_context && memcmp(image, CUBIN, 4) == 0);
    return *module = (void*)CUBIN, 0;
}

API cuModuleUnload(void* module) { REQUIRE(module == CUBIN); return 0; }
API cuModuleGetFunction(const void** function, void*, const char* name) { return (*function = find_kernel(name)) ? 0 : 500; }

API cuLaunchKernel(const void* kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                   unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                   void* stream, void** parameters, void** extra) {
    REQUIRE(grid_z == 1 && block_z == 1 && shared_bytes == 0 && !parameters);
    REQUIRE(extra[0] == (void*)1 && extra[2] == (void*)2 && !extra[4]);
    Task task = bind_kernel(kernel, {grid_x, grid_y}, {block_x, block_y}, (char*)extra[1], *(size_t*)extra[3]);
    return enqueue(stream, task), 0;
}

API cuStreamBeginCapture_v2(void* stream, int) {
    REQUIRE(stream == STREAM && !capture);
    return capture = new Graph, last_nodes.clear(), 0;
}

API cuStreamUpdateCaptureDependencies_v2(void*, size_t* nodes, void* edges, size_t count, unsigned flags) {
    REQUIRE(capture && !edges && flags == 1);
    return last_nodes.assign(nodes, nodes + count), 0;
}

API cuStreamGetCaptureInfo_v3(void*, int* status, void*, void*, size_t** nodes, void** edges, size_t* count) {
    REQUIRE(capture && edges);
    return *status = 1, *nodes = last_nodes.data(), *count = last_nodes.size(), 0;
}

API cuStreamEndCapture(void*, Graph** graph) { REQUIRE(capture); return *graph = capture, capture = nullptr, 0; }
API cuGraphInstantiateWithFlags(Graph** copy, Graph* graph, unsigned long long) { return *copy = new Graph(*graph), 0; }
API cuGraphDestroy(Graph* graph) { return delete graph, 0; }
API cuGraphExecDestroy(Graph* graph) { return delete graph, 0; }

// Runs later nodes as early as their dependencies allow, so that a missing edge corrupts the
// result.
API cuGraphLaunch(Graph* graph, void* stream) {
    std::vector<bool> is_executed(graph->size());
    std::function<void(size_t)> run_node = [&](size_t node) {
        if (is_executed.at(node - 1)) return;
        is_executed[node - 1] = true;
        for (size_t dependency : (*graph)[node - 1].dependencies) run_node(dependency);
        enqueue(stream, (*graph)[node - 1].task);
    };
    for (size_t node = graph->size(); node > 0; node--) run_node(node);
    return 0;
}

API nvrtcVersion(int* major, int* minor) { return *major = 13, *minor = 0, 0; }
API nvrtcCreateProgram(const void** program, const char*, const char*, int, void*, void*) { return *program = CUBIN, 0; }
API nvrtcCompileProgram(void*, int, const char**) { return 0; }
API nvrtcGetProgramLogSize(void*, size_t* bytes) { return *bytes = 1, 0; }
API nvrtcGetProgramLog(void*, char* log) { return *log = 0, 0; }
API nvrtcGetCUBINSize(void*, size_t* bytes) { return *bytes = sizeof CUBIN, 0; }
API nvrtcGetCUBIN(void*, char* code) { return memcpy(code, CUBIN, sizeof CUBIN), 0; }
API nvrtcDestroyProgram(void**) { return 0; }
