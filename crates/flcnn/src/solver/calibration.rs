//! Calibrates the probabilities of a fitted model by temperature scaling, and scores the model.

use flcnn_compute::Device;
use flcnn_data::Dataset;
use flcnn_model::Model;
use flcnn_ridge::fit_inverse_temperature;
use flcnn_runtime::Result;

use crate::features::FeatureSource;
use crate::metrics::{LabeledPrediction, SplitPredictions};

/// The number of training images whose logits are checked to be finite.
const DIVERGENCE_CHECK_IMAGES: usize = 16;
/// This many logits suffice to fit a single temperature.
pub const MAX_CALIBRATION_LOGITS: usize = 1 << 20;
/// With fewer validation images, a single misclassification would determine the temperature.
pub const MIN_CALIBRATION_IMAGES: usize = 30;

/// Sets the weight of each head to the inverse temperature that fits the validation images, or to
/// `inverse_temperature` if there are too few. Returns the validation and test predictions.
pub fn calibrate_and_score(
    model: &mut Model,
    mut inverse_temperature: f64,
    data: &Dataset,
    device: &dyn Device,
) -> Result<SplitPredictions> {
    model.heads_mut().iter_mut().for_each(|head| head.weight = 1.0);
    let mut source = FeatureSource::for_logits(model, device)?;
    // No loss is computed after the last step, so only the logits show whether that step diverged.
    source.predict(&data.train.take(DIVERGENCE_CHECK_IMAGES))?;

    // The other images are scored after the temperature is known, so that their logits are not stored.
    let stride = (data.val.len() * data.classes.len()).div_ceil(MAX_CALIBRATION_LOGITS);
    let [calibration_images, other_images] = [true, false].map(|is_calibration| {
        let mut indices = 0..;
        data.val
            .filter(|_| indices.next().is_some_and(|index| index % stride == 0) == is_calibration)
    });
    let mut calibration_logits = Vec::new();
    source.for_each_row(&calibration_images, |_, logits| {
        calibration_logits.extend_from_slice(logits)
    })?;
    if data.val.len() >= MIN_CALIBRATION_IMAGES {
        let labels =
            Vec::from_iter(calibration_images.members().iter().map(|example| example.label));
        inverse_temperature = fit_inverse_temperature(&calibration_logits, &labels);
    }
    let predict = |example, logits: &[f32]| {
        LabeledPrediction::from_scaled_logits(example, logits, inverse_temperature as f32)
    };
    let rows =
        calibration_images.members().iter().zip(calibration_logits.chunks(data.classes.len()));
    let mut val = Vec::from_iter(rows.map(|(&example, logits)| predict(example, logits)));
    let mut test = Vec::new();
    source.for_each_row(&other_images, |example, logits| val.push(predict(example, logits)))?;
    source.for_each_row(&data.test, |example, logits| test.push(predict(example, logits)))?;
    model.heads_mut().iter_mut().for_each(|head| head.weight = inverse_temperature as f32);
    Ok(SplitPredictions { val, test })
}
