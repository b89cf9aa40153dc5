//! A loaded program: one arena, and CUDA graphs that are replayed for each batch. There is one
//! graph for each segment between host synchronizations.

use std::ops::Range;
use std::sync::Arc;

use flcnn_compute::*;
use half::bf16;

use crate::context::Context;
use crate::ffi::{Address, DeviceMemory, Graph, Result};
use crate::planner::{
    ActivationStorage, BATCH_WORDS, BufferId, LaunchPlan, SAMPLE_WORDS, compute_dependencies,
    pad_channel_count,
};

pub struct CudaRunner {
    context: Arc<Context>,
    /// The graph of each segment, or `None` for a segment without tasks.
    graphs: Vec<Option<Graph>>,
    next_segment_index: usize,
    arena: DeviceMemory,
    layout: ArenaLayout,
    activations: Vec<ActivationStorage>,
    batch_buffer: BufferId,
    batch_size: usize,
    /// The size of one image, or 0 if the program loads no images.
    image_bytes: usize,
    pixels: Pixels,
    /// The GPU copy of all `pixels`, if there is one.
    resident_pixels: Option<Arc<DeviceMemory>>,
    /// Receives the images of each batch if `resident_pixels` is `None`.
    staging_buffer: DeviceMemory,
}

impl CudaRunner {
    pub fn new(context: &Arc<Context>, program: Program) -> Result<Self> {
        let gpu = &context.gpu;
        let plan = LaunchPlan::new(&program, gpu, context.is_f32)?;
        let layout = plan.plan_arena(gpu.query_free_bytes()? / 8);
        let arena = context.allocate(layout.total_bytes())?;
        let get_address = |BufferId(index)| arena.address + layout.ranges[index].start as Address;
        {
            let mut queue = gpu.lock()?;
            queue.stream.fill_zeros(arena.address, layout.total_bytes())?;
            for (index, BufferInit { values, .. }) in program.persistent_buffers.iter().enumerate()
            {
                if values.iter().any(|value| value.to_bits() != 0) {
                    queue.stream.upload(get_address(BufferId(index)), values)?;
                }
            }
            plan.setup_tasks.iter().try_for_each(|task| task.enqueue(&mut queue, get_address))?;
        }
        let record_segment = |segment: &Range<usize>| {
            let tasks = &plan.tasks[segment.clone()];
            let enqueue = |queue: &mut _, index: usize| tasks[index].enqueue(queue, get_address);
            let record = || Graph::record(gpu, &compute_dependencies(tasks, &layout), enqueue);
            (!tasks.is_empty()).then(record).transpose()
        };
        let image_bytes = program.ops.iter().find_map(|op| match op {
            Op::LoadImages { output, .. } => Some(output.shape.value_count()),
            _ => None,
        });
        let image_bytes = image_bytes.unwrap_or(0);
        Ok(Self {
            context: context.clone(),
            graphs: plan.segments.iter().map(record_segment).collect::<Result<_>>()?,
            next_segment_index: 0,
            arena,
            layout,
            activations: plan.activations,
            batch_buffer: plan.batch_buffer,
            batch_size: program.batch_size,
            image_bytes,
            pixels: Arc::new([]),
            resident_pixels: None,
            staging_buffer: context.allocate(program.batch_size * image_bytes)?,
        })
    }

    fn get_address(&self, BufferId(index): BufferId) -> Address {
        self.arena.address + self.layout.ranges[index].start as Address
    }

    fn download<T: bytemuck::Pod>(&self, buffer: BufferId, len: usize) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); len];
        self.context.gpu.lock()?.stream.download(self.get_address(buffer), &mut values)?;
        Ok(values)
    }

    fn upload<T: bytemuck::Pod>(&self, buffer: BufferId, values: &[T]) -> Result<()> {
        assert!(size_of_val(values) <= self.layout.ranges[buffer.0].len());
        self.context.gpu.lock()?.stream.upload(self.get_address(buffer), values)
    }
}

impl Runner for CudaRunner {
    fn set_images(&mut self, pixels: Pixels) -> Result<()> {
        if !Arc::ptr_eq(&pixels, &self.pixels) {
            self.pixels = pixels;
            self.resident_pixels = None;
            // For at most one batch of images, the staging buffer is faster than a new allocation.
            if (*self.pixels).as_ref().len() > self.batch_size * self.image_bytes {
                self.resident_pixels = self.context.cache_images(&self.pixels)?;
            }
        }
        Ok(())
    }

    /// Uploads the `Batch` and `Sample` structs of `activations.cu`, and replays the first graph.
    fn run(&mut self, samples: &[Sample], step: Step) -> Result<()> {
        assert!((1..=self.batch_size).contains(&samples.len()));
        let pixels_address =
            self.resident_pixels.as_deref().unwrap_or(&self.staging_buffer).address;
        let mut words = Vec::with_capacity(BATCH_WORDS + samples.len() * SAMPLE_WORDS);
        words.extend(bytemuck::cast::<_, [u32; 2]>(pixels_address));
        words.extend([
            samples.len() as u32,
            step.update_count,
            step.learning_rate_factor.to_bits(),
            0,
        ]);
        let mut staged_pixels = Vec::new();
        for (sample_index, sample) in (0..).zip(samples) {
            let Sample { mut image_index, label, shift, flip, cutout, dropout_seed } = *sample;
            let offset = image_index as usize * self.image_bytes;
            // Slicing also checks the bounds of `image_index` for resident images.
            let image = &(*self.pixels).as_ref()[offset..][..self.image_bytes];
            if self.resident_pixels.is_none() {
                staged_pixels.extend_from_slice(image);
                image_index = sample_index;
            }
            words.extend([image_index, label, shift[0] as u32, shift[1] as u32, flip.into()]);
            words.extend(cutout.into_iter().flatten().map(u32::from).chain([dropout_seed]));
        }
        let queue = self.context.gpu.lock()?;
        if !staged_pixels.is_empty() {
            queue.stream.upload(pixels_address, &staged_pixels)?;
        }
        queue.stream.upload(self.get_address(self.batch_buffer), &words)?;
        drop(queue);
        self.next_segment_index = 0;
        self.resume()
    }

    fn resume(&mut self) -> Result<()> {
        self.next_segment_index += 1;
        let Some(graph) = &self.graphs[self.next_segment_index - 1] else { return Ok(()) };
        graph.replay(&*self.context.gpu.lock()?)
    }

    fn read(&mut self, buffer: PersistentBuffer) -> Result<Vec<f32>> {
        self.download(buffer.into(), buffer.len)
    }

    fn write(&mut self, buffer: PersistentBuffer, values: &[f32]) -> Result<()> {
        self.upload(buffer.into(), values)
    }

    fn read_activations(
        &mut self,
        buffer: ActivationBuffer,
        image_count: usize,
    ) -> Result<Vec<f32>> {
        let ActivationStorage { id, is_f32 } = self.activations[buffer.index];
        let channel_count = buffer.shape.channels;
        let padded_count = pad_channel_count(buffer.shape);
        let len = image_count * buffer.shape.pixel_count() * padded_count;
        let values = match is_f32 {
            true => self.download(id, len)?,
            false => self.download(id, len)?.into_iter().map(bf16::to_f32).collect(),
        };
        if padded_count == channel_count {
            return Ok(values);
        }
        Ok(values.chunks(padded_count).flat_map(|pixel| &pixel[..channel_count]).copied().collect())
    }

    fn write_activations(&mut self, buffer: ActivationBuffer, values: &[f32]) -> Result<()> {
        let ActivationStorage { id, is_f32 } = self.activations[buffer.index];
        let padded = values.chunks(buffer.shape.channels).flat_map(|pixel| {
            pixel
                .iter()
                .copied()
                .chain(std::iter::repeat(0.0))
                .take(pad_channel_count(buffer.shape))
        });
        match is_f32 {
            true => self.upload(id, &Vec::from_iter(padded)),
            false => self.upload(id, &Vec::from_iter(padded.map(bf16::from_f32))),
        }
    }
}
