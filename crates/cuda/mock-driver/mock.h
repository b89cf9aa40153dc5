// A mock of NVIDIA's driver and libraries, for tests on machines without a GPU. It runs the real
// kernels on the host, and aborts on any call that violates NVIDIA's documented requirements.
#pragma once

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <vector>

#define API extern "C" int
#define REQUIRE(condition) \
    if (!(condition)) fprintf(stderr, "%s: requirement failed: %s\n", __func__, #condition), abort()

struct Dim2 { unsigned x, y; };
using Task = std::function<void()>;

// Runs `task` immediately, or adds it to the graph that is being captured.
void enqueue(void* stream, Task task);
// Whether the `bytes` bytes at `start` are inside one allocation.
bool is_allocated(const void* start, size_t bytes);
// Returns the handle of the kernel `name`, or null if there is none.
const void* find_kernel(const char* name);
// Returns a task that launches `kernel` with a copy of the `bytes` bytes of `parameters`.
Task bind_kernel(const void* kernel, Dim2 grid_size, Dim2 block_size, const char* parameters, size_t bytes);
// Reads the environment variable `name`, through which tests inject faults and limits.
inline long read_setting(const char* name, long fallback) { return getenv(name) ? atol(getenv(name)) : fallback; }

// An array of f32 or bf16 in device memory.
struct DeviceArray {
    void* data;
    bool is_f32;

    std::vector<float> read(size_t count) const {
        REQUIRE(is_allocated(data, count * (is_f32 ? 4 : 2)));
        std::vector<float> values(count);
        for (size_t i = 0; i < count; i++) {
            uint32_t bits = is_f32 ? ((uint32_t*)data)[i] : uint32_t(((uint16_t*)data)[i]) << 16;
            memcpy(&values[i], &bits, 4);
        }
        return values;
    }

    void write(size_t index, float value) const {
        uint32_t bits;
        memcpy(&bits, &value, 4);
        if (is_f32) ((float*)data)[index] = value;
        else ((uint16_t*)data)[index] = (bits + (value == value) * (0x7fff + (bits >> 16 & 1))) >> 16;
    }
};
