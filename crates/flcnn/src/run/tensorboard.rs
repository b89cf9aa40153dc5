//! Writes scalars for TensorBoard: TFRecords of the messages in its `event.proto` and
//! `summary.proto`.
//!
//! The file is append-only, so that TensorBoard can tail it. Checksums let it detect a partial
//! record.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;
use std::time::UNIX_EPOCH;

use prost::Message;

#[derive(Message)]
struct Event {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(int64, tag = "2")]
    step: i64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    value: Vec<Value>,
}

#[derive(Message)]
struct Value {
    #[prost(string, tag = "1")]
    tag: String,
    #[prost(float, optional, tag = "2")]
    simple_value: Option<f32>,
}

pub struct EventWriter(File);

impl EventWriter {
    /// Creates the event file in `directory`, replacing an existing one.
    pub fn create(directory: &Path) -> io::Result<Self> {
        fs::create_dir_all(directory)?;
        let mut writer = Self(File::create(directory.join("events.out.tfevents.0.flcnn"))?);
        writer.write_event(Event {
            file_version: Some("brain.Event:2".into()),
            ..Event::default()
        })?;
        Ok(writer)
    }

    /// Writes one event with the `scalars` that have a value.
    pub fn write_scalars(
        &mut self,
        step: usize,
        scalars: &[(&str, Option<f32>)],
    ) -> io::Result<()> {
        let present = scalars.iter().filter(|(_, value)| value.is_some());
        let value =
            present.map(|&(tag, simple_value)| Value { tag: tag.into(), simple_value }).collect();
        self.write_event(Event {
            step: step as i64,
            summary: Some(Summary { value }),
            ..Event::default()
        })
    }

    fn write_event(&mut self, event: Event) -> io::Result<()> {
        let wall_time = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
        let message = Event { wall_time, ..event }.encode_to_vec();
        let length = (message.len() as u64).to_le_bytes();
        let compute_masked_crc =
            |bytes| crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xA282_EAD8).to_le_bytes();
        self.0.write_all(
            &[&length, &compute_masked_crc(&length)[..], &message, &compute_masked_crc(&message)]
                .concat(),
        )
    }
}
