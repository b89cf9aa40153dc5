// The kernels that write activation buffers.

// Maps `position`, which may be out of bounds, to an index below `length`.
INLINE int resolve_index(int position, int length, bool reflects) {
    int last_index = length - 1;
    return max(0, min(last_index, reflects ? last_index - abs(last_index - abs(position)) : position));
}

KERNEL load_images(int reflects, Destination destination) {
    int width = destination.width.value, height = destination.pixel_count.value / width;
    int channel_count = destination.tensor.channel_count;
    write_pixels<STORE_ONLY>(destination, [&](Pixel pixel) {
        Sample sample = destination.batch->get_sample(pixel.image);
        int y = resolve_index(pixel.y - sample.shift_y, height, reflects);
        int x = resolve_index((sample.flip ? width - 1 - pixel.x : pixel.x) - sample.shift_x, width, reflects);
        auto source = destination.batch->pixels
            + (((unsigned long long)sample.image_index * height + y) * width + x) * channel_count;
        bool is_cut_out = sample.cutout_top <= pixel.y && pixel.y < sample.cutout_bottom
            && sample.cutout_left <= pixel.x && pixel.x < sample.cutout_right;
        Float8 values = {};
        FOR_LANES(k) if (get_first_channel() + k < channel_count)
            values[k] = is_cut_out ? CUTOUT_VALUE : source[get_first_channel() + k];
        return values;
    });
}

KERNEL materialize_input(FusedInput input, Destination destination) {
    InputReader reader(input);
    write_pixels<STORE_ONLY>(destination, [&](Pixel pixel) { return reader.read(pixel.row); });
}

KERNEL copy_with_sums(Tensor input, Destination destination) {
    write_pixels<WITH_SUMS>(destination, [&](Pixel pixel) { return input.load(pixel.row, get_first_channel()); });
}

KERNEL write_gradient(Tensor gradient, Destination destination) {
    write_pixels<WITH_GRADIENT>(destination, [&](Pixel pixel) { return gradient.load(pixel.row, get_first_channel()); });
}

// Backpropagates `gradient` through a batch norm: a*g + b*y + c.
KERNEL materialize_gradient(Tensor gradient, Tensor norm_input, const float* coefficients, Destination destination) {
    int channel_count = gradient.channel_count;
    Float8 a = load_channels(coefficients, channel_count, 0);
    Float8 b = load_channels(coefficients + channel_count, channel_count, 0);
    Float8 c = load_channels(coefficients + 2 * channel_count, channel_count, 0);
    write_pixels<STORE_ONLY>(destination, [&](Pixel pixel) {
        Float8 g = gradient.load(pixel.row, get_first_channel());
        Float8 y = norm_input.load(pixel.row, get_first_channel());
        FOR_LANES(k) g[k] = a[k] * g[k] + b[k] * y[k] + c[k];
        return g;
    });
}

struct Term { FusedInput input; float weight, dropout_rate; u32 salt; };

// MurmurHash3's 32-bit finalizer, as in `flcnn_compute::formulas`.
INLINE u32 mix_bits(u32 x) {
    x = (x ^ x >> 16) * 0x85ebca6b;
    x = (x ^ x >> 13) * 0xc2b2ae35;
    return x ^ x >> 16;
}

// `second` is skipped if its input has no data.
KERNEL weighted_sum(Term first, Term second, Destination destination) {
    InputReader first_reader(first.input), second_reader(second.input);
    write_pixels<WITH_GRADIENT>(destination, [&](Pixel pixel) {
        Float8 sum = {};
        auto add_term = [&](const Term& term, Float8 values) {
            if (term.dropout_rate > 0) {
                u32 counter = mix_bits(destination.batch->get_sample(pixel.image).dropout_seed ^ mix_bits(term.salt));
                counter += pixel.index_in_image * destination.tensor.channel_count + get_first_channel();
                float scale = 1 / (1 - term.dropout_rate);
                FOR_LANES(k) values[k] *= (mix_bits(counter + k) >> 8) / 16777216.f < term.dropout_rate ? 0 : scale;
            }
            FOR_LANES(k) sum[k] += term.weight * values[k];
        };
        add_term(first, first_reader.read(pixel.row));
        if (second_reader.tensor.data) add_term(second, second_reader.read(pixel.row));
        return sum;
    });
}

// A tensor whose channel 0 is copied to `channel_offset` of the destination.
struct Region { Tensor tensor; int channel_offset; };
struct Regions { Region items[4]; };

// Copies `regions` of `height` by `width` pixels into `destination`, at the offset (`top`, `left`).
// Depending on the signs of the offsets, the kernel pads, crops, concatenates or splits.
KERNEL copy_regions(Regions regions, int height, int width, int top, int left, Destination destination) {
    write_pixels<WITH_GRADIENT>(destination, [&](Pixel pixel) {
        Float8 values = {};
        int y = pixel.y - top, x = pixel.x - left;
        if (y < 0 || y >= height || x < 0 || x >= width) return values;
        u32 row = (pixel.image * height + y) * width + x;
#pragma unroll
        for (int index = 0; index < 4; index++) {
            Tensor tensor = regions.items[index].tensor;
            int channel = get_first_channel() - regions.items[index].channel_offset;
            if (channel >= 0 && channel % 8 == 0 && channel + 8 <= tensor.channel_count) values = tensor.load(row, channel);
            else if (channel > -8 && channel < tensor.channel_count) {
                FOR_LANES(k) if (channel + k >= 0 && channel + k < tensor.channel_count)
                    values[k] = tensor.load_scalar(row, channel + k);
            }
        }
        return values;
    });
}

KERNEL contrast_norm(Tensor input, float epsilon, Destination destination) {
    write_pixels<WITH_SUMS>(destination, [&](Pixel pixel) {
        float sum_of_squares = 0;
        for (int channel = 0; channel < input.channel_count; channel += 8) {
            Float8 values = input.load(pixel.row, channel);
            FOR_LANES(k) sum_of_squares += values[k] * values[k];
        }
        float scale = 1 / sqrtf(sum_of_squares / input.channel_count + epsilon);
        Float8 values = input.load(pixel.row, get_first_channel());
        FOR_LANES(k) values[k] *= scale;
        return values;
    });
}

// The channels of a layer norm's per-pixel statistics. With the output y and its gradient g,
// `GRADIENT_MEAN` is the mean of g, and `PRODUCT_MEAN` is the mean of g * y.
enum Statistic { MEAN, INVERSE_STD, GRADIENT_MEAN, PRODUCT_MEAN };

// Computes the `Statistic`s of each pixel. The last two are zero if `gradient` has no data.
KERNEL layer_norm_statistics(Tensor input, Tensor gradient, float epsilon, Destination destination) {
    int channel_count = input.channel_count;
    write_pixels<STORE_ONLY>(destination, [&](Pixel pixel) {
        float sum = 0, sum_of_squares = 0, gradient_sum = 0, product_sum = 0;
        for (int channel = 0; channel < channel_count; channel += 8) {
            Float8 x = input.load(pixel.row, channel);
            FOR_LANES(k) if (channel + k < channel_count) sum += x[k];
        }
        float mean = sum / channel_count;
        for (int channel = 0; channel < channel_count; channel += 8) {
            Float8 x = input.load(pixel.row, channel), g = {};
            if (gradient.data) g = gradient.load(pixel.row, channel);
            FOR_LANES(k) if (channel + k < channel_count) {
                float centered = x[k] - mean;
                sum_of_squares += centered * centered, gradient_sum += g[k], product_sum += g[k] * centered;
            }
        }
        Float8 statistics = {};
        statistics[MEAN] = mean;
        statistics[INVERSE_STD] = 1 / sqrtf(sum_of_squares / channel_count + epsilon);
        statistics[GRADIENT_MEAN] = gradient_sum / channel_count;
        statistics[PRODUCT_MEAN] = product_sum * statistics[INVERSE_STD] / channel_count;
        return statistics;
    });
}

// Computes the input gradient of a layer norm if `gradient` has data, or else its output.
KERNEL layer_norm(Tensor input, Tensor gradient, Tensor pixel_statistics, Destination destination) {
    write_pixels<WITH_GRADIENT>(destination, [&](Pixel pixel) {
        Float8 statistics = pixel_statistics.load(pixel.row, 0);
        Float8 y = input.load(pixel.row, get_first_channel());
        FOR_LANES(k) y[k] = (y[k] - statistics[MEAN]) * statistics[INVERSE_STD];
        if (!gradient.data) return y;
        Float8 g = gradient.load(pixel.row, get_first_channel());
        FOR_LANES(k) g[k] = statistics[INVERSE_STD] * (g[k] - statistics[GRADIENT_MEAN] - y[k] * statistics[PRODUCT_MEAN]);
        return g;
    });
}

// Computes `MEAN` and `INVERSE_STD` of each image, over all its pixels and channels.
KERNEL image_norm_statistics(Tensor input, u32 pixel_count, float epsilon, Destination destination) {
    write_pixels<STORE_ONLY>(destination, [&](Pixel pixel) {
        double sum = 0, sum_of_squares = 0, count = (double)pixel_count * input.channel_count;
        for (u32 row = pixel.image * pixel_count; row < (pixel.image + 1) * pixel_count; row++)
            for (int channel = 0; channel < input.channel_count; channel++) {
                double x = input.load_scalar(row, channel);
                sum += x, sum_of_squares += x * x;
            }
        double mean = sum / count, variance = sum_of_squares / count - mean * mean;
        Float8 statistics = {};
        statistics[MEAN] = mean;
        statistics[INVERSE_STD] = 1 / sqrtf((variance < 0 ? 0 : variance) + epsilon);
        return statistics;
    });
}

KERNEL image_norm(Tensor input, Tensor image_statistics, Destination destination) {
    write_pixels<WITH_SUMS>(destination, [&](Pixel pixel) {
        Float8 statistics = image_statistics.load(pixel.image, 0);
        Float8 y = input.load(pixel.row, get_first_channel());
        FOR_LANES(k) y[k] = (y[k] - statistics[MEAN]) * statistics[INVERSE_STD];
        return y;
    });
}

// Multiplies `input`, a feature map or its gradient, by the one-pixel `gate` of its image.
KERNEL apply_gate(FusedInput input, FusedInput gate, Destination destination) {
    InputReader input_reader(input), gate_reader(gate);
    write_pixels<WITH_GRADIENT>(destination, [&](Pixel pixel) {
        Float8 values = input_reader.read(pixel.row), factors = gate_reader.read(pixel.image);
        FOR_LANES(k) values[k] *= factors[k];
        return values;
    });
}

// Computes the gradient of a gate: `input` times `gradient`, summed over the pixels of each image.
KERNEL gate_gradient(FusedInput input, Tensor gradient, u32 pixel_count, Destination destination) {
    InputReader reader(input);
    write_pixels<WITH_GRADIENT>(destination, [&](Pixel pixel) {
        Float8 sum = {};
        for (u32 row = pixel.image * pixel_count; row < (pixel.image + 1) * pixel_count; row++) {
            Float8 x = reader.read(row), g = gradient.load(row, get_first_channel());
            FOR_LANES(k) sum[k] += x[k] * g[k];
        }
        return sum;
    });
}

// A half-open index range.
struct Range { int start, end; };

// One axis of a pooling window.
struct Axis {
    int size, padding_before, input_length, output_length;
    Divisor stride;

    INLINE int window_start(int output_index) const { return output_index * (int)stride.value - padding_before; }
    // Returns the input pixels that the window at `output_index` covers.
    INLINE Range input_range(int output_index) const {
        return {max(window_start(output_index), 0), min(window_start(output_index) + size, input_length)};
    }
    // Returns the outputs whose windows cover `input_index`.
    INLINE Range output_range(int input_index) const {
        int padded_index = input_index + padding_before;
        return {padded_index < size ? 0 : (int)((padded_index - size) / stride) + 1,
                min((int)(padded_index / stride) + 1, output_length)};
    }
};

INLINE float compute_inverse_area(Range y_range, Range x_range) {
    return 1.f / ((y_range.end - y_range.start) * (x_range.end - x_range.start));
}

// If `argmax` has data, it receives the tap index of each window's maximum.
KERNEL pool_forward(FusedInput input, Axis rows, Axis columns, int is_max, Tensor argmax, Destination destination) {
    InputReader reader(input);
    write_pixels<WITH_SUMS>(destination, [&](Pixel pixel) {
        Range y_range = rows.input_range(pixel.y), x_range = columns.input_range(pixel.x);
        Float8 result = {}, max_tap = {};
        for (int y = y_range.start; y < y_range.end; y++)
            for (int x = x_range.start; x < x_range.end; x++) {
                Float8 values = reader.read((pixel.image * rows.input_length + y) * columns.input_length + x);
                float tap = (y - rows.window_start(pixel.y)) * columns.size + x - columns.window_start(pixel.x);
                bool is_first = y == y_range.start && x == x_range.start;
                if (is_max) { FOR_LANES(k) if (is_first || values[k] > result[k]) result[k] = values[k], max_tap[k] = tap; }
                else { FOR_LANES(k) result[k] += values[k]; }
            }
        if (!is_max) { FOR_LANES(k) result[k] *= compute_inverse_area(y_range, x_range); }
        if (argmax.data) argmax.store(pixel.row, get_first_channel(), max_tap);
        return result;
    });
}

// Computes the gradient of max pooling if `argmax` has data, or else of average pooling.
KERNEL pool_backward(Tensor gradient, Axis rows, Axis columns, Tensor argmax, Destination destination) {
    write_pixels<WITH_GRADIENT>(destination, [&](Pixel pixel) {
        Range y_range = rows.output_range(pixel.y), x_range = columns.output_range(pixel.x);
        Float8 sum = {};
        for (int y = y_range.start; y < y_range.end; y++)
            for (int x = x_range.start; x < x_range.end; x++) {
                u32 row = (pixel.image * rows.output_length + y) * columns.output_length + x;
                Float8 g = gradient.load(row, get_first_channel());
                if (argmax.data) {
                    Float8 max_tap = argmax.load(row, get_first_channel());
                    float tap = (pixel.y - rows.window_start(y)) * columns.size + pixel.x - columns.window_start(x);
                    FOR_LANES(k) sum[k] += max_tap[k] == tap ? g[k] : 0;
                } else {
                    float weight = compute_inverse_area(rows.input_range(y), columns.input_range(x));
                    FOR_LANES(k) sum[k] += weight * g[k];
                }
            }
        return sum;
    });
}
