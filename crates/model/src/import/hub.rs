//! Pretrained weights on Hugging Face. They use the cache and the settings of `huggingface_hub`.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use flcnn_runtime::run_layout::is_run_directory;
use flcnn_runtime::{Cancel, Download, DownloadProgress, Error, Result, Setting, compute_sha256};

use super::convnext::ConvNext;
use super::hub_environment;
use super::importer::{BackboneImporter, PRETRAINED_SOLVER};
use super::mobilenet::MobileNetV3;
use super::resnet::Resnet;
use crate::model::Origin;

const WEIGHTS_FILE: &str = "model.safetensors";

struct PretrainingDataset {
    name: &'static str,
    image_count: usize,
    class_count: usize,
}

const IMAGENET_1K: PretrainingDataset =
    PretrainingDataset { name: "ImageNet-1k", image_count: 1_281_167, class_count: 1000 };
const IMAGENET_22K: PretrainingDataset =
    PretrainingDataset { name: "ImageNet-22k", image_count: 14_197_122, class_count: 21_841 };

/// A checkpoint that can be selected by name.
pub struct HostedModel {
    name: &'static str,
    repository: &'static str,
    /// Pinned, so that a recipe always refers to the same weights.
    commit: &'static str,
    size: u64,
    sha256: &'static str,
    dataset: PretrainingDataset,
    /// Returns the importer for the repository's `config.json` at `commit`.
    pub create_importer: fn() -> Box<dyn BackboneImporter>,
}

const HOSTED_MODELS: [HostedModel; 5] = [
    HostedModel {
        name: "resnet18",
        repository: "timm/resnet18.a1_in1k",
        commit: "491b427b45c94c7fb0e78b5474cc919aff584bbf",
        size: 46_807_446,
        sha256: "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612",
        dataset: IMAGENET_1K,
        create_importer: || Box::new(Resnet::STANDARD),
    },
    HostedModel {
        name: "resnet50",
        repository: "timm/resnet50.a1_in1k",
        commit: "767268603ca0cb0bfe326fa87277f19c419566ef",
        size: 102_469_840,
        sha256: "773525d5821de224f8f30c33377b7a795d7863e08522698200d3217d3f2a41bb",
        dataset: IMAGENET_1K,
        create_importer: || Box::new(Resnet::STANDARD),
    },
    HostedModel {
        name: "convnext-tiny",
        repository: "timm/convnext_tiny.fb_in22k",
        commit: "342f2588bb2ea79d793d0712c9be16ec6ae0149a",
        size: 178_481_432,
        sha256: "2b40f8d53b566a8c08c0c75f93ff5ac6fa33bd213afb27ee40766af7ffe5943b",
        dataset: IMAGENET_22K,
        create_importer: || Box::new(ConvNext::STANDARD),
    },
    HostedModel {
        name: "mobilenetv3-large",
        repository: "timm/mobilenetv3_large_100.ra_in1k",
        commit: "96f46a1c52932f27492dff66c72378eb99b443a7",
        size: 22_058_321,
        sha256: "f425af34cc1cead2b5d6211f789a1f30b94835dc32f9c0fcc5a916e4fd2dde85",
        dataset: IMAGENET_1K,
        create_importer: || Box::new(MobileNetV3::LARGE),
    },
    HostedModel {
        name: "mobilenetv3-small",
        repository: "timm/mobilenetv3_small_100.lamb_in1k",
        commit: "76b303ec28c466e9df37f4745dfb7aef20ab87ae",
        size: 10_241_912,
        sha256: "46d2c063b18125884c48937afa4c49e18128869e52e8db96df48bf0a4d7ff697",
        dataset: IMAGENET_1K,
        create_importer: || Box::new(MobileNetV3::SMALL),
    },
];

impl HostedModel {
    /// Returns the model with the name or repository `name`, unless `name` is a local file or run.
    pub fn find_by_name(name: &str) -> Option<&'static Self> {
        let is_local = Path::new(name).is_file() || is_run_directory(name.as_ref());
        HOSTED_MODELS
            .iter()
            .find(|model| [model.name, model.repository].contains(&name) && !is_local)
    }

    /// Returns the model that has the size and the checksum of the file at `path`.
    pub fn find_by_content(path: &Path) -> Option<&'static Self> {
        HOSTED_MODELS.iter().find(|model| {
            path.metadata().is_ok_and(|metadata| metadata.len() == model.size)
                && compute_sha256(path).is_ok_and(|sha256| sha256 == model.sha256)
        })
    }

    pub fn origin(&self) -> Origin {
        let solver = format!("{PRETRAINED_SOLVER}, as {}", self.repository);
        let PretrainingDataset { name, image_count, class_count } = self.dataset;
        Origin { data: name.into(), image_count, class_count, solver }
    }

    /// Returns the path of the weights in the cache, after downloading them if they are absent.
    pub fn fetch_weights(
        &self,
        cancel: &Cancel,
        on_progress: &dyn Fn(DownloadProgress),
    ) -> Result<PathBuf> {
        let Self { repository, commit, size, sha256, .. } = *self;
        let endpoint = hub_environment::get_endpoint();
        let url = format!("{endpoint}/{repository}/resolve/{commit}/{WEIGHTS_FILE}");
        let create_error = |reason: &dyn Display| {
            let message = format!(
                "{url}: {reason}; try again, or download the file manually and pass its path"
            );
            Error::InvalidInput(message).with_setting(Setting::From)
        };
        let cache_directory = hub_environment::get_cache_directory()
            .ok_or_else(|| create_error(&"there is no cache directory; set HF_HOME"))?;
        let directory_name = format!("models--{}", repository.replace('/', "--"));
        let snapshot_directory =
            cache_directory.join(&directory_name).join("snapshots").join(commit);
        let path = snapshot_directory.join(WEIGHTS_FILE);
        if path.exists() {
            return Ok(path);
        }
        if let Some(variable) = hub_environment::find_offline_variable() {
            return Err(create_error(&format_args!(
                "the file is not in {}, and {variable} is set",
                cache_directory.display()
            )));
        }
        let token = hub_environment::read_token();
        let read_timeout = hub_environment::get_read_timeout();
        let download = Download { url: &url, size, sha256, token: token.as_deref(), read_timeout };
        let lease_directory = cache_directory.join(".locks").join(directory_name);
        if let Err(error) = download.save_as(&path, &lease_directory, cancel, on_progress) {
            cancel.check()?;
            return Err(create_error(&error));
        }
        Ok(path)
    }
}
