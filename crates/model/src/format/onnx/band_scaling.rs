//! Converts a model's [`BandScaling`] to ONNX operators.

use flcnn_image::{BandScaling, DETAIL_WINDOW_SIZE};

use super::messages::{Attribute, GraphProto, TensorProto};

impl GraphProto {
    /// Adds the conversion of `input`, which is in the data's units, to the network's channels.
    pub fn add_band_scaling(&mut self, input: &str, scaling: &BandScaling) -> String {
        let (lows, spans): (Vec<_>, Vec<_>) =
            scaling.limits.iter().map(|[low, high]| (*low, high - low)).unzip();
        let shifted = self.add_channel_op("Sub", input, &lows);
        let scaled = self.add_channel_op("Div", &shifted, &spans);
        let is_missing = self.add_op("IsNaN", &[&scaled], vec![]);
        let zero = self.add_constant(TensorProto::from_f32(&[], [0.0]));
        let finite = self.add_op("Where", &[&is_missing, &zero, &scaled], vec![]);
        let mut channels = self.add_unit_clip(&finite);
        if !scaling.detail_gains.is_empty() {
            channels = self.add_detail_channels(&channels, &scaling.detail_gains);
        }
        // The network was trained on 8-bit levels.
        let levels = self.add_scalar_op("Mul", &channels, 255.0);
        let rounded = self.add_op("Round", &[&levels], vec![]);
        self.add_scalar_op("Div", &rounded, 255.0)
    }

    /// Adds `bands`, with its detail channel after each band.
    fn add_detail_channels(&mut self, bands: &str, gains: &[f32]) -> String {
        let window = vec![
            Attribute::ints("kernel_shape", &[DETAIL_WINDOW_SIZE; 2]),
            Attribute::ints("pads", &[DETAIL_WINDOW_SIZE / 2; 4]),
        ];
        let means = self.add_op("AveragePool", &[bands], window);
        let differences = self.add_op("Sub", &[bands, &means], vec![]);
        let amplified = self.add_channel_op("Mul", &differences, gains);
        let centered = self.add_scalar_op("Add", &amplified, 0.5);
        let details = self.add_unit_clip(&centered);
        let channel_axis = || vec![Attribute::int("axis", 1)];
        let stacked = self.add_op("Concat", &[bands, &details], channel_axis());
        let order = Vec::from_iter((0..gains.len()).flat_map(|band| [band, gains.len() + band]));
        self.add_op_with_constants(
            "Gather",
            &stacked,
            [TensorProto::from_indices(&order)],
            channel_axis(),
        )
    }

    fn add_unit_clip(&mut self, input: &str) -> String {
        let bounds = [0.0, 1.0].map(|bound| TensorProto::from_f32(&[], [bound]));
        self.add_op_with_constants("Clip", input, bounds, vec![])
    }
}
