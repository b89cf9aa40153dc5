//! The embedded sample of Fashion-MNIST. Its README gives the credit and the selection rule.

use flcnn_compute::Shape;
use flcnn_image::Preprocessing;

use crate::dataset::Dataset;
use crate::image_store::ImageStore;
use crate::labels::LabelEncoding;
use crate::sources::idx;
use crate::sources::named::FASHION_MNIST_CLASSES;
use crate::split::Example;
use crate::split_kind::SplitKind;

const SHAPE: Shape = Shape::new(28, 28, 1);

/// Returns the values of the embedded IDX array with this rank and name.
macro_rules! read_asset {
    ($rank:literal, $name:literal) => {{
        let file = include_bytes!(concat!("../assets/fashion-mnist/", $name, "-ubyte.gz"));
        let values = idx::read_header::<$rank>(&file[..]).and_then(|(dimensions, reader)| {
            idx::read_remaining_values(reader, dimensions.iter().product())
        });
        values.expect("the embedded files are valid")
    }};
}

impl Dataset {
    /// Returns 5,000 training and 1,000 test images of Fashion-MNIST, with balanced classes. The
    /// classes have the same names and indices as in the full dataset.
    pub fn fashion_sample() -> Dataset {
        let pixels = [read_asset!(3, "train-images-idx3"), read_asset!(3, "t10k-images-idx3")];
        let split_labels =
            [read_asset!(1, "train-labels-idx1"), Vec::new(), read_asset!(1, "t10k-labels-idx1")];
        let mut names = Vec::new();
        let mut examples = <[Vec<_>; 3]>::default();
        for (kind, labels) in SplitKind::ALL.into_iter().zip(split_labels) {
            for (index, label) in labels.into_iter().enumerate() {
                let image_index = names.len() as u32;
                examples[kind as usize].push(Example { image_index, label: label.into() });
                names.push(format!("{kind}#{index}"));
            }
        }
        let store = ImageStore::from_pixels(SHAPE, pixels.concat(), names);
        let classes = FASHION_MNIST_CLASSES.map(String::from).to_vec();
        let name = "fashion-mnist-sample";
        let data = Self::new(name, "built in", classes, Preprocessing::new(SHAPE), store, examples);
        Self { label_encoding: LabelEncoding::Indices, ..data }
    }
}
