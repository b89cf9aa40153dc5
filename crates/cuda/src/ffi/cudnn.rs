//! cuDNN: the three passes of a convolution, through its graph API.

use std::collections::HashMap;
use std::ptr::null_mut;

use cudarc::cudnn::sys::cudnnBackendAttributeName_t::{self as Name, *};
use cudarc::cudnn::sys::cudnnBackendAttributeType_t::*;
use cudarc::cudnn::sys::cudnnBackendDescriptorType_t::{self as Kind, *};
use cudarc::cudnn::sys::{self, cudnnBackendHeurMode_t::*, cudnnBackendNumericalNote_t::*};
use cudarc::cudnn::sys::{cudnnBackendBehaviorNote_t::*, cudnnDataType_t::*};
use flcnn_compute::DeviceError::Unavailable;

use super::descriptor::Descriptor;
use super::discovery::describe_unsupported_library;
use super::driver::Stream;
use super::{Address, GpuInfo, Result, call};

/// cuDNN 9.11, as `cudnnGetVersion` encodes it.
const FIRST_VERSION_REQUIRING_TURING: usize = 91_100;
/// The unique IDs of x, w and y.
const TENSOR_IDS: [i64; 3] = [1, 2, 3];
/// An engine that needs a larger workspace is selected only if no other engine qualifies.
const PREFERRED_MAX_WORKSPACE_BYTES: usize = 512 << 20;

/// The result that a pass of the convolution y = x ∗ w computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ConvPass {
    Forward,
    InputGradient,
    WeightGradient,
}

/// The dimensions of a convolution, which is grouped if w has fewer channels than x.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ConvGeometry {
    /// The NHWC shapes of x, w and y.
    pub tensor_shapes: [[usize; 4]; 3],
    pub stride: [usize; 2],
    /// The symmetric padding of each axis.
    pub padding: [usize; 2],
    /// Whether the element type is f32 instead of bf16.
    pub is_f32: bool,
}

pub struct Cudnn {
    /// The result of `cudnnGetVersion`.
    pub version: usize,
    handle: sys::cudnnHandle_t,
    plans: HashMap<(ConvGeometry, ConvPass), ExecutionPlan>,
}

struct ExecutionPlan {
    descriptor: Descriptor,
    workspace_bytes: usize,
    /// The descriptors that `descriptor` refers to, which must outlive it.
    _dependencies: Vec<Descriptor>,
}

impl Cudnn {
    pub(super) fn new(gpu: &GpuInfo, stream: &Stream) -> Result<Self> {
        // SAFETY: the library is loaded, and the stream outlives the handle.
        unsafe {
            let version = sys::cudnnGetVersion();
            if version < 90_000 {
                return Err(Unavailable(format!(
                    "cuDNN {} was found first, but version 9 is required",
                    version / 1000
                )));
            }
            if gpu.is_before_turing() && version >= FIRST_VERSION_REQUIRING_TURING {
                let library = format!("cuDNN {}.{}", version / 10_000, version / 100 % 100);
                return Err(describe_unsupported_library(gpu, &library));
            }
            let mut handle = null_mut();
            call!(cudnnCreate(&mut handle))?;
            let cudnn = Self { version, handle, plans: HashMap::new() };
            call!(cudnnSetStream(handle, stream.raw.cast())).map(|()| cudnn)
        }
    }

    /// Builds and caches the execution plan of `pass`, and returns its workspace size in bytes.
    pub fn prepare_convolution(&mut self, geometry: ConvGeometry, pass: ConvPass) -> Result<usize> {
        if !self.plans.contains_key(&(geometry, pass)) {
            let plan = self.select_plan(&geometry, pass)?;
            self.plans.insert((geometry, pass), plan);
        }
        Ok(self.plans[&(geometry, pass)].workspace_bytes)
    }

    /// Enqueues a prepared `pass`. `addresses` point to x, w, y and the workspace.
    pub fn run_convolution(
        &self,
        geometry: ConvGeometry,
        pass: ConvPass,
        addresses: [Address; 4],
    ) -> Result<()> {
        let variant_pack = Descriptor::new(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR)?
            .set_integers(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, &TENSOR_IDS)?
            .set(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, &addresses[..3])?
            .set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, &addresses[3..])?
            .finalize()?;
        let plan = &self.plans[&(geometry, pass)].descriptor;
        // SAFETY: all three handles are valid.
        unsafe { call!(cudnnBackendExecute(self.handle, plan.0, variant_pack.0)) }
    }

    /// Returns the plan of the first acceptable engine in cuDNN's heuristic order. Benchmarking the
    /// engines would make runs nondeterministic.
    fn select_plan(&self, geometry: &ConvGeometry, pass: ConvPass) -> Result<ExecutionPlan> {
        let mut descriptors = describe_operation(geometry, pass)?;
        let graph = Descriptor::new(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)?
            .set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, &[self.handle])?
            .set_child(CUDNN_ATTR_OPERATIONGRAPH_OPS, &descriptors[0])?
            .finalize()?;
        let modes = [CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK];
        let attempts =
            [true, false].into_iter().flat_map(|is_strict| modes.map(|mode| (mode, is_strict)));
        for (mode, is_strict) in attempts {
            // cuDNN returns an error if it has no engine, or if an engine does not support the
            // shape.
            for config in query_heuristics(&graph, mode).unwrap_or_default() {
                if !is_acceptable(&config, geometry.is_f32, is_strict).unwrap_or(false) {
                    continue;
                }
                let Ok((descriptor, workspace_bytes)) = self.build_plan(&config) else { continue };
                if !is_strict || workspace_bytes <= PREFERRED_MAX_WORKSPACE_BYTES {
                    descriptors.extend([graph, config]);
                    return Ok(ExecutionPlan {
                        descriptor,
                        workspace_bytes,
                        _dependencies: descriptors,
                    });
                }
            }
        }
        Err(Unavailable(format!("cuDNN has no engine for the {pass:?} of {geometry:?}")))
    }

    /// Returns the execution plan of `config`, and its workspace size in bytes.
    fn build_plan(&self, config: &Descriptor) -> Result<(Descriptor, usize)> {
        let plan = Descriptor::new(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR)?
            .set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, &[self.handle])?
            .set_child(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, config)?
            .finalize()?;
        let mut bytes = [0i64];
        plan.get(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, &mut bytes)?;
        Ok((plan, bytes[0] as usize))
    }
}

impl Drop for Cudnn {
    fn drop(&mut self) {
        self.plans.clear();
        // SAFETY: `self` owns the handle, which is not used again.
        unsafe { sys::cudnnDestroy(self.handle) };
    }
}

/// Returns engine configurations for `graph`, in order of predicted speed.
fn query_heuristics(
    graph: &Descriptor,
    mode: sys::cudnnBackendHeurMode_t,
) -> Result<Vec<Descriptor>> {
    Descriptor::new(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR)?
        .set_child(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph)?
        .set(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, &[mode])?
        .finalize()?
        .get_children(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, 64)
}

/// Whether the engine of `config` is deterministic, stays within the documented precision and, if
/// `is_strict`, needs no runtime compilation.
fn is_acceptable(config: &Descriptor, is_f32: bool, is_strict: bool) -> Result<bool> {
    let engines =
        config.get_children(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1)?;
    let Some(engine) = engines.first() else { return Ok(false) };
    let [mut numerical_notes, mut behavior_notes] = [[u32::MAX; 32]; 2];
    engine.get(
        CUDNN_ATTR_ENGINE_NUMERICAL_NOTE,
        CUDNN_TYPE_NUMERICAL_NOTE,
        &mut numerical_notes,
    )?;
    engine.get(CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, CUDNN_TYPE_BEHAVIOR_NOTE, &mut behavior_notes)?;
    let rejected_notes = [
        CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC,
        CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS,
        CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION,
        CUDNN_NUMERICAL_NOTE_FFT,
        CUDNN_NUMERICAL_NOTE_WINOGRAD,
    ];
    // Tensor cores would round f32 to TF32.
    let mut rejected_notes =
        rejected_notes.into_iter().chain(is_f32.then_some(CUDNN_NUMERICAL_NOTE_TENSOR_CORE));
    let needs_compilation =
        behavior_notes.contains(&(CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION as u32));
    Ok(!(is_strict && needs_compilation
        || rejected_notes.any(|note| numerical_notes.contains(&(note as u32)))))
}

/// Returns the operation descriptor of `pass`, followed by the descriptors that it refers to.
fn describe_operation(geometry: &ConvGeometry, pass: ConvPass) -> Result<Vec<Descriptor>> {
    let data_type = if geometry.is_f32 { CUDNN_DATA_FLOAT } else { CUDNN_DATA_BFLOAT16 };
    let describe_tensor = |index: usize| {
        let [n, h, w, c] = geometry.tensor_shapes[index].map(|size| size as i64);
        Descriptor::new(CUDNN_BACKEND_TENSOR_DESCRIPTOR)?
            .set(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, &[data_type])?
            .set_integers(CUDNN_ATTR_TENSOR_DIMENSIONS, &[n, c, h, w])?
            .set_integers(CUDNN_ATTR_TENSOR_STRIDES, &[h * w * c, 1, w * c, c])?
            .set_integers(CUDNN_ATTR_TENSOR_UNIQUE_ID, &[TENSOR_IDS[index]])?
            .set_integers(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, &[32])?
            .finalize()
    };
    let [stride, padding] = [geometry.stride, geometry.padding].map(|pair| pair.map(|n| n as i64));
    let mode = sys::cudnnConvolutionMode_t::CUDNN_CROSS_CORRELATION;
    let convolution = Descriptor::new(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR)?
        .set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, &[CUDNN_DATA_FLOAT])?
        .set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE, &[mode])?
        .set_integers(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, &[2])?
        .set_integers(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, &padding)?
        .set_integers(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, &padding)?
        .set_integers(CUDNN_ATTR_CONVOLUTION_DILATIONS, &[1, 1])?
        .set_integers(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, &stride)?
        .finalize()?;
    let (kind, [names @ .., alpha, beta]) = get_attribute_names(pass);
    let descriptors = [describe_tensor(0)?, describe_tensor(1)?, describe_tensor(2)?, convolution];
    let mut operation = Descriptor::new(kind)?;
    for (name, descriptor) in names.into_iter().zip(&descriptors) {
        operation = operation.set_child(name, descriptor)?;
    }
    operation = operation.set(alpha, CUDNN_TYPE_FLOAT, &[1f32])?;
    operation = operation.set(beta, CUDNN_TYPE_FLOAT, &[0f32])?;
    Ok([operation.finalize()?].into_iter().chain(descriptors).collect())
}

/// Returns the descriptor type of `pass`, and its attribute names for x, w, y, the convolution
/// descriptor, alpha and beta.
fn get_attribute_names(pass: ConvPass) -> (Kind, [Name; 6]) {
    match pass {
        ConvPass::Forward => (
            CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
            [
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA,
            ],
        ),
        ConvPass::InputGradient => (
            CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
            [
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA,
            ],
        ),
        ConvPass::WeightGradient => (
            CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
            [
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA,
            ],
        ),
    }
}
