// The mock of cuBLAS. Matrices are column-major.
#include "mock.h"

struct BlasHandle { void *stream, *workspace; size_t bytes; };
enum { F32 = 0, BF16 = 14, COMPUTE_F32 = 68, COMPUTE_TF32 = 77 };

API cublasGetProperty(int property, int* value) { REQUIRE(property == 0); return *value = read_setting("MOCK_CUBLAS_MAJOR", 13), 0; }
API cublasCreate_v2(BlasHandle** handle) { return *handle = new BlasHandle(), 0; }
API cublasDestroy_v2(BlasHandle* handle) { return delete handle, 0; }
API cublasSetStream_v2(BlasHandle* handle, void* stream) { return *handle = {stream}, 0; }

API cublasSetWorkspace_v2(BlasHandle* handle, void* workspace, size_t bytes) {
    REQUIRE(is_allocated(workspace, bytes) && size_t(workspace) % 256 == 0);
    return handle->workspace = workspace, handle->bytes = bytes, 0;
}

API cublasGemmEx(BlasHandle* handle, int trans_a, int trans_b, int m, int n, int k,
                 const float* alpha, void* a, int a_type, int lda, void* b, int b_type, int ldb,
                 const float* beta, void* c, int c_type, int ldc, int compute_type, int) {
    REQUIRE(m > 0 && n > 0 && k > 0 && lda >= (trans_a ? k : m) && ldb >= (trans_b ? n : k) && ldc >= m);
    REQUIRE(a_type == b_type && (a_type == F32 || a_type == BF16) && (c_type == F32 || c_type == a_type));
    REQUIRE(compute_type == COMPUTE_F32 || (compute_type == COMPUTE_TF32 && a_type == F32));
    REQUIRE(c != a && c != b && handle->workspace);
    enqueue(handle->stream, [=, alpha = *alpha, beta = *beta, workspace = handle->workspace] {
        auto compute_len = [](size_t row_count, size_t column_count, size_t ld) { return (column_count - 1) * ld + row_count; };
        DeviceArray result{c, c_type == F32};
        auto lhs = DeviceArray{a, a_type == F32}.read(trans_a ? compute_len(k, m, lda) : compute_len(m, k, lda));
        auto rhs = DeviceArray{b, b_type == F32}.read(trans_b ? compute_len(n, k, ldb) : compute_len(k, n, ldb));
        auto previous = result.read(compute_len(m, n, ldc));
        memset(workspace, 0xff, 4096);
        for (size_t j = 0; j < size_t(n); j++) {
            std::vector<double> sums(m);
            for (size_t l = 0; l < size_t(k); l++) {
                double rhs_value = rhs[trans_b ? j + l * ldb : l + j * ldb];
                for (size_t i = 0; i < size_t(m); i++) sums[i] += rhs_value * lhs[trans_a ? l + i * lda : i + l * lda];
            }
            for (int i = 0; i < m; i++) result.write(i + j * ldc, alpha * sums[i] + (beta ? beta * previous[i + j * ldc] : 0));
        }
    });
    return 0;
}
