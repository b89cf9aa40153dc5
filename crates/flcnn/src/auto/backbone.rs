//! The pretrained backbones that `auto` can select, their input sizes, and their estimated cost.

/// A built-in recipe with pretrained units.
#[derive(Debug, PartialEq)]
pub struct Backbone {
    pub name: &'static str,
    /// The cost of one input pixel, in the MACs of `Device::estimate_macs_per_second`.
    pub macs_per_pixel: f64,
    pub weight_count: usize,
    /// The time that is independent of the image count: reading the weights, loading them on the
    /// device, and writing the model files. More threads do not shorten it.
    pub setup_seconds: f64,
    /// Below this input side, the next backbone or a network trained from scratch is more accurate.
    min_side: usize,
}

pub const CONVNEXT_TINY: Backbone = Backbone {
    name: "convnext-tiny",
    macs_per_pixel: 110e3,
    weight_count: 27_800_000,
    setup_seconds: 6.0,
    min_side: 96,
};

const MOBILENETV3_LARGE: Backbone = Backbone {
    name: "mobilenetv3-large",
    macs_per_pixel: 15e3,
    weight_count: 3_000_000,
    setup_seconds: 1.0,
    min_side: 96,
};

/// All backbones, the most accurate first.
pub const BACKBONES: [Backbone; 2] = [CONVNEXT_TINY, MOBILENETV3_LARGE];

/// The total stride of a backbone, which is the step between two useful input sizes.
const SIDE_STEP: usize = 32;

/// A backbone with an input size.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BackboneCandidate {
    pub backbone: &'static Backbone,
    pub size: [usize; 2],
}

impl BackboneCandidate {
    /// Returns the cost of one image, in MACs.
    pub fn estimate_image_macs(self) -> f64 {
        self.backbone.macs_per_pixel * (self.size[0] * self.size[1]) as f64
    }

    /// Returns the duration of a run with `image_count` forward passes at `macs_per_second`.
    pub fn estimate_seconds(self, image_count: usize, macs_per_second: f64) -> f64 {
        let forward_seconds = image_count as f64 * self.estimate_image_macs() / macs_per_second;
        self.backbone.setup_seconds + forward_seconds
    }
}

/// Returns each backbone at `size` and, if `is_resizable`, at smaller squares, in order of preference.
pub fn list_candidates(size: [usize; 2], is_resizable: bool) -> Vec<BackboneCandidate> {
    let list_sizes = |backbone: &'static Backbone| {
        let sides = (backbone.min_side..size[0].min(size[1])).step_by(SIDE_STEP).rev();
        let smaller_sizes = sides.filter(move |_| is_resizable).map(|side| [side; 2]);
        let sizes = [size].into_iter().chain(smaller_sizes);
        sizes.map(move |size| BackboneCandidate { backbone, size })
    };
    BACKBONES.iter().flat_map(list_sizes).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shorter_budgets_select_smaller_sizes_and_then_the_smaller_backbone() {
        let select_candidate = |seconds: f64, macs_per_second: f64| {
            let selected = list_candidates([160; 2], true)
                .into_iter()
                .find(|candidate| candidate.estimate_seconds(1000, macs_per_second) <= seconds);
            selected.map(|candidate| (candidate.backbone.name, candidate.size[0]))
        };
        assert_eq!(select_candidate(60.0, 1e11), Some(("convnext-tiny", 160)));
        assert_eq!(select_candidate(20.0, 1e11), Some(("convnext-tiny", 96)));
        assert_eq!(select_candidate(10.0, 1e11), Some(("mobilenetv3-large", 160)));
        assert_eq!(select_candidate(2.5, 1e11), Some(("mobilenetv3-large", 96)));
        assert_eq!(select_candidate(1.0, 1e11), None);
        // A faster device does not shorten the setup.
        assert_eq!(select_candidate(5.0, 1e14), Some(("mobilenetv3-large", 160)));
    }

    #[test]
    fn fixed_size_is_the_only_candidate_size() {
        let candidates = list_candidates([100, 160], false);
        assert!(candidates.iter().map(|candidate| candidate.size).eq([[100, 160]; 2]));
    }
}
