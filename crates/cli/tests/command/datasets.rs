//! `check`, named datasets, and datasets that are large for the memory budget.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use flcnn::Dataset;

use super::*;

#[test]
fn check_finds_copies_leaks_conflicts_and_wrong_labels() {
    let directory = TestDirectory::new();
    let sample = Dataset::fashion_sample();
    // Trousers, bags and ankle boots are easy to tell apart.
    let images = sample.test.filter(|example| [1, 8, 9].contains(&example.label));
    let save_image = |name: &str, index: usize| {
        let pixels = images.image(images.members()[index]).to_vec();
        fs::create_dir_all(directory.path(name).parent().unwrap()).unwrap();
        image::GrayImage::from_raw(28, 28, pixels).unwrap().save(directory.path(name)).unwrap();
    };
    let get_class = |index: usize| images.members()[index].label;
    let get_wrong_class = |index: usize| if get_class(index) == 1 { 8 } else { 1 };
    let get_path = |index: usize| {
        format!(
            "train/{}/{index}.png",
            if (10..15).contains(&index) { get_wrong_class(index) } else { get_class(index) }
        )
    };
    (0..images.len()).for_each(|index| save_image(&format!("set/{}", get_path(index)), index));
    let leak = format!("test/{}/leak.png", get_class(0));
    let conflict = format!("train/{}/copy.png", get_wrong_class(1));
    save_image(&format!("set/{leak}"), 0);
    save_image(&format!("set/{conflict}"), 1);
    let mut brighter = image::open(directory.path("set").join(get_path(2))).unwrap().into_luma8();
    brighter.iter_mut().for_each(|value| *value = *value / 2 + 100);
    brighter.save(directory.path("set").join(get_path(2).replace(".png", "b.png"))).unwrap();
    fs::write(directory.path("set/train/1/empty.png"), "").unwrap();

    let findings = directory.run_json("check set --quick");
    assert_eq!(findings["images"], json!({ "train": 302, "val": 0, "test": 1 }));
    assert_eq!(
        (&findings["classes"], &findings["skipped"][0]["path"]),
        (&json!(["1", "8", "9"]), &json!("train/1/empty.png"))
    );
    assert_eq!(
        (findings["duplicates"].as_array().unwrap().len(), &findings["leaks"]),
        (2, &json!([[get_path(0), leak]]))
    );
    assert!(
        findings["conflicts"].as_array().unwrap().len() == 1
            && findings["conflicts"].to_string().contains(&conflict)
    );
    assert_eq!(
        findings["near_duplicates"],
        json!([[get_path(2), get_path(2).replace(".png", "b.png")]])
    );
    let suspects = Vec::from_iter(
        findings["suspects"].as_array().unwrap().iter().take(7).map(|suspect| &suspect["path"]),
    );
    assert!((10..15).all(|index| suspects.contains(&&json!(get_path(index)))), "{suspects:?}");
    assert!(
        directory.run_ok("check set --quick").stdout.contains("groups that leak across splits: 1")
    );
}

#[test]
fn check_handles_datasets_of_one_to_four_images() {
    let directory = TestDirectory::new();
    assert_eq!(directory.run_json("check shapes")["duplicates"], json!([]));
    for (names, image_count) in [(&["a/1"][..], 1), (&["b/1"], 2), (&["a/2", "b/2"], 4)] {
        for name in names {
            fs::create_dir_all(directory.path("few").join(&name[..1])).unwrap();
            fs::write(
                directory.path(format!("few/{name}.pgm")),
                format!("P5 1 1 255 {}", &name[2..]),
            )
            .unwrap();
        }
        assert_eq!(directory.run_json("check few")["images"]["train"], image_count);
    }
}

#[test]
fn named_dataset_is_downloaded_from_the_mirror_unless_it_is_a_path() {
    let directory = TestDirectory::new();
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let mirror = format!("http://{}", server.local_addr().unwrap());
    let server_thread = std::thread::spawn(move || {
        let (mut client, _) = server.accept().unwrap();
        let request = Vec::from_iter(
            BufReader::new(&client).lines().map(Result::unwrap).take_while(|line| !line.is_empty()),
        );
        client.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\n<html>").unwrap();
        request[0].clone()
    });
    let check = || {
        run_to_completion(
            directory
                .build_command("check cifar10")
                .env("FLCNN_MIRROR", &mirror)
                .env("NO_PROXY", "127.0.0.1"),
        )
    };
    let output = check();
    assert!(output.code == 1 && output.stderr.contains("checksum mismatch"), "{}", output.stderr);
    assert_eq!(server_thread.join().unwrap(), "GET /cifar10/cifar-10-binary.tar.gz HTTP/1.1");
    fs::rename(directory.path("shapes"), directory.path("cifar10")).unwrap();
    assert_eq!(check().code, 0);
    directory.assert_fails("check cifar11", &["cifar11", "cifar100"]);
}

#[cfg(unix)]
#[test]
fn dataset_larger_than_the_memory_budget_trains_within_it() {
    let directory = TestDirectory::new();
    let text = "img_size = 128\nsolver = { type = 'gradient', epochs = 1, batch_size = 16 }\n\
        [[units]]\nwidth = 4\nlayers = [{ type = 'average-pool', size = 16 }, { type = 'conv', size = 3 }]";
    fs::write(directory.path("large.toml"), text).unwrap();
    for index in 0..8000u32 {
        let pixels = [b"P6 1 1 255 ", &index.to_le_bytes()[..3]].concat();
        fs::write(
            directory
                .path(format!("shapes/{}/{index}.ppm", ["across", "down"][index as usize % 2])),
            pixels,
        )
        .unwrap();
    }
    let trained = directory.run_json("train shapes --recipe large.toml --memory 270M --threads 2");
    let bytes = trained["images"]["train"].as_u64().unwrap() * 128 * 128 * 3;
    assert!(
        bytes > 350_000_000 && trained["peak_memory_bytes"].as_u64().unwrap() < 270_000_000,
        "{}",
        trained["peak_memory_bytes"]
    );
}

#[cfg(unix)]
#[test]
fn huge_photos_are_decoded_within_the_memory() {
    let directory = TestDirectory::new();
    image::RgbImage::new(8200, 6100).save(directory.path("shapes/down/huge.png")).unwrap();
    for copy in 0..5 {
        fs::hard_link(
            directory.path("shapes/down/huge.png"),
            directory.path(format!("shapes/down/huge-{copy}.png")),
        )
        .unwrap();
    }
    directory.assert_fails(
        &format!("train shapes {SMALL_OPTIONS} --memory 200M"),
        &["huge", "MB of memory"],
    );
    let peak = directory.train("--memory 300M --threads 6")["peak_memory_bytes"].as_u64().unwrap();
    assert!(peak < 300_000_000, "{peak}");
}

#[cfg(target_os = "linux")]
#[test]
fn input_past_a_limit_is_refused_under_a_memory_cap() {
    let directory = TestDirectory::new();
    fs::create_dir_all(directory.path("wide/a")).unwrap();
    fs::write(directory.path("wide/a/1.ppm"), "P6 60000 60000 255 x").unwrap();
    let rows = String::from_iter((0..10_001).map(|class| format!("shapes/down/1.png,{class}\n")));
    fs::write(directory.path("many.csv"), rows).unwrap();
    let mut header = tar::Header::new_gnu();
    header.set_path("a/1.png").unwrap();
    header.set_size(1 << 32);
    header.set_cksum();
    fs::write(directory.path("bomb.tar"), header.as_bytes()).unwrap();
    fs::File::create(directory.path("long.toml")).unwrap().set_len(1 << 32).unwrap();
    for (input, limit) in [
        ("wide", "256 megapixels"),
        ("many.csv", "10000 classes"),
        ("bomb.tar", "200 times"),
        ("shapes --recipe long.toml", "1048576 bytes"),
    ] {
        let output = directory.run_with_ulimit("-v 600000", &format!("train {input} --threads 1"));
        assert!(output.code == 1 && output.stderr.contains(limit), "{input}: {}", output.stderr);
    }
}
