// The loss functions.

// Each block replaces one sample's logits in `tensor` with their gradient, and writes the sample's
// loss and whether its prediction is correct to `sample_metrics`.
KERNEL compute_loss(const Batch* batch, Tensor tensor, int is_hinge, float smoothing, float* sample_metrics) {
    u32 image = blockIdx.x;
    u32 class_count = tensor.channel_count;
    if (image >= batch->image_count) return;
    float* logits = (float*)tensor.data + tensor.compute_index(image, 0);
    u32 label = batch->get_sample(image).label;
    float label_logit = logits[label], max_logit = label_logit;
    // The rank is the number of classes that argmax prefers to the label.
    float label_rank = 0, sum = 0, loss = 0;
    float sample_weight = 1.f / batch->image_count;
    BLOCK_STRIDE_LOOP(i, class_count) {
        max_logit = logits[i] > max_logit ? logits[i] : max_logit;
        label_rank += i < label ? !(logits[i] < label_logit) : logits[i] > label_logit;
    }
    max_logit = block_max(max_logit), label_rank = block_sum(label_rank);
    if (is_hinge) {
        BLOCK_STRIDE_LOOP(i, class_count) {
            float violation = 1 + logits[i] - label_logit;
            float derivative = i != label && violation > 0 ? 1.f / class_count : 0;
            loss += derivative * violation, sum += derivative, logits[i] = derivative * sample_weight;
        }
        sum = block_sum(sum), loss = block_sum(loss);
        if (threadIdx.x == 0) logits[label] = -sum * sample_weight;
    } else {
        BLOCK_STRIDE_LOOP(i, class_count) sum += expf(logits[i] - max_logit);
        sum = block_sum(sum);
        BLOCK_STRIDE_LOOP(i, class_count) {
            float target = smoothing / class_count + (i == label ? 1 - smoothing : 0);
            loss += target * (max_logit - logits[i]);
            logits[i] = (expf(logits[i] - max_logit) / sum - target) * sample_weight;
        }
        loss = block_sum(loss) + logf(sum);
    }
    if (threadIdx.x == 0) sample_metrics[2 * image] = loss, sample_metrics[2 * image + 1] = label_rank == 0;
}

// Adds the total loss and the number of correct predictions to `accumulator`. Runs as one block.
KERNEL accumulate_loss(const Batch* batch, const float* sample_metrics, float* accumulator) {
    float loss = 0, correct_count = 0;
    BLOCK_STRIDE_LOOP(image, batch->image_count)
        loss += sample_metrics[2 * image], correct_count += sample_metrics[2 * image + 1];
    loss = block_sum(loss), correct_count = block_sum(correct_count);
    if (threadIdx.x == 0) accumulator[0] += loss, accumulator[1] += correct_count;
}
