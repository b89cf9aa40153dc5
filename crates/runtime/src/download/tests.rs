use std::fs;
use std::path::PathBuf;
use std::sync::Mutex;

use super::mock_server::{MockServer, STALL, build_response, build_truncated_response};
use super::*;

const ABC_SHA256: &str = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";

/// Downloads a file whose expected content is `abc`.
struct Client {
    directory: tempfile::TempDir,
    read_timeout: Duration,
    cancel_on_retry: bool,
    retry_delays: Mutex<Vec<Duration>>,
}

impl Client {
    fn new() -> Self {
        Self {
            directory: tempfile::tempdir().unwrap(),
            read_timeout: DEFAULT_READ_TIMEOUT,
            cancel_on_retry: false,
            retry_delays: Mutex::default(),
        }
    }

    fn get_path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    fn download_file(&self, server: &MockServer) -> Result<String, String> {
        let cancel = Cancel::default();
        let progress = |progress: DownloadProgress| {
            if let DownloadProgress::Retrying { delay, .. } = progress {
                self.retry_delays.lock().unwrap().push(delay);
                if self.cancel_on_retry {
                    cancel.cancel();
                }
            }
        };
        let download = Download {
            url: &format!("{}/files/abc", server.get_url()),
            size: 3,
            sha256: ABC_SHA256,
            token: None,
            read_timeout: self.read_timeout,
        };
        let path = self.get_path("abc");
        let result = download.save_as(&path, self.directory.path(), &cancel, &progress);
        assert_eq!(result.is_ok(), path.exists());
        result.and_then(|()| fs::read_to_string(path)).map_err(|error| error.to_string())
    }
}

fn build_partial_response(range: &str, body: &str) -> String {
    build_response(&format!("206 Partial Content\r\nContent-Range: bytes {range}/3"), body)
}

#[test]
fn truncated_and_stalled_responses_resume_at_the_missing_byte() {
    for first_response in [
        build_truncated_response(3, "a"),
        build_truncated_response(3, "a") + STALL,
        "HTTP/1.1 200 OK\r\nConnection: close\r\n\r\na".into(),
    ] {
        let client = Client { read_timeout: Duration::from_secs(2), ..Client::new() };
        let server = MockServer::start([
            first_response,
            build_partial_response("1-1", "b"),
            build_partial_response("2-2", "c"),
        ]);
        assert_eq!(client.download_file(&server).unwrap(), "abc");
        assert_eq!(server.get_header_values("range"), ["", "bytes=1-", "bytes=2-"]);
        assert_eq!(client.directory.path().read_dir().unwrap().count(), 1);
    }
}

#[test]
fn incomplete_file_of_an_earlier_process_is_resumed_or_replaced() {
    let entire_file = || build_response("200 OK", "abc");
    let last_byte = || build_partial_response("2-2", "c");
    for (incomplete, responses, expected_ranges) in [
        ("ab", vec![last_byte()], vec!["bytes=2-"]),
        ("ab", vec![entire_file()], vec!["bytes=2-"]),
        ("xy", vec![last_byte(), entire_file()], vec!["bytes=2-", ""]),
        ("abc", vec![], vec![]),
        ("abcd", vec![entire_file()], vec![""]),
    ] {
        let client = Client::new();
        fs::write(client.get_path("abc.incomplete"), incomplete).unwrap();
        let server = MockServer::start(responses);
        assert_eq!(client.download_file(&server).unwrap(), "abc", "{incomplete}");
        assert_eq!(server.get_header_values("range"), expected_ranges, "{incomplete}");
    }
}

#[test]
fn retry_delay_follows_the_response_headers_and_can_be_cancelled() {
    let dates = "Date: Sun, 06 Nov 1994 08:49:00 GMT\r\nRetry-After: Sun, 06 Nov 1994 08:49:37 GMT";
    for (head, expected_seconds) in [
        ("429 Too Many Requests\r\nRetry-After: 120", 120.0),
        (&format!("503 Service Unavailable\r\n{dates}"), 37.0),
        ("429 Too Many Requests\r\nRateLimit: \"resolvers\";r=0;t=55", 55.0),
        ("502 Bad Gateway\r\nRateLimit: \"resolvers\";r=9;t=55", 0.5),
        ("503 Service Unavailable\r\nRetry-After: soon", 0.5),
    ] {
        let client = Client { cancel_on_retry: true, ..Client::new() };
        let server = MockServer::start([build_response(head, "")]);
        assert_eq!(client.download_file(&server).unwrap_err(), "interrupted");
        let expected = [Duration::from_secs_f64(expected_seconds)];
        assert_eq!(*client.retry_delays.lock().unwrap(), expected, "{head}");
    }
}

#[test]
fn retries_back_off_exponentially_up_to_a_limit() {
    let client = Client::new();
    let server = MockServer::start(vec![build_response("503 Service Unavailable", ""); 6]);
    let error = client.download_file(&server).unwrap_err();
    assert_eq!(error, "HTTP status 503 Service Unavailable, after 4 retries");
    let expected = [500, 1000, 2000, 4000].map(Duration::from_millis);
    assert_eq!(*client.retry_delays.lock().unwrap(), expected);
}

#[test]
fn permanent_failures_are_not_retried() {
    let max_delay = format!("429 Too Many Requests\r\nRetry-After: {}", u64::MAX);
    for (responses, expected) in [
        (vec![build_response("404 Not Found", "")], "404"),
        (vec![build_response("401 Unauthorized", "")], "401"),
        (vec![build_response("200 OK", "abd")], "checksum mismatch"),
        (vec![build_response(&max_delay, "")], "retry delay"),
        (vec![build_partial_response("1-2", "bc")], "Content-Range from byte 0"),
        (vec![build_response("302 Found\r\nLocation: abc", ""); 11], "more than 10 redirects"),
    ] {
        let client = Client::new();
        let error = client.download_file(&MockServer::start(responses)).unwrap_err();
        assert!(error.contains(expected), "{error}");
        assert!(client.retry_delays.lock().unwrap().is_empty(), "{expected}");
    }
}

#[test]
fn redirects_are_resolved_and_keep_the_range() {
    let client = Client::new();
    fs::write(client.get_path("abc.incomplete"), "a").unwrap();
    let storage = MockServer::start([build_partial_response("1-2", "bc")]);
    let server = MockServer::start([
        build_response("307 Temporary Redirect\r\nLocation: ../cache/abc?etag=%221%22", ""),
        build_response(&format!("302 Found\r\nLocation: {}/blob", storage.get_url()), "moved"),
    ]);
    assert_eq!(client.download_file(&server).unwrap(), "abc");
    assert!(server.get_requests()[1].starts_with("get /cache/abc?etag=%221%22 "));
    assert_eq!(storage.get_header_values("range"), ["bytes=1-"]);
}
