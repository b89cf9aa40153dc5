// The mock of cuDNN's graph API, for single convolutions. Enum values are from cudnn_graph.h.
#include "mock.h"

enum Kind {
    CONVOLUTION = 1, ENGINE, CONFIG, HEURISTICS, PLAN,
    FORWARD = 10, BACKWARD_FILTER, BACKWARD_DATA, GRAPH = 15, VARIANT_PACK, TENSOR,
};
enum Type { HANDLE, DATA_TYPE, INT64 = 3, FLOAT, POINTER = 6, MODE, HEURISTIC, NUMERICAL = 11, DESCRIPTOR = 15, BEHAVIOR = 19 };
enum Name {
    COMPUTE_TYPE = 100, CONV_MODE, DILATIONS, FILTER_STRIDES, PADDING_AFTER, PADDING_BEFORE, SPATIAL_DIMS,
    HEURISTIC_MODE = 200, HEURISTIC_GRAPH, RESULTS, CONFIG_ENGINE = 300, PLAN_HANDLE = 400, PLAN_CONFIG, WORKSPACE_BYTES,
    GRAPH_HANDLE = 800, OPERATIONS, ALIGNMENT = 900, ELEMENT_TYPE, DIMS, TENSOR_STRIDES, ID = 906,
    IDS = 1000, POINTERS, WORKSPACE = 1003, NUMERICAL_NOTES = 1303, BEHAVIOR_NOTES = 1305,
};
enum { F32 = 0, BF16 = 9, NONDETERMINISTIC = 4, NOT_SUPPORTED = 3000, WORKSPACE_SIZE = 1000 };

// The attribute names of each convolution pass.
struct PassAttributes { int alpha, beta, convolution, w, x, y; };
static const std::map<int, PassAttributes> PASSES = {
    {FORWARD, {700, 701, 702, 703, 704, 705}},
    {BACKWARD_DATA, {706, 707, 708, 709, 710, 711}},
    {BACKWARD_FILTER, {712, 713, 714, 715, 716, 717}},
};

// Returns the exact set of attributes that a descriptor of `kind` requires, with their types.
static std::map<int, int> list_attributes(int kind) {
    if (PASSES.count(kind)) {
        PassAttributes names = PASSES.at(kind);
        return {{names.alpha, FLOAT}, {names.beta, FLOAT}, {names.convolution, DESCRIPTOR},
                {names.w, DESCRIPTOR}, {names.x, DESCRIPTOR}, {names.y, DESCRIPTOR}};
    }
    return std::map<int, std::map<int, int>>{
        {CONVOLUTION, {{COMPUTE_TYPE, DATA_TYPE}, {CONV_MODE, MODE}, {DILATIONS, INT64}, {FILTER_STRIDES, INT64},
                       {PADDING_AFTER, INT64}, {PADDING_BEFORE, INT64}, {SPATIAL_DIMS, INT64}}},
        {HEURISTICS, {{HEURISTIC_MODE, HEURISTIC}, {HEURISTIC_GRAPH, DESCRIPTOR}}},
        {PLAN, {{PLAN_HANDLE, HANDLE}, {PLAN_CONFIG, DESCRIPTOR}}},
        {GRAPH, {{GRAPH_HANDLE, HANDLE}, {OPERATIONS, DESCRIPTOR}}},
        {VARIANT_PACK, {{IDS, INT64}, {POINTERS, POINTER}, {WORKSPACE, POINTER}}},
        {TENSOR, {{ALIGNMENT, INT64}, {ELEMENT_TYPE, DATA_TYPE}, {DIMS, INT64}, {TENSOR_STRIDES, INT64}, {ID, INT64}}},
    }.at(kind);
}

// The heuristics return these engines in order. Only the last one is acceptable.
enum Engine { NONDETERMINISTIC_ENGINE, UNSUPPORTED_ENGINE, VALID_ENGINE, ENGINE_COUNT };

struct Descriptor {
    int kind, engine;
    bool is_finalized;
    std::map<int, std::vector<int64_t>> values;

    int64_t get(int name, size_t index = 0) const { return values.at(name).at(index); }
    const Descriptor& get_child(int name) const { return *(Descriptor*)get(name); }
    size_t count_values() const { return get(DIMS, 0) * get(TENSOR_STRIDES, 0); }
};

static void validate_operation(const Descriptor& operation) {
    PassAttributes names = PASSES.at(operation.kind);
    auto &x = operation.get_child(names.x), &w = operation.get_child(names.w), &y = operation.get_child(names.y);
    auto& convolution = operation.get_child(names.convolution);
    REQUIRE(operation.get(names.alpha) == 0x3f800000 && operation.get(names.beta) == 0);
    REQUIRE(convolution.get(SPATIAL_DIMS) == 2 && convolution.get(CONV_MODE) == 1 && convolution.get(COMPUTE_TYPE) == F32);
    for (auto tensor : {&x, &w, &y}) {
        auto dims = tensor->values.at(DIMS);
        std::vector<int64_t> channels_last = {dims[1] * dims[2] * dims[3], 1, dims[1] * dims[3], dims[1]};
        REQUIRE(dims.size() == 4 && tensor->values.at(TENSOR_STRIDES) == channels_last);
        REQUIRE(tensor->get(ELEMENT_TYPE) == x.get(ELEMENT_TYPE) && (x.get(ELEMENT_TYPE) == F32 || x.get(ELEMENT_TYPE) == BF16));
    }
    REQUIRE(x.get(DIMS, 0) == y.get(DIMS, 0) && w.get(DIMS, 0) == y.get(DIMS, 1));
    REQUIRE(x.get(DIMS, 1) % w.get(DIMS, 1) == 0 && y.get(DIMS, 1) % (x.get(DIMS, 1) / w.get(DIMS, 1)) == 0);
    for (int axis : {0, 1}) {
        int64_t padding = convolution.get(PADDING_BEFORE, axis);
        int64_t max_start = x.get(DIMS, 2 + axis) + 2 * padding - w.get(DIMS, 2 + axis);
        REQUIRE(convolution.get(PADDING_AFTER, axis) == padding && convolution.get(DILATIONS, axis) == 1);
        REQUIRE(max_start >= 0 && y.get(DIMS, 2 + axis) == max_start / convolution.get(FILTER_STRIDES, axis) + 1);
    }
}

static void run_convolution(const Descriptor& operation, std::map<int64_t, void*> pointers) {
    PassAttributes names = PASSES.at(operation.kind);
    auto& convolution = operation.get_child(names.convolution);
    const Descriptor* tensors[] = {&operation.get_child(names.x), &operation.get_child(names.w), &operation.get_child(names.y)};
    std::vector<DeviceArray> arrays;
    std::vector<std::vector<float>> values;
    for (auto tensor : tensors) {
        arrays.push_back({pointers.at(tensor->get(ID)), tensor->get(ELEMENT_TYPE) == F32});
        REQUIRE(size_t(arrays.back().data) % tensor->get(ALIGNMENT) == 0);
        values.push_back(arrays.back().read(tensor->count_values()));
    }
    auto &x = tensors[0]->values.at(DIMS), &w = tensors[1]->values.at(DIMS), &y = tensors[2]->values.at(DIMS);
    auto &stride = convolution.values.at(FILTER_STRIDES), &padding = convolution.values.at(PADDING_BEFORE);
    // The indices in `tensors` of the result and of the two operands.
    int result = operation.kind == BACKWARD_DATA ? 0 : operation.kind == BACKWARD_FILTER ? 1 : 2;
    int lhs = (result + 1) % 3, rhs = (result + 2) % 3;
    std::vector<double> sums(values[result].size());
    for (int64_t pixel = 0; pixel < y[0] * y[2] * y[3]; pixel++)
        for (int64_t tap = 0; tap < w[2] * w[3]; tap++) {
            int64_t row = pixel / y[3] % y[2] * stride[0] + tap / w[3] - padding[0];
            int64_t column = pixel % y[3] * stride[1] + tap % w[3] - padding[1];
            if (row < 0 || row >= x[2] || column < 0 || column >= x[3]) continue;
            int64_t input_offset = ((pixel / y[3] / y[2] * x[2] + row) * x[3] + column) * x[1];
            int64_t outputs_per_group = y[1] * w[1] / x[1];
            for (int64_t output_channel = 0; output_channel < y[1]; output_channel++) {
                int64_t indices[] = {input_offset + output_channel / outputs_per_group * w[1],
                                     (output_channel * w[2] * w[3] + tap) * w[1], pixel * y[1] + output_channel};
                for (int64_t c = 0; c < w[1]; c++, indices[0]++, indices[1]++)
                    sums[indices[result]] += double(values[lhs][indices[lhs]]) * values[rhs][indices[rhs]];
            }
        }
    double relative_error = read_setting("MOCK_CONVOLUTION_ERROR", 0);
    for (size_t index = 0; index < sums.size(); index++) arrays[result].write(index, sums[index] * (1 + relative_error));
}

extern "C" size_t cudnnGetVersion() { return read_setting("MOCK_CUDNN_VERSION", 91900); }
API cudnnCreate(void*** handle) { return *handle = new void*(), 0; }
API cudnnDestroy(void** handle) { return delete handle, 0; }
API cudnnSetStream(void** handle, void* stream) { return *handle = stream, 0; }
API cudnnBackendCreateDescriptor(int kind, Descriptor** descriptor) { return *descriptor = new Descriptor{kind}, 0; }
API cudnnBackendDestroyDescriptor(Descriptor* descriptor) { return delete descriptor, 0; }

API cudnnBackendSetAttribute(Descriptor* descriptor, int name, int type, int64_t count, const void* values) {
    REQUIRE(!descriptor->is_finalized && list_attributes(descriptor->kind).at(name) == type);
    bool is_64_bit = type == HANDLE || type == INT64 || type == POINTER || type == DESCRIPTOR;
    for (int64_t index = 0; index < count; index++)
        descriptor->values[name].push_back(is_64_bit ? ((int64_t*)values)[index] : ((int32_t*)values)[index]);
    REQUIRE(type != DESCRIPTOR || descriptor->get_child(name).is_finalized);
    return 0;
}

API cudnnBackendFinalize(Descriptor* descriptor) {
    REQUIRE(!descriptor->is_finalized && descriptor->values.size() == list_attributes(descriptor->kind).size());
    if (PASSES.count(descriptor->kind)) validate_operation(*descriptor);
    if (descriptor->kind == PLAN && descriptor->get_child(PLAN_CONFIG).engine == UNSUPPORTED_ENGINE) return NOT_SUPPORTED;
    return descriptor->is_finalized = true, 0;
}

API cudnnBackendGetAttribute(Descriptor* descriptor, int name, int type, int64_t capacity, int64_t* count, void* values) {
    auto matches = [&](int kind, int expected_name, int expected_type) { return descriptor->kind == kind && name == expected_name && type == expected_type; };
    auto children = (Descriptor**)values;
    REQUIRE(descriptor->is_finalized && capacity >= 1);
    if (matches(HEURISTICS, RESULTS, DESCRIPTOR)) {
        for (*count = 0; *count < ENGINE_COUNT && *count < capacity; ++*count) {
            REQUIRE(children[*count]->kind == CONFIG);
            *children[*count] = {CONFIG, int(*count), true, descriptor->values};
        }
    } else if (matches(CONFIG, CONFIG_ENGINE, DESCRIPTOR)) {
        REQUIRE(children[0]->kind == ENGINE);
        *count = 1, *children[0] = {ENGINE, descriptor->engine, true};
    } else if (matches(ENGINE, NUMERICAL_NOTES, NUMERICAL)) {
        if ((*count = descriptor->engine == NONDETERMINISTIC_ENGINE)) *(int*)values = NONDETERMINISTIC;
    } else if (matches(PLAN, WORKSPACE_BYTES, INT64)) {
        *count = 1, *(int64_t*)values = WORKSPACE_SIZE;
    } else {
        REQUIRE(matches(ENGINE, BEHAVIOR_NOTES, BEHAVIOR));
        *count = 0;
    }
    return 0;
}

API cudnnBackendExecute(void** handle, Descriptor* plan, Descriptor* pack) {
    REQUIRE(plan->kind == PLAN && plan->is_finalized && pack->kind == VARIANT_PACK && pack->is_finalized);
    REQUIRE(plan->get_child(PLAN_CONFIG).engine == VALID_ENGINE && is_allocated((void*)pack->get(WORKSPACE), WORKSPACE_SIZE));
    std::map<int64_t, void*> pointers;
    for (size_t index = 0; index < 3; index++) pointers[pack->get(IDS, index)] = (void*)pack->get(POINTERS, index);
    enqueue(*handle, [=, workspace = (void*)pack->get(WORKSPACE)] {
        memset(workspace, 0xff, WORKSPACE_SIZE);
        run_convolution(plan->get_child(PLAN_CONFIG).get_child(HEURISTIC_GRAPH).get_child(OPERATIONS), pointers);
    });
    return 0;
}
