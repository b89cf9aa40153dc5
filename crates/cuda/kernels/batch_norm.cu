// Channel sums and batch norm. Each block processes one channel.

// If `partial_sums` is null, `sum` and `product_sum` are already reduced.
struct ChannelSums { const float* partial_sums; float *sum, *product_sum; u32 block_count; };
struct BatchNorm { const Batch* batch; const float *sum, *sum_of_squares, *gamma; u32 pixel_count; float epsilon; };

// Reduces the partial sums of the block's channel. Returns true in the only thread that may then
// read the result.
INLINE bool reduce_channel(ChannelSums sums) {
    if (sums.partial_sums) {
        const float* partials = sums.partial_sums + 2 * blockIdx.x * sums.block_count;
        float sum = 0, product_sum = 0;
        BLOCK_STRIDE_LOOP(i, sums.block_count) sum += partials[i], product_sum += partials[sums.block_count + i];
        sum = block_sum(sum), product_sum = block_sum(product_sum);
        if (threadIdx.x == 0) sums.sum[blockIdx.x] = sum, sums.product_sum[blockIdx.x] = product_sum;
    }
    return threadIdx.x == 0;
}

struct Moments {
    double count, mean, inverse_std, scale;

    INLINE Moments(BatchNorm norm) {
        count = (double)norm.batch->image_count * norm.pixel_count;
        mean = norm.sum[blockIdx.x] / count;
        double variance = norm.sum_of_squares[blockIdx.x] / count - mean * mean;
        inverse_std = 1 / sqrt((variance < 0 ? 0 : variance) + norm.epsilon);
        scale = norm.gamma[blockIdx.x] * inverse_std;
    }
};

KERNEL reduce_sums(ChannelSums sums) { reduce_channel(sums); }

KERNEL batch_norm_forward(ChannelSums sums, BatchNorm norm, const float* beta, float* scale, float* shift) {
    if (!reduce_channel(sums)) return;
    Moments moments(norm);
    scale[blockIdx.x] = moments.scale;
    shift[blockIdx.x] = beta[blockIdx.x] - moments.mean * moments.scale;
}

KERNEL batch_norm_backward(ChannelSums sums, BatchNorm norm, float* gamma_gradient, float* coefficients) {
    if (!reduce_channel(sums)) return;
    Moments moments(norm);
    u32 channel = blockIdx.x, channel_count = gridDim.x;
    double sum = sums.sum[channel];
    double a = moments.scale;
    double derivative = moments.inverse_std * (sums.product_sum[channel] - moments.mean * sum);
    double b = -a * moments.inverse_std * derivative / moments.count;
    gamma_gradient[channel] = derivative;
    coefficients[channel] = a;
    coefficients[channel_count + channel] = b;
    coefficients[2 * channel_count + channel] = -a * sum / moments.count - b * moments.mean;
}
