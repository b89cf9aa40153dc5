// The definitions that all kernels use: the batch, and vectorized reads and writes of activations.
// `planner/launch.rs` packs these structs on the host, except `Batch`, which `runner.rs` packs.

#define KERNEL extern "C" __global__ void __launch_bounds__(MAX_BLOCK_THREADS)
#define INLINE __device__ __forceinline__
#define FOR_LANES(k) _Pragma("unroll") for (int k = 0; k < 8; k++)

typedef unsigned int u32;
constexpr int MAX_BLOCK_THREADS = 256;
// These must equal the constants in `flcnn_compute::formulas`.
constexpr float CUTOUT_VALUE = 120, SQRT_EPSILON = 0.003f, MUON_EPSILON = 1e-7f;

struct Sample {
    u32 image_index, label;
    int shift_y, shift_x, flip;
    int cutout_top, cutout_bottom, cutout_left, cutout_right;
    u32 dropout_seed;
};

// The inputs that change between two replays of a graph. The `Sample` array follows in memory.
struct Batch {
    const unsigned char* pixels;
    u32 image_count, update_count;
    float learning_rate_factor;
    INLINE const Sample& get_sample(u32 image) const { return ((const Sample*)(this + 1))[image]; }
};

// Divides integers below 2^31 with a multiplication (Granlund and Montgomery 1994).
struct Divisor { u32 value, multiplier, shift; };
INLINE u32 operator/(u32 n, Divisor divisor) { return (__umulhi(n, divisor.multiplier) + n) >> divisor.shift; }

// Eight consecutive channels of one pixel, which one thread computes.
struct Float8 {
    float lanes[8];
    INLINE float& operator[](int k) { return lanes[k]; }
};
struct alignas(16) Word4 { u32 words[4]; };

// Rounds `low` and `high` to bf16, and packs them into one word.
INLINE u32 pack_bf16_pair(float low, float high) {
#if __CUDA_ARCH__ >= 800
    u32 packed;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(high), "f"(low));
    return packed;
#else
    auto round_to_bf16 = [](float x) {
        u32 bits = __float_as_uint(x);
        return x != x ? 0x7fffu : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    };
    return round_to_bf16(low) | round_to_bf16(high) << 16;
#endif
}

INLINE Float8 unpack_bf16(Word4 packed) {
    Float8 values;
    FOR_LANES(k) values[k] = __uint_as_float(k % 2 ? packed.words[k / 2] & 0xffff0000 : packed.words[k / 2] << 16);
    return values;
}

// An activation buffer of bf16 or f32, with one row per pixel. Rows are zero-padded to a multiple
// of 8 channels.
struct Tensor {
    void* data;
    int is_f32, channel_count;

    INLINE u32 compute_index(u32 row, int channel) const { return row * ((channel_count + 7) & ~7) + channel; }

    INLINE float load_scalar(u32 row, int channel) const {
        u32 index = compute_index(row, channel);
        return is_f32 ? ((float*)data)[index] : __uint_as_float((u32)((unsigned short*)data)[index] << 16);
    }

    INLINE Float8 load(u32 row, int first_channel) const {
        u32 index = compute_index(row, first_channel) / 8;
        if (!is_f32) return unpack_bf16(((Word4*)data)[index]);
        Word4 halves[2] = {((Word4*)data)[2 * index], ((Word4*)data)[2 * index + 1]};
        Float8 values;
        FOR_LANES(k) values[k] = __uint_as_float(halves[k / 4].words[k % 4]);
        return values;
    }

    // Returns `values` rounded to the element type.
    INLINE Float8 store(u32 row, int first_channel, Float8 values) const {
        u32 index = compute_index(row, first_channel) / 8;
        Word4 halves[2];
        if (!is_f32) {
            FOR_LANES(k) if (k % 2) halves[0].words[k / 2] = pack_bf16_pair(values[k - 1], values[k]);
            ((Word4*)data)[index] = halves[0];
            return unpack_bf16(halves[0]);
        }
        FOR_LANES(k) halves[k / 4].words[k % 4] = __float_as_uint(values[k]);
        ((Word4*)data)[2 * index] = halves[0];
        ((Word4*)data)[2 * index + 1] = halves[1];
        return values;
    }
};

// Returns the first of the calling thread's eight channels.
INLINE int get_first_channel() { return 8 * (blockIdx.y * blockDim.x + threadIdx.x); }

// Loads the calling thread's channels of the per-channel `array`, or `fallback` if `array` is null
// or a channel is out of range.
INLINE Float8 load_channels(const float* array, int channel_count, float fallback) {
    Float8 values;
    FOR_LANES(k) values[k] = array && get_first_channel() + k < channel_count ? array[get_first_channel() + k] : fallback;
    return values;
}

enum Activation { IDENTITY, RELU, GELU, TANH, SIGMOID, SQRT, SILU, HARD_SWISH, HARD_SIGMOID };

// Propagates NaN, unlike `fminf` and `fmaxf`.
INLINE float hard_sigmoid(float z) { return z <= -3 ? 0 : z >= 3 ? 1 : z / 6 + 0.5f; }

// Evaluates an activation after RELU in the enum. Not inlined, because eight copies in each kernel
// would take seconds to compile.
__device__ __noinline__ float apply_activation(int activation, float z) {
    if (activation == GELU) return z * 0.5f * erfcf(-0.70710678f * z);
    if (activation == TANH) return tanhf(z);
    if (activation == SIGMOID) return 1 / (1 + expf(-z));
    if (activation == SILU) return z / (1 + expf(-z));
    if (activation == HARD_SWISH) return z * hard_sigmoid(z);
    if (activation == HARD_SIGMOID) return hard_sigmoid(z);
    return sqrtf((z < 0 ? 0 : z) + SQRT_EPSILON);
}

__device__ __noinline__ float compute_derivative(int activation, float z) {
    if (activation == GELU) return 0.5f * erfcf(-0.70710678f * z) + 0.39894228f * z * expf(-z * z / 2);
    if (activation == SILU) {
        float sigmoid = apply_activation(SIGMOID, z);
        return sigmoid * (1 + z * (1 - sigmoid));
    }
    if (activation == HARD_SWISH) return z <= -3 ? 0 : z >= 3 ? 1 : z / 3 + 0.5f;
    if (activation == HARD_SIGMOID) return fabsf(z) < 3 ? 1.f / 6 : 0;
    float value = apply_activation(activation, z);
    if (activation == TANH) return 1 - value * value;
    if (activation == SIGMOID) return value * (1 - value);
    return z > 0 ? 0.5f / value : 0;
}

struct FusedInput { Tensor tensor; const float *scale, *shift; int activation; };

// A `FusedInput` with the calling thread's scales and shifts in registers.
struct InputReader {
    Tensor tensor;
    int activation;
    Float8 scale, shift;

    INLINE InputReader(FusedInput input)
        : tensor(input.tensor), activation(input.activation),
          scale(load_channels(input.scale, tensor.channel_count, 1)),
          shift(load_channels(input.shift, tensor.channel_count, 0)) {}

    INLINE Float8 read(u32 row) {
        Float8 z = tensor.load(row, get_first_channel());
        FOR_LANES(k) z[k] = z[k] * scale[k] + shift[k];
        if (activation == RELU) { FOR_LANES(k) z[k] = z[k] < 0 ? 0 : z[k]; }
        if (activation > RELU) { FOR_LANES(k) z[k] = apply_activation(activation, z[k]); }
        return z;
    }

    // Multiplies `gradient` by the activation's derivative at the stored values `y`.
    INLINE void backpropagate(Float8& gradient, Float8 y) {
        FOR_LANES(k) y[k] = y[k] * scale[k] + shift[k];
        if (activation == RELU) { FOR_LANES(k) gradient[k] = y[k] > 0 ? gradient[k] : 0; }
        if (activation > RELU) { FOR_LANES(k) gradient[k] *= compute_derivative(activation, y[k]); }
    }
};

// `row` is the pixel's index in the batch.
struct Pixel { u32 row, image, index_in_image; int y, x; };

// The output of a kernel, which is a gradient if `forward_input` has data. If `tensor` has no data,
// only the channel sums are computed.
struct Destination {
    const Batch* batch;
    Tensor tensor;
    FusedInput forward_input;
    // Indexed by [channel][sum or product sum][block].
    float* partial_sums;
    Divisor pixel_count, width;
    u32 row_count;
    int accumulate;
};

// Reduces the sums of a block's threads in a fixed order, so that runs are deterministic.
INLINE void write_partial_sums(const Destination& destination, Float8 sum, Float8 product_sum) {
    __shared__ float scratch[16 * MAX_BLOCK_THREADS];
    u32 block_width = blockDim.x, row_stride = 16 * block_width;
    FOR_LANES(k) {
        scratch[threadIdx.y * row_stride + 2 * k * block_width + threadIdx.x] = sum[k];
        scratch[threadIdx.y * row_stride + (2 * k + 1) * block_width + threadIdx.x] = product_sum[k];
    }
    __syncthreads();
    for (u32 slot = threadIdx.y; slot < 16; slot += blockDim.y) {
        float total = 0;
        for (u32 y = 0; y < blockDim.y; y++) total += scratch[y * row_stride + slot * block_width + threadIdx.x];
        if (get_first_channel() + (int)slot / 2 < destination.tensor.channel_count)
            destination.partial_sums[(2 * get_first_channel() + slot) * gridDim.x + blockIdx.x] = total;
    }
}

// The features of `Destination` that a kernel supports; each level includes the earlier ones.
// Compiling out the others saves registers.
enum Epilogue { STORE_ONLY, WITH_SUMS, WITH_GRADIENT };

// Writes `compute_pixel(pixel)` for the images of the batch, and zeros for unused rows and padding
// channels. cuDNN and cuBLAS always process whole buffers, and zeros do not change their sums.
template <Epilogue EPILOGUE, class Function>
INLINE void write_pixels(const Destination& destination, Function compute_pixel) {
    int first_channel = get_first_channel();
    int channel_count = destination.tensor.channel_count;
    u32 used_row_count = destination.batch->image_count * destination.pixel_count.value;
    u32 row_count = first_channel < channel_count ? destination.row_count : 0;
    InputReader forward_input(destination.forward_input);
    bool is_gradient = EPILOGUE == WITH_GRADIENT && forward_input.tensor.data;
    Float8 sum = {}, product_sum = {};
    for (u32 row = blockIdx.x * blockDim.y + threadIdx.y; row < row_count; row += gridDim.x * blockDim.y) {
        Float8 values = {}, inputs = {};
        if (row < used_row_count) {
            u32 image = row / destination.pixel_count;
            u32 index = row - image * destination.pixel_count.value;
            u32 y = index / destination.width;
            if (is_gradient) inputs = forward_input.tensor.load(row, first_channel);
            values = compute_pixel(Pixel{row, image, index, (int)y, (int)(index - y * destination.width.value)});
            if (is_gradient) forward_input.backpropagate(values, inputs);
            if (EPILOGUE == WITH_GRADIENT && destination.accumulate) {
                Float8 previous = destination.tensor.load(row, first_channel);
                FOR_LANES(k) values[k] += previous[k];
            }
            if (first_channel + 8 > channel_count) { FOR_LANES(k) if (first_channel + k >= channel_count) values[k] = 0; }
        }
        if (destination.tensor.data) values = destination.tensor.store(row, first_channel, values);
        FOR_LANES(k) {
            sum[k] += values[k];
            product_sum[k] += values[k] * (is_gradient ? inputs[k] : values[k]);
        }
    }
    if (EPILOGUE != STORE_ONLY && destination.partial_sums) write_partial_sums(destination, sum, product_sum);
}

// Returns, in every thread, the reduction of `value` over a one-dimensional block whose size is a
// power of two.
template <class Function>
INLINE float block_reduce(float value, Function combine) {
    __shared__ float scratch[MAX_BLOCK_THREADS];
    __syncthreads();
    scratch[threadIdx.x] = value;
    for (u32 stride = blockDim.x / 2; stride > 0; stride /= 2) {
        __syncthreads();
        if (threadIdx.x < stride) scratch[threadIdx.x] = combine(scratch[threadIdx.x], scratch[threadIdx.x + stride]);
    }
    __syncthreads();
    return scratch[0];
}

INLINE float block_sum(float value) { return block_reduce(value, [](float a, float b) { return a + b; }); }
INLINE float block_max(float value) { return block_reduce(value, [](float a, float b) { return a < b ? b : a; }); }

// Loops that distribute the indices below `count` over the threads of a block, or of the grid.
#define BLOCK_STRIDE_LOOP(i, count) for (u32 i = threadIdx.x; i < (count); i += blockDim.x)
#define GRID_STRIDE_LOOP(i, count) \
    for (u32 i = blockIdx.x * blockDim.x + threadIdx.x; i < (count); i += gridDim.x * blockDim.x)
