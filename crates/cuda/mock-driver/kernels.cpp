// The real kernels, compiled for the host. Each thread of a block is a coroutine that yields at
// every barrier.
#undef _FORTIFY_SOURCE  // The fortified longjmp aborts when it switches stacks.
#include <math.h>
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>

#include "mock.h"

#define __global__
#define __device__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __shared__ static
using std::max, std::min;

static Dim2 threadIdx, blockIdx, blockDim, gridDim;
static unsigned __umulhi(unsigned a, unsigned b) { return uint64_t(a) * b >> 32; }
static unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
static float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }

struct Thread { jmp_buf context; bool is_started, is_finished; char stack[1 << 16]; };
static Thread all_threads[256], *current_thread;
static jmp_buf scheduler;
static const Task* kernel_body;

static void __syncthreads() {
    if (!_setjmp(current_thread->context)) _longjmp(scheduler, 1);
}

namespace device_code {
#include "../kernels/activations.cu"
#include "../kernels/layers.cu"
#include "../kernels/loss.cu"
#include "../kernels/batch_norm.cu"
#include "../kernels/weights.cu"
}

static void run_thread() {
    for (;; __syncthreads()) (*kernel_body)(), current_thread->is_finished = true;
}

__attribute__((noinline)) static void resume_thread(Thread* thread) {
    current_thread = thread;
    if (_setjmp(scheduler)) return;
    if (current_thread->is_started) _longjmp(current_thread->context, 1);
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {current_thread->stack, 0, sizeof current_thread->stack};
    makecontext(&context, run_thread, 0);
    current_thread->is_started = true;
    setcontext(&context);
}

static void run_block() {
    unsigned thread_count = blockDim.x * blockDim.y;
    unsigned finished_count = 0;
    // The thread order alternates, because a missing barrier may be visible in only one order.
    static bool is_reversed;
    is_reversed = !is_reversed;
    while (finished_count < thread_count) {
        REQUIRE(finished_count == 0 && "all threads reach each barrier");
        for (unsigned step = 0; step < thread_count; step++) {
            unsigned index = is_reversed ? thread_count - 1 - step : step;
            threadIdx = {index % blockDim.x, index / blockDim.x};
            all_threads[index].is_finished = false;
            resume_thread(&all_threads[index]);
            finished_count += all_threads[index].is_finished;
        }
    }
}

// Reads the next aligned `T` from `parameters`, and advances `offset` past it.
template <class T>
static T read_parameter(const char* parameters, size_t& offset, size_t bytes) {
    T value;
    offset = (offset + alignof(T) - 1) / alignof(T) * alignof(T) + sizeof value;
    REQUIRE(offset <= bytes);
    memcpy(&value, parameters + offset - sizeof value, sizeof value);
    return value;
}

template <class... Parameters>
static void call_kernel(void (*kernel)(Parameters...), const char* parameters, size_t bytes) {
    size_t offset = 0;
    // Braces evaluate the arguments from left to right.
    struct Call { Call(void (*kernel)(Parameters...), Parameters... values) { kernel(values...); } };
    Call{kernel, read_parameter<Parameters>(parameters, offset, bytes)...};
    REQUIRE(offset == bytes);
}

// A plain function pointer, because a `std::function` for each kernel is slow to compile.
using EntryPoint = void (*)(const char* parameters, size_t bytes);

const void* find_kernel(const char* name) {
#define K(name) {#name, [](const char* parameters, size_t bytes) { call_kernel(device_code::name, parameters, bytes); }}
    static const struct { const char* name; EntryPoint entry_point; } kernels[] = {
        K(load_images), K(materialize_input), K(copy_with_sums), K(write_gradient), K(materialize_gradient),
        K(weighted_sum), K(copy_regions), K(contrast_norm), K(pool_forward), K(pool_backward), K(reduce_sums),
        K(batch_norm_forward), K(batch_norm_backward), K(compute_loss), K(accumulate_loss), K(pack_weights),
        K(unpack_weights), K(sgd_step), K(adam_step), K(muon_update_velocity), K(muon_rescale), K(muon_polynomial),
        K(muon_step), K(layer_norm_statistics), K(layer_norm), K(apply_gate), K(gate_gradient),
        K(image_norm_statistics), K(image_norm),
    };
    for (auto& kernel : kernels)
        if (strcmp(kernel.name, name) == 0) return &kernel.entry_point;
    return nullptr;
}

Task bind_kernel(const void* kernel, Dim2 grid_size, Dim2 block_size, const char* parameters, size_t bytes) {
    REQUIRE(block_size.x * block_size.y >= 1 && block_size.x * block_size.y <= device_code::MAX_BLOCK_THREADS);
    REQUIRE(grid_size.x >= 1 && grid_size.y >= 1 && grid_size.y < 65536);
    Task bound_kernel = [=, copy = std::vector<char>(parameters, parameters + bytes)] {
        (*(const EntryPoint*)kernel)(copy.data(), bytes);
    };
    return [=] {
        kernel_body = &bound_kernel, gridDim = grid_size, blockDim = block_size;
        for (blockIdx.y = 0; blockIdx.y < grid_size.y; blockIdx.y++)
            for (blockIdx.x = 0; blockIdx.x < grid_size.x; blockIdx.x++) run_block();
    };
}
