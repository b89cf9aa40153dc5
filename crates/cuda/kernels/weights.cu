// Weight packing for cuDNN and cuBLAS, and the optimizers.

// A packed copy of `count` weights, whose original shape is [tap][inputs_per_group][output_count].
struct PackedWeights {
    void* data;
    int is_f32;
    u32 count, tap_stride, input_stride, output_stride;
    // Each block of `outputs_per_block` outputs reads the next `inputs_per_group` packed inputs.
    Divisor output_count, inputs_per_group, outputs_per_block;

    // Returns the position in `data` of weight `index`.
    INLINE u32 compute_index(u32 index) const {
        u32 row = index / output_count;
        u32 output = index - row * output_count.value;
        u32 tap = row / inputs_per_group;
        u32 input = row - tap * inputs_per_group.value + output / outputs_per_block * inputs_per_group.value;
        return tap * tap_stride + input * input_stride + output * output_stride;
    }
};

KERNEL pack_weights(const float* weights, PackedWeights packed) {
    GRID_STRIDE_LOOP(i, packed.count) {
        if (packed.is_f32) ((float*)packed.data)[packed.compute_index(i)] = weights[i];
        else ((unsigned short*)packed.data)[packed.compute_index(i)] = pack_bf16_pair(weights[i], 0);
    }
}

KERNEL unpack_weights(float* weights, PackedWeights packed) {
    GRID_STRIDE_LOOP(i, packed.count)
        weights[i] = Tensor{packed.data, packed.is_f32, 0}.load_scalar(0, packed.compute_index(i));
}

struct Update {
    const Batch* batch;
    float* weights;
    const float* gradient;
    float* velocity;
    u32 count;
    float momentum, base_learning_rate;
    INLINE float learning_rate() const { return base_learning_rate * batch->learning_rate_factor; }
};

KERNEL sgd_step(Update update, float weight_decay, int nesterov) {
    GRID_STRIDE_LOOP(i, update.count) {
        float g = update.gradient[i] + weight_decay * update.weights[i];
        float v = update.velocity[i] = update.momentum * update.velocity[i] + g;
        update.weights[i] -= update.learning_rate() * (nesterov ? g + update.momentum * v : v);
    }
}

KERNEL adam_step(Update update, float* second_moment, float beta2, float epsilon, int epsilon_before_correction,
                 float weight_decay) {
    float update_count = update.batch->update_count;
    float correction1 = -expm1f(update_count * logf(update.momentum));
    float sqrt_correction2 = sqrtf(-expm1f(update_count * logf(beta2)));
    float learning_rate = update.learning_rate();
    if (epsilon_before_correction) epsilon /= sqrt_correction2;
    GRID_STRIDE_LOOP(i, update.count) {
        float g = update.gradient[i];
        float v = update.velocity[i] = update.momentum * update.velocity[i] + (1 - update.momentum) * g;
        float s = second_moment[i] = beta2 * second_moment[i] + (1 - beta2) * g * g;
        update.weights[i] -= learning_rate
            * (weight_decay * update.weights[i] + v / correction1 / (sqrtf(s) / sqrt_correction2 + epsilon));
    }
}

// Updates the velocity and writes the Nesterov direction `x`. `partial_norms` receives each block's
// contribution to the squared norms of `x` and of the weights.
KERNEL muon_update_velocity(Update update, float* x, float* partial_norms) {
    float x_squares = 0, weight_squares = 0;
    GRID_STRIDE_LOOP(i, update.count) {
        update.velocity[i] = update.momentum * update.velocity[i] + update.gradient[i];
        x[i] = update.gradient[i] + update.momentum * update.velocity[i];
        x_squares += x[i] * x[i], weight_squares += update.weights[i] * update.weights[i];
    }
    x_squares = block_sum(x_squares), weight_squares = block_sum(weight_squares);
    if (threadIdx.x == 0) partial_norms[2 * blockIdx.x] = x_squares, partial_norms[2 * blockIdx.x + 1] = weight_squares;
}

// Scales `x` to unit norm, and the weights to `target_norm`.
KERNEL muon_rescale(Update update, float* x, const float* partial_norms, float target_norm) {
    float x_squares = 0, weight_squares = 0;
    BLOCK_STRIDE_LOOP(i, gridDim.x) x_squares += partial_norms[2 * i], weight_squares += partial_norms[2 * i + 1];
    float x_scale = 1 / (sqrtf(block_sum(x_squares)) + MUON_EPSILON);
    float weight_scale = target_norm / (sqrtf(block_sum(weight_squares)) + MUON_EPSILON);
    GRID_STRIDE_LOOP(i, update.count) x[i] *= x_scale, update.weights[i] *= weight_scale;
}

// Replaces the `n` by `n` matrix S in `gram` with aI + bS + cS^2.
KERNEL muon_polynomial(float* gram, const float* gram_squared, u32 n, float a, float b, float c) {
    GRID_STRIDE_LOOP(i, n * n) gram[i] = (i % (n + 1) ? 0 : a) + b * gram[i] + c * gram_squared[i];
}

KERNEL muon_step(Update update, const float* x) {
    GRID_STRIDE_LOOP(i, update.count) update.weights[i] -= update.learning_rate() * x[i];
}
