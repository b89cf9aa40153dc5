//! cuBLAS: general matrix multiplication (GEMM).

use std::ptr::null_mut;

use cudarc::cublas::sys::{self, cublasComputeType_t::*, cublasOperation_t::*, cudaDataType_t::*};

use super::discovery::describe_unsupported_library;
use super::driver::Stream;
use super::{Address, GpuInfo, Result, call};

/// The workspace size. Each GEMM that may run concurrently with another needs a separate workspace.
pub const BLAS_WORKSPACE_BYTES: usize = 4 << 20;

/// The memory layout of a row-major matrix.
#[derive(Clone, Copy)]
pub struct MatrixLayout {
    /// The distance between consecutive rows, in values.
    pub row_stride: usize,
    /// Whether the element type is f32 instead of bf16.
    pub is_f32: bool,
    /// Whether the operand is the transpose of the stored matrix.
    pub is_transposed: bool,
}

impl MatrixLayout {
    pub fn f32(row_stride: usize) -> Self {
        Self { row_stride, is_f32: true, is_transposed: false }
    }

    pub fn transpose(self) -> Self {
        Self { is_transposed: true, ..self }
    }
}

/// The product C = A · B, accumulated in f32.
#[derive(Clone, Copy)]
pub struct Gemm {
    /// The sizes m, k and n, where A is m×k and B is k×n.
    pub dimensions: [usize; 3],
    /// The layouts of A, B and C.
    pub layouts: [MatrixLayout; 3],
    /// Whether the product is added to the previous contents of C.
    pub accumulate: bool,
    /// Whether f32 operands may be rounded to TF32.
    pub allow_tf32: bool,
}

impl Gemm {
    pub fn new(dimensions: [usize; 3], layouts: [MatrixLayout; 3]) -> Self {
        Self { dimensions, layouts, accumulate: false, allow_tf32: false }
    }
}

pub struct Cublas(sys::cublasHandle_t);

impl Cublas {
    pub(super) fn new(gpu: &GpuInfo, stream: &Stream) -> Result<Self> {
        let mut major = 0;
        // SAFETY: the library is loaded, and the call writes only `major`.
        unsafe { call!(cublasGetProperty(sys::libraryPropertyType::MAJOR_VERSION, &mut major)) }?;
        if major as u32 > gpu.max_cuda_major() {
            return Err(describe_unsupported_library(gpu, &format!("cuBLAS {major}")));
        }
        let mut cublas = Self(null_mut());
        // SAFETY: the library is loaded, and the stream outlives the handle.
        unsafe {
            call!(cublasCreate_v2(&mut cublas.0))?;
            call!(cublasSetStream_v2(cublas.0, stream.raw.cast()))?;
        }
        Ok(cublas)
    }

    /// Enqueues `gemm`. `addresses` point to A, B, C and the workspace.
    pub fn run_gemm(&self, gemm: &Gemm, addresses: [Address; 4]) -> Result<()> {
        let [m, k, n] = gemm.dimensions.map(|length| length as i32);
        let [a, b, c, workspace] = addresses;
        let [lda, ldb, ldc] = gemm.layouts.map(|layout| layout.row_stride as i32);
        let [a_type, b_type, c_type] =
            gemm.layouts.map(|layout| if layout.is_f32 { CUDA_R_32F } else { CUDA_R_16BF });
        let [a_op, b_op, _] =
            gemm.layouts.map(|layout| if layout.is_transposed { CUBLAS_OP_T } else { CUBLAS_OP_N });
        let compute_type =
            if gemm.allow_tf32 { CUBLAS_COMPUTE_32F_FAST_TF32 } else { CUBLAS_COMPUTE_32F };
        let (alpha, beta) = (1f32, f32::from(gemm.accumulate));
        let (alpha, beta) = ((&raw const alpha).cast(), (&raw const beta).cast());
        // SAFETY: the calls read no host memory except `alpha` and `beta`, before they return.
        unsafe {
            call!(cublasSetWorkspace_v2(self.0, workspace as _, BLAS_WORKSPACE_BYTES))?;
            // cuBLAS is column-major, so it computes Cᵀ = Bᵀ·Aᵀ.
            call!(cublasGemmEx(
                self.0,
                b_op,
                a_op,
                n,
                m,
                k,
                alpha,
                b as _,
                b_type,
                ldb,
                a as _,
                a_type,
                lda,
                beta,
                c as _,
                c_type,
                ldc,
                compute_type,
                sys::cublasGemmAlgo_t::CUBLAS_GEMM_DFALT
            ))
        }
    }
}

impl Drop for Cublas {
    fn drop(&mut self) {
        if !self.0.is_null() {
            // SAFETY: `self` owns the handle, which is not used again.
            unsafe { sys::cublasDestroy_v2(self.0) };
        }
    }
}
