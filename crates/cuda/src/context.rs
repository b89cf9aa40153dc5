//! The state that all programs on one GPU share: the precision, the allocator and the image cache.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use flcnn_compute::{Pixels, Precision};

use crate::ffi::{DeviceMemory, Gpu, Result};

const KERNEL_SOURCES: [&str; 5] = [
    include_str!("../kernels/activations.cu"),
    include_str!("../kernels/layers.cu"),
    include_str!("../kernels/batch_norm.cu"),
    include_str!("../kernels/loss.cu"),
    include_str!("../kernels/weights.cu"),
];

/// The first compute capability with bf16 arithmetic.
const AMPERE_CAPABILITY: u32 = 80;

type WeakPixels = Weak<dyn AsRef<[u8]> + Send + Sync>;

pub struct Context {
    pub gpu: Arc<Gpu>,
    /// Whether all values are f32, instead of bf16 where the precision allows.
    pub is_f32: bool,
    /// GPU copies of host images. A copy stays cached for as long as the host images exist.
    image_cache: Mutex<Vec<(WeakPixels, Arc<DeviceMemory>)>>,
}

impl Context {
    pub fn open(local_rank: usize, precision: Precision) -> Result<Arc<Self>> {
        let gpu = Gpu::open(local_rank, &KERNEL_SOURCES.concat())?;
        let is_f32 = precision == Precision::F32 || gpu.info.compute_capability < AMPERE_CAPABILITY;
        Ok(Arc::new(Self { gpu, is_f32, image_cache: Mutex::default() }))
    }

    /// Allocates `bytes`. If that fails, evicts the cached images that no runner uses, and retries.
    pub fn allocate(&self, bytes: usize) -> Result<DeviceMemory> {
        DeviceMemory::new(&self.gpu, bytes).or_else(|_| {
            let mut cache = self.image_cache.lock().unwrap_or_else(PoisonError::into_inner);
            cache.retain(|(_, copy)| Arc::strong_count(copy) > 1);
            DeviceMemory::new(&self.gpu, bytes)
        })
    }

    /// Returns the GPU copy of `pixels`, or `None` if a new copy would exceed half of the free
    /// memory.
    pub fn cache_images(&self, pixels: &Pixels) -> Result<Option<Arc<DeviceMemory>>> {
        let mut cache = self.image_cache.lock().unwrap_or_else(PoisonError::into_inner);
        cache.retain(|(key, _)| key.strong_count() > 0);
        let key = Arc::downgrade(pixels);
        if let Some((_, copy)) = cache.iter().find(|(other, _)| other.ptr_eq(&key)) {
            return Ok(Some(copy.clone()));
        }
        let bytes = (**pixels).as_ref();
        if bytes.len() > self.gpu.query_free_bytes()? / 2 {
            return Ok(None);
        }
        let copy = Arc::new(DeviceMemory::new(&self.gpu, bytes.len())?);
        self.gpu.lock()?.stream.upload(copy.address, bytes)?;
        cache.push((key, copy.clone()));
        Ok(Some(copy))
    }
}
