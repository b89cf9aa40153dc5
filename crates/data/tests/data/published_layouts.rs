//! Layouts in which datasets are published, and the signs that stop reading.

mod label_options;
mod table_formats;

use flcnn_runtime::{Ambiguity, DataOption};
use rand::prelude::*;
use rand::rngs::ChaCha8Rng;

use super::*;

const CLASSES: [&str; 3] = ["cat", "dog", "fox"];
const IMAGE_COUNT: usize = 18;
const HELD_OUT_COUNT: usize = 6;

/// An image with a unique ID from 1. The last third is held out.
struct Sample {
    id: usize,
    class_index: usize,
    class: &'static str,
    is_held_out: bool,
}

impl Sample {
    fn select_by_split<T>(&self, train: T, held_out: T) -> T {
        if self.is_held_out { held_out } else { train }
    }
}

fn list_samples() -> impl Iterator<Item = Sample> {
    (0..IMAGE_COUNT).map(|index| Sample {
        id: index + 1,
        class_index: index % 3,
        class: CLASSES[index % 3],
        is_held_out: index >= IMAGE_COUNT - HELD_OUT_COUNT,
    })
}

fn build_photo(id: usize) -> Vec<u8> {
    let mut rng = ChaCha8Rng::seed_from_u64(id as u64);
    encode_image(GrayImage::from_fn(8, 8, |_, _| Luma([rng.random()])), ImageFormat::Png)
}

fn build_mask(id: usize) -> Vec<u8> {
    let is_inside = |x, y| x < 2 + id as u32 % 5 && y > 2;
    encode_image(
        GrayImage::from_fn(8, 8, |x, y| Luma([255 * u8::from(is_inside(x, y))])),
        ImageFormat::Png,
    )
}

fn join_rows(format_row: impl Fn(&Sample) -> String) -> String {
    list_samples().map(|sample| format_row(&sample) + "\n").collect()
}

impl TestDirectory {
    fn with_photos(format_path: impl Fn(&Sample) -> String) -> Self {
        let directory = Self::new();
        list_samples()
            .for_each(|sample| _ = directory.write(format_path(&sample), build_photo(sample.id)));
        directory
    }

    fn with_flat_photos() -> Self {
        Self::with_photos(|sample| format!("images/photo{}.png", sample.id))
    }

    fn with_class_directories() -> Self {
        Self::with_photos(|sample| format!("{}/photo{}.png", sample.class, sample.id))
    }

    fn write_masks(&self, format_path: impl Fn(&Sample) -> String) {
        list_samples()
            .for_each(|sample| _ = self.write(format_path(&sample), build_mask(sample.id)));
    }

    /// Writes one file for the training samples, and one for the held-out samples.
    fn write_split_files(
        &self,
        paths: [&str; 2],
        header: &str,
        format_row: impl Fn(&Sample) -> String,
    ) {
        for (path, is_held_out) in paths.into_iter().zip([false, true]) {
            let samples = list_samples().filter(|sample| sample.is_held_out == is_held_out);
            self.write(
                path,
                String::from_iter(
                    [header.into()]
                        .into_iter()
                        .chain(samples.map(|sample| format_row(&sample) + "\n")),
                ),
            );
        }
    }

    fn open_with(&self, label_options: LabelOptions) -> Result<Dataset, DataError> {
        let reading =
            Reading { cache: Some(Cache::temporary()?), label_options, ..Reading::default() };
        Dataset::read(self.root(), &Sizing::Auto, &reading)
    }

    /// Asserts that reading stops with `expected_finding`, and returns the result of each resolution.
    #[track_caller]
    fn resolve_each(&self, expected_finding: &str) -> Vec<Dataset> {
        let Err(DataError::Ambiguous(ambiguity)) = open_path(self.root()) else {
            panic!(
                "expected an ambiguity, found {:?}",
                open_path(self.root()).map(|data| data.layout)
            );
        };
        let Ambiguity { finding, resolutions, .. } = *ambiguity;
        assert_contains(finding, expected_finding);
        Vec::from_iter(resolutions.into_iter().map(|resolution| {
            let mut options = LabelOptions::default();
            let values = resolution.values;
            match resolution.option {
                DataOption::Labels => options.tables = values.iter().map(PathBuf::from).collect(),
                DataOption::LabelColumn => options.label_column = Some(values[0].clone()),
                DataOption::LabelRegex => options.label_regex = Some(values[0].clone()),
                DataOption::Exclude => options.excludes = values,
            }
            self.open_with(options).unwrap()
        }))
    }
}

/// Asserts that `data` has exactly the samples, with the held-out ones in the split `held_out`.
#[track_caller]
fn assert_samples(data: &Dataset, held_out: SplitKind) {
    let mut actual = Vec::from_iter(data.examples().map(|(kind, example)| {
        (kind, get_class_name(data, example), data.train.image(example).to_vec())
    }));
    let mut expected = Vec::from_iter(list_samples().map(|sample| {
        let pixels = image::load_from_memory(&build_photo(sample.id)).unwrap().into_bytes();
        (sample.select_by_split(SplitKind::Train, held_out), sample.class, pixels)
    }));
    actual.sort();
    expected.sort();
    assert!(
        actual == expected,
        "{}: {:?}, {} images; {:?}",
        data.layout,
        data.classes,
        actual.len(),
        data.notes
    );
}

fn count_role(data: &Dataset, role: &str) -> usize {
    data.inventory.iter().filter(|entry| entry.role.contains(role)).map(|entry| entry.count).sum()
}

#[test]
fn masks_are_left_out_under_each_naming_scheme() {
    let schemes: [fn(&Sample) -> String; 8] = [
        |sample| format!("{}/photo{}.bmp", sample.class, sample.id),
        |sample| format!("{}/photo{}_mask.png", sample.class, sample.id),
        |sample| format!("{}/photo{}-lesion_2.png", sample.class, sample.id),
        |sample| format!("{}/mask_{}.png", sample.class, sample.id),
        |sample| format!("{}/photo{}_seg_mask.png", sample.class, sample.id),
        |sample| format!("{}/{}GT.png", sample.class, sample.id),
        |sample| format!("{}/masks/photo{}.png", sample.class, sample.id),
        |sample| format!("ground_truth/{}/photo{}_mask.png", sample.class, sample.id),
    ];
    for format_path in schemes {
        let directory = TestDirectory::with_class_directories();
        directory.write_masks(format_path);
        let data = directory.open_dataset();
        assert_samples(&data, SplitKind::Train);
        assert_eq!(count_role(&data, "mask"), IMAGE_COUNT);
        assert_contains(data.notes.join("\n"), "are masks of other images");
    }
}

#[test]
fn paired_photos_and_equal_names_in_all_classes_are_examples() {
    let directory = TestDirectory::with_class_directories();
    for sample in list_samples() {
        directory.write(
            format!("{}/photo{}_mask.png", sample.class, sample.id),
            build_photo(100 + sample.id),
        );
    }
    assert_eq!(directory.open_dataset().train.len(), 2 * IMAGE_COUNT);

    let format_path = |sample: &Sample| format!("{}/{}.png", sample.class, (sample.id - 1) / 3);
    assert_samples(&TestDirectory::with_photos(format_path).open_dataset(), SplitKind::Train);
    let drawings = TestDirectory::new();
    drawings.write_masks(format_path);
    assert_eq!(drawings.open_dataset().train.len(), IMAGE_COUNT);
}

#[test]
fn directories_that_are_not_classes_stop_reading() {
    let variants =
        TestDirectory::with_photos(|sample| format!("color/{}/{}.png", sample.class, sample.id));
    for sample in list_samples() {
        variants.write(
            format!("gray/{}/{}.png", sample.class, sample.id),
            build_photo(100 + sample.id),
        );
    }
    let [only_color, by_subdirectory, by_directory] = &variants.resolve_each("either level")[..]
    else {
        panic!()
    };
    assert_samples(only_color, SplitKind::Train);
    assert_eq!(by_subdirectory.classes, CLASSES);
    assert_eq!(by_directory.classes, ["color", "gray"]);

    let masks = TestDirectory::with_photos(|sample| format!("scans/{}.png", sample.id));
    masks.write_masks(|sample| format!("outlines/{}.png", sample.id));
    assert_eq!(masks.resolve_each("look like masks")[0].classes, ["scans"]);

    let containers = TestDirectory::with_photos(|sample| {
        format!("{}/{}.png", sample.select_by_split("images", "annotations"), sample.id)
    });
    assert_eq!(
        containers.resolve_each("not named like classes")[0].classes,
        ["annotations", "images"]
    );
}

#[test]
fn stray_files_never_stop_class_directories_and_are_all_counted() {
    let directory = TestDirectory::with_class_directories();
    let format_path = |sample: &Sample| format!("{}/photo{}.png", sample.class, sample.id);
    let stray_files = [
        (
            "LICENSE.txt",
            join_rows(|sample| {
                format!("{} CC-BY by Author {}", format_path(sample), sample.id % 2)
            }),
        ),
        ("files.txt", join_rows(format_path)),
        (
            "hashes.txt",
            join_rows(|sample| format!("{:x}abc  {}", sample.id * 7919, format_path(sample))),
        ),
        (
            "sizes.csv",
            "file,width,height\n".to_owned()
                + &join_rows(|sample| format!("{},{},8", format_path(sample), 8 + sample.id % 2)),
        ),
        ("notes.txt", "cat/photo1.png is blurred\nsee also 3 and 4\n".into()),
        ("config.json", r#"{"epochs": 3, "train": true, "labels": ["cat", "dog"]}"#.into()),
        ("broken.json", "{".into()),
        ("broken.xlsx", "not a spreadsheet".into()),
        ("cat/photo1.xml", "<annotation><filename>photo1.png</filename></annotation>".into()),
        (".DS_Store", String::new()),
    ];
    stray_files.iter().for_each(|(path, text)| _ = directory.write(path, text));
    let data = directory.open_dataset();
    assert_samples(&data, SplitKind::Train);
    assert_eq!(
        [count_role(&data, "example"), count_role(&data, "ignored")],
        [IMAGE_COUNT, stray_files.len()]
    );
}

#[test]
fn files_that_could_change_labels_or_splits_stop_reading() {
    let format_path = |sample: &Sample| format!("{}/photo{}.png", sample.class, sample.id);
    let coco_images = Vec::from_iter(
        list_samples().map(|sample| serde_json::json!({ "file_name": format_path(&sample) })),
    );
    let subset = list_samples()
        .filter(|sample| sample.is_held_out)
        .map(|sample| format_path(&sample) + "\n");
    for (name, text, expected_finding) in [
        (
            "grades.txt",
            join_rows(|sample| format!("{} {}", format_path(sample), sample.id % 2)),
            "group the images differently",
        ),
        (
            "coco.json",
            serde_json::json!({ "images": coco_images, "annotations": [], "info": {} }).to_string(),
            "format is not supported",
        ),
        ("part_b.txt", subset.collect(), "lists 6 of the 18 images"),
    ] {
        let directory = TestDirectory::with_class_directories();
        directory.write(name, text);
        assert_samples(&directory.resolve_each(expected_finding)[0], SplitKind::Train);
    }
}

#[test]
fn file_name_prefixes_are_labels_unless_cameras_wrote_them() {
    let flat = TestDirectory::with_photos(|sample| format!("{} ({}).png", sample.class, sample.id));
    assert_samples(&flat.open_dataset(), SplitKind::Train);
    let with_splits = TestDirectory::with_photos(|sample| {
        format!(
            "{}/{}_{}.png",
            sample.select_by_split("IMAGES", "Validation_Images"),
            sample.class,
            sample.id
        )
    });
    assert_samples(&with_splits.open_dataset(), SplitKind::Val);
    let competition =
        TestDirectory::with_photos(|sample| format!("train/{}.{}.png", sample.class, sample.id));
    competition.write("test1/1.png", build_photo(100));
    assert_samples(&competition.open_dataset(), SplitKind::Train);

    let cameras = TestDirectory::with_photos(|sample| {
        format!("{}_{}.png", ["IMG", "DSC"][sample.id % 2], sample.id)
    });
    cameras.assert_open_fails("no labelled images");
    let sites = TestDirectory::with_photos(|sample| {
        format!("{}/{}_{}.png", sample.class, ["north", "south"][sample.id % 2], sample.id)
    });
    assert_samples(&sites.open_dataset(), SplitKind::Train);
}

#[test]
fn folds_are_never_merged() {
    let directory = TestDirectory::with_flat_photos();
    let format_row = |sample: &Sample| format!("photo{}.png,{}", sample.id, sample.class);
    directory.write_split_files(
        ["labels/train0.csv", "labels/test0.csv"],
        "file,label\n",
        format_row,
    );
    directory.write_split_files(
        ["labels/test1.csv", "labels/train1.csv"],
        "file,label\n",
        format_row,
    );
    assert_samples(&directory.resolve_each("other splits or labels")[0], SplitKind::Test);

    let rows = join_rows(|sample| {
        format!("photo{}.png,{},{}", sample.id, sample.class_index, sample.class)
    });
    directory.write("labels/labels.csv", format!("Filename,Label,Species\n{rows}"));
    assert_samples(&directory.open_dataset(), SplitKind::Train);
}

#[test]
fn pickled_cifar_batches_are_refused_by_name() {
    let directory = TestDirectory::new();
    directory.write("cifar-10-batches-py/data_batch_1", b"\x80\x02}q\x00.");
    directory.assert_open_fails("download the binary version");
}

#[test]
fn numbers_in_unrelated_tables_do_not_name_numbered_images() {
    for (name, header) in [
        ("train_log.csv", "epoch,loss,lr"),
        ("history.csv", "epoch,loss,accuracy"),
        ("classes.csv", "id,label,size"),
    ] {
        let directory =
            TestDirectory::with_photos(|sample| format!("{}/{}.png", sample.class, sample.id));
        let rows = (1..7).map(|number| format!("{number},{},0.1\n", number / 3));
        directory.write(name, format!("{header}\n{}", String::from_iter(rows)));
        assert_samples(&directory.open_dataset(), SplitKind::Train);
    }
}

#[test]
fn wrappers_splits_and_folds_beside_classes_stop_reading() {
    let wrapped =
        TestDirectory::with_photos(|sample| format!("images/{}/{}.png", sample.class, sample.id));
    wrapped.write("docs/overview.png", build_photo(100));
    assert_samples(&wrapped.resolve_each("has most of the images")[0], SplitKind::Train);

    let beside = TestDirectory::with_photos(|sample| {
        format!("{}{}/{}.png", sample.select_by_split("", "test/"), sample.class, sample.id)
    });
    assert_samples(&beside.resolve_each("seems to be a split")[0], SplitKind::Test);

    let indexed = TestDirectory::with_photos(|sample| {
        format!("{}/{}/{}.png", &sample.class[..1], sample.class, sample.id)
    });
    assert_samples(&indexed.resolve_each("index their subdirectories")[0], SplitKind::Train);

    let folds = TestDirectory::new();
    for (fold, sample) in (0..2).flat_map(|fold| list_samples().map(move |sample| (fold, sample))) {
        let split = if sample.is_held_out == (fold == 0) { "test" } else { "train" };
        folds.write(
            format!("fold{fold}/{split}/{}/{}.png", sample.class, sample.id),
            build_photo(sample.id),
        );
    }
    assert_samples(&folds.resolve_each("either level")[0], SplitKind::Test);
}

#[test]
fn alternative_label_sets_are_never_merged() {
    let directory = TestDirectory::with_flat_photos();
    directory.write_split_files(["animal_train.txt", "animal_test.txt"], "", |sample| {
        format!("photo{} {}", sample.id, sample.class)
    });
    directory.write_split_files(["size_train.txt", "size_test.txt"], "", |sample| {
        format!("photo{} {}", sample.id, ["big", "small"][sample.id % 2])
    });
    assert_samples(&directory.resolve_each("other splits or labels")[0], SplitKind::Test);
}
