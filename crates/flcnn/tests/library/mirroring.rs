//! The probe that resolves `mirror = "auto"`.

use flcnn::recipe::{BUILT_IN, Mirror};
use flcnn::{Dataset, Options, Recipe, Shape, create_plan};
use rand::prelude::*;
use rand::rngs::ChaCha8Rng;

use crate::create_cpu;

const SIDE: usize = 12;

/// Returns noisy images with one bar across half of a row. Each class gives the row, and whether the
/// bar is on the left; `None` selects the side at random.
fn create_bar_dataset(classes: &[(usize, Option<bool>)], images_per_class: usize) -> Dataset {
    let mut rng = ChaCha8Rng::seed_from_u64(0);
    let mut pixels = Vec::new();
    let mut labels = Vec::new();
    for (&(row, is_left), label) in classes.iter().zip(0..) {
        for _ in 0..images_per_class {
            let is_left = is_left.unwrap_or_else(|| rng.random());
            let is_bar = |index: usize| index / SIDE == row && (index % SIDE < SIDE / 2) == is_left;
            let draw_pixel = |index| 150 * u8::from(is_bar(index)) + rng.random_range(0..100);
            pixels.extend((0..SIDE * SIDE).map(draw_pixel));
            labels.push(label);
        }
    }
    let names = (0..classes.len()).map(|class| class.to_string()).collect();
    Dataset::from_pixels("bars", names, Shape::new(SIDE, SIDE, 1), pixels, &labels).unwrap()
}

/// Asserts that planning on `data` resolves to `expected`, and explains that with `expected_note`.
#[track_caller]
fn assert_resolves_to(data: &Dataset, expected: Mirror, expected_note: &str) {
    let recipe = Recipe::find("flcnn-9").unwrap();
    let plan = create_plan(&recipe, data, &create_cpu(2), &Options::default()).unwrap();
    let notes = plan.notes(data).join("\n");
    assert_eq!(plan.recipe().augment.mirror, expected, "{} images: {notes}", data.train.len());
    assert!(notes.contains(expected_note), "{notes}");
}

#[test]
fn one_pair_of_mirror_image_classes_disables_flips() {
    let invariant_classes = Vec::from_iter((0..SIDE - 1).map(|row| (row, None)));
    let data = create_bar_dataset(&invariant_classes, 40);
    assert_resolves_to(&data, Mirror::On, "horizontal flips enabled: probe accuracy is");

    let mirror_image_classes = [(SIDE - 1, Some(true)), (SIDE - 1, Some(false))];
    let data = create_bar_dataset(&[&invariant_classes[..], &mirror_image_classes].concat(), 40);
    assert_resolves_to(&data, Mirror::Off, "horizontal flips disabled: probe accuracy is");
}

#[test]
fn flips_are_disabled_without_evidence_of_invariance() {
    let indistinguishable = create_bar_dataset(&[(3, None), (3, None)], 100);
    assert_resolves_to(&indistinguishable, Mirror::Off, "horizontal flips disabled");
    for images_per_class in 1..6 {
        let data = create_bar_dataset(&[(3, Some(true)), (3, Some(false))], images_per_class);
        assert_resolves_to(&data, Mirror::Off, "horizontal flips disabled");
    }
}

#[test]
fn all_built_in_recipes_but_the_paper_recipes_probe_for_flips() {
    for (name, _) in BUILT_IN {
        let mirror = Recipe::find(name).unwrap().augment.mirror;
        assert_eq!(mirror == Mirror::Auto, !name.starts_with("paper-"), "{name}");
    }
}
