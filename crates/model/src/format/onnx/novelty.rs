//! Converts a novelty detector to ONNX operators.

use super::messages::{Attribute, GraphProto, TensorProto};
use crate::novelty::{FeatureGaussian, NORM_EPSILON};

impl GraphProto {
    /// Adds the score of the maps named `inputs` under their `groups`, with one value for each image.
    pub fn add_novelty_score(&mut self, groups: &[FeatureGaussian], inputs: &[String]) {
        let distances = Vec::from_iter(
            groups.iter().zip(inputs).map(|(group, input)| self.add_distance(group, input)),
        );
        let score = self.add_sum(&Vec::from_iter(distances.iter().map(String::as_str)));
        self.add_op_with_constants("Squeeze", &score, [TensorProto::from_indices(&[1])], vec![]);
    }

    fn add_distance(&mut self, group: &FeatureGaussian, input: &str) -> String {
        let size = group.mean.len();
        let pooled = self.add_op("GlobalAveragePool", &[input], vec![]);
        let values = self.add_op("Flatten", &[&pooled], vec![]);
        let squared_norm = self.add_squared_norm(&values);
        let norm = self.add_sqrt(&squared_norm, NORM_EPSILON);
        let normalized = self.add_op("Div", &[&values, &norm], vec![]);
        let mean = TensorProto::from_f32(&[size], group.mean.iter().copied());
        let centered = self.add_op_with_constants("Sub", &normalized, [mean], vec![]);
        let axes = TensorProto::from_f32(&[size, group.rank()], group.axes.iter().copied());
        let projection = self.add_op_with_constants("MatMul", &centered, [axes], vec![]);
        let [total, explained] = [centered, projection].map(|name| self.add_squared_norm(&name));
        let residual = self.add_op("Sub", &[&total, &explained], vec![]);
        let rectified = self.add_op("Relu", &[&residual], vec![]);
        self.add_scalar_op("Mul", &rectified, group.weight)
    }

    fn add_squared_norm(&mut self, rows: &str) -> String {
        self.add_op("ReduceSumSquare", &[rows], vec![Attribute::ints("axes", &[1])])
    }
}
