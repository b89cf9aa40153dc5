//! CUDA graphs: work that is captured once, and then replayed with one call.

use std::ptr::{null, null_mut};
use std::sync::Arc;

use cudarc::driver::sys::{
    self, CUstreamCaptureMode::*, CUstreamUpdateCaptureDependencies_flags::*,
};

use super::{Gpu, Queue, Result, call};

pub struct Graph {
    gpu: Arc<Gpu>,
    raw: sys::CUgraphExec,
}

// SAFETY: the handle is used only under `Gpu::lock`.
unsafe impl Send for Graph {}

impl Graph {
    /// Captures the work of `enqueue_task` for each index of `dependencies`, which lists the
    /// earlier tasks that each task must wait for. Independent tasks may run concurrently, which
    /// small kernels need in order to saturate a GPU.
    pub fn record(
        gpu: &Arc<Gpu>,
        dependencies: &[Vec<usize>],
        mut enqueue_task: impl FnMut(&mut Queue, usize) -> Result<()>,
    ) -> Result<Self> {
        let mut queue = gpu.lock()?;
        let mut graph = null_mut();
        let mut raw = null_mut();
        let stream = queue.stream.raw;
        let mut final_nodes = Vec::<Vec<sys::CUgraphNode>>::new();
        // SAFETY: the lock excludes other work from the stream. The driver reads `nodes` only
        // during the call, and the driver's node list is copied before the next call.
        unsafe {
            // The libraries load their kernels on first use, which stricter modes forbid.
            call!(cuStreamBeginCapture_v2(stream, CU_STREAM_CAPTURE_MODE_RELAXED))?;
            let captured = dependencies.iter().enumerate().try_for_each(|(index, parents)| {
                let mut nodes = Vec::from_iter(
                    parents.iter().flat_map(|&parent| &final_nodes[parent]).copied(),
                );
                let count = nodes.len();
                let flags = CU_STREAM_SET_CAPTURE_DEPENDENCIES as u32;
                let nodes = if count == 0 { null_mut() } else { nodes.as_mut_ptr() };
                call!(cuStreamUpdateCaptureDependencies_v2(stream, nodes, null(), count, flags))?;
                enqueue_task(&mut queue, index)?;
                let mut status = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
                let (mut last_nodes, mut edges, mut count) = (null(), null(), 0);
                call!(cuStreamGetCaptureInfo_v3(
                    stream,
                    &mut status,
                    null_mut(),
                    null_mut(),
                    &mut last_nodes,
                    &mut edges,
                    &mut count
                ))?;
                final_nodes.push((0..count).map(|offset| *last_nodes.add(offset)).collect());
                Ok(())
            });
            let ended = captured.and(call!(cuStreamEndCapture(stream, &mut graph)));
            let instantiated =
                ended.and_then(|()| call!(cuGraphInstantiateWithFlags(&mut raw, graph, 0)));
            if !graph.is_null() {
                sys::cuGraphDestroy(graph);
            }
            instantiated.map(|()| Self { gpu: gpu.clone(), raw })
        }
    }

    pub fn replay(&self, queue: &Queue) -> Result<()> {
        // SAFETY: both handles are valid.
        unsafe { call!(cuGraphLaunch(self.raw, queue.stream.raw)) }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        if let Ok(_queue) = self.gpu.lock() {
            // SAFETY: `self` owns the handle. The driver defers freeing a running graph.
            unsafe { sys::cuGraphExecDestroy(self.raw) };
        }
    }
}
