//! How `eval` and `update` match the classes of their data to the model's.

use super::*;

const TRAIN: &str = "train shapes --recipe least-squares --widths 4,4 --keep-sums";

/// Moves the images of `shapes` to `directory`, under other class names.
fn rename_classes(workspace: &TestDirectory, directory: &str, [across, down]: [&str; 2]) {
    let source = TestDirectory::with_classes([across, down]);
    fs::rename(source.path("shapes"), workspace.path(directory)).unwrap();
}

#[test]
fn numbers_match_names_only_through_a_class_map() {
    let workspace = TestDirectory::new();
    workspace.train("--val-fraction 0.5 -o run");
    rename_classes(&workspace, "numbered", ["1", "0"]);
    workspace.assert_fails("eval run numbered", &["numbered", "across, down", "--class-map"]);
    let evaluation =
        workspace.run_json("eval run numbered --class-map 1=across --class-map 0=down");
    assert_eq!(evaluation["confusion"], json!([[10, 0], [0, 10]]));
    workspace
        .assert_fails("eval run numbered --class-map 2=down", &["`2`", "not one of its classes"]);
    workspace
        .assert_fails("eval run numbered --class-map 0=down --class-map 0=across", &["`0` twice"]);
}

#[test]
fn numbers_match_by_index_if_the_training_data_numbered_its_classes() {
    let workspace = TestDirectory::new();
    fs::create_dir(workspace.path("cifar")).unwrap();
    let records =
        (0..20u8).flat_map(|index| [vec![index % 2], vec![index + 200 * (index % 2); 3072]]);
    fs::write(workspace.path("cifar/data_batch_1.bin"), Vec::from_iter(records.flatten())).unwrap();
    workspace.run_ok(&format!("train cifar {SMALL_OPTIONS} -o run"));
    rename_classes(&workspace, "numbered", ["0", "9"]);
    let evaluation = workspace.run_json("eval run numbered");
    assert_eq!(evaluation["per_class"][9]["class"], "truck");
    assert_eq!(evaluation["per_class"][9]["images"], 20);
}

#[test]
fn update_stops_at_a_class_that_is_spelled_like_a_known_one() {
    let workspace = TestDirectory::with_classes(["left_right", "7"]);
    workspace.run_ok(&format!("{TRAIN} --val-fraction 0.5 -o run"));
    for (index, names) in [["Left_Right", "07"], ["left right", "7.0"]].into_iter().enumerate() {
        rename_classes(&workspace, &format!("more{index}"), names);
        let pairs = [format!("`{}` and `left_right`", names[0]), format!("`{}` and `7`", names[1])];
        workspace.assert_fails(
            &format!("update run more{index} -o new.safetensors"),
            &[&pairs[0], &pairs[1]],
        );
    }
    let merged = workspace.run_json(
        "update run more0 -o new.safetensors --class-map Left_Right=left_right --class-map 07=7",
    );
    assert_eq!((&merged["new_classes"], &merged["images"]["added"]), (&json!([]), &json!(20)));

    fs::create_dir_all(workspace.path("other/Left_Right")).unwrap();
    image::RgbImage::new(20, 12).save(workspace.path("other/Left_Right/0.png")).unwrap();
    let added = workspace
        .run_json("update run other -o other.safetensors --class-map Left_Right=Left_Right");
    assert_eq!(added["new_classes"], json!(["Left_Right"]));
}
