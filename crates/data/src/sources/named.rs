//! Well-known datasets, which are downloaded once.
//!
//! The URLs, sizes and SHA-256 checksums are from TensorFlow Datasets 4.9.10.

use std::path::{Path, PathBuf};

use flcnn_image::DataError;
use flcnn_runtime::{DEFAULT_READ_TIMEOUT, Download, DownloadProgress};

use crate::reading::Reading;

pub const FASHION_MNIST_CLASSES: [&str; 10] = [
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
];

pub struct NamedDataset {
    pub name: &'static str,
    base_url: &'static str,
    /// The name, the size in bytes and the SHA-256 checksum of each file.
    files: &'static [(&'static str, u64, &'static str)],
    /// The class names, if the files store only class indices.
    pub classes: &'static [&'static str],
}

#[rustfmt::skip]
pub const NAMED_DATASETS: [NamedDataset; 5] = [
    NamedDataset { name: "cifar10", base_url: "https://www.cs.toronto.edu/~kriz", classes: &[], files: &[
        ("cifar-10-binary.tar.gz", 170_052_171, "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"),
    ] },
    NamedDataset { name: "cifar100", base_url: "https://www.cs.toronto.edu/~kriz", classes: &[], files: &[
        ("cifar-100-binary.tar.gz", 168_513_733, "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec"),
    ] },
    NamedDataset { name: "mnist", base_url: "https://storage.googleapis.com/cvdf-datasets/mnist", classes: &[], files: &[
        ("train-images-idx3-ubyte.gz", 9_912_422, "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609"),
        ("train-labels-idx1-ubyte.gz", 28_881, "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c"),
        ("t10k-images-idx3-ubyte.gz", 1_648_877, "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6"),
        ("t10k-labels-idx1-ubyte.gz", 4_542, "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6"),
    ] },
    NamedDataset { name: "fashion-mnist", base_url: "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com", classes: &FASHION_MNIST_CLASSES, files: &[
        ("train-images-idx3-ubyte.gz", 26_421_880, "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84"),
        ("train-labels-idx1-ubyte.gz", 29_515, "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845"),
        ("t10k-images-idx3-ubyte.gz", 4_422_102, "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073"),
        ("t10k-labels-idx1-ubyte.gz", 5_148, "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5"),
    ] },
    NamedDataset { name: "imagenette", base_url: "https://s3.amazonaws.com/fast-ai-imageclas", classes: &[], files: &[
        ("imagenette2-320.tgz", 341_663_724, "569b4497c98db6dd29f335d1f109cf315fe127053cedf69010d047f0188e158c"),
    ] },
];

impl NamedDataset {
    /// Returns the dataset that `path` names, unless `path` exists.
    pub fn find(path: &Path) -> Option<&'static Self> {
        NAMED_DATASETS.iter().find(|named| path == Path::new(named.name)).filter(|_| !path.exists())
    }

    /// Downloads the files that are missing from `directory`, and returns the path to read.
    pub fn fetch(&self, directory: &Path, reading: &Reading) -> Result<PathBuf, DataError> {
        let base_url = match &reading.mirror {
            Some(mirror) => format!("{}/{}", mirror.trim_end_matches('/'), self.name),
            None => self.base_url.into(),
        };
        let on_progress = |progress: DownloadProgress| reading.report_download_progress(progress);
        for &(file_name, size, sha256) in self.files {
            let url = &format!("{base_url}/{file_name}");
            let download =
                Download { url, size, sha256, token: None, read_timeout: DEFAULT_READ_TIMEOUT };
            let path = directory.join(file_name);
            if let Err(error) = download.save_as(&path, directory, &reading.cancel, &on_progress) {
                reading.cancel.check()?;
                return Err(DataError::Invalid(format!(
                    "{url} to {}: {error}; try again, set FLCNN_MIRROR, or pass the path of a copy",
                    directory.display()
                )));
            }
        }
        Ok(if let [(file_name, ..)] = self.files {
            directory.join(file_name)
        } else {
            directory.into()
        })
    }
}

#[cfg(all(test, feature = "download"))]
#[expect(dead_code, reason = "the runtime crate's tests use the other items")]
#[path = "../../../runtime/src/download/mock_server.rs"]
mod mock_server;

#[cfg(all(test, feature = "download"))]
mod tests {
    use std::fs;
    use std::net::TcpListener;

    use super::mock_server::{MockServer, build_response};
    use super::*;

    #[test]
    fn fetch_verifies_the_checksum_and_downloads_once() {
        const ABC_SHA256: &str = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
        let responses = [("404 Not Found", ""), ("200 OK", "abd"), ("200 OK", "abc")];
        let server = MockServer::start(responses.map(|(head, body)| build_response(head, body)));
        let mirror = Some(format!("{}/sets/", server.get_url()));
        let reading = Reading { mirror, ..Reading::default() };
        let files = &[("a.zip", 3, ABC_SHA256)];
        let dataset = NamedDataset { name: "tiny", base_url: "", files, classes: &[] };
        let directory = tempfile::tempdir().unwrap();
        let fetch = || dataset.fetch(directory.path(), &reading);
        for cause in ["404", "checksum mismatch"] {
            let error = fetch().unwrap_err().to_string();
            assert!(error.contains(cause) && error.contains("/sets/tiny/a.zip"), "{error}");
            assert!(!directory.path().join("a.zip").exists());
        }
        assert_eq!(fs::read(fetch().unwrap()).unwrap(), b"abc");
        assert!(server.get_requests()[2].starts_with("get /sets/tiny/a.zip "));
        fetch().expect("the file exists, so the stopped server is not contacted");
    }

    #[test]
    fn cancellation_interrupts_a_download_from_an_unresponsive_server() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mirror = Some(format!("http://{}", listener.local_addr().unwrap()));
        let reading = Reading { mirror, ..Reading::default() };
        let cancel = reading.cancel.clone();
        // The thread's result keeps the connection open.
        let _server_thread = std::thread::spawn(move || (listener.accept(), cancel.cancel()));
        let directory = tempfile::tempdir().unwrap();
        let result = NAMED_DATASETS[0].fetch(directory.path(), &reading);
        assert!(matches!(result, Err(DataError::Cancelled)));
    }
}
