//! Downloads from mock servers and through mock proxies on loopback. No mock has the real file, so
//! each download ends in an error, and the tests check the requests before it.

#[path = "../../../runtime/src/download/mock_server.rs"]
mod mock_server;

use std::io::{Read, Write};
use std::net::TcpListener;

use mock_server::{MockServer, STALL, build_response, build_truncated_response};

use super::*;

const RESNET18_SIZE: u64 = 46_807_446;

/// Downloads `resnet18` from `endpoint`, with no inherited setting of the hub or of a proxy.
fn download_weights(
    directory: &TestDirectory,
    endpoint: &str,
    environment: &[(&str, &str)],
) -> CommandOutput {
    let mut command = directory.build_command("train shapes --recipe resnet18 --img-size 32");
    command.env_clear().env("HOME", directory.path("home")).env("HF_ENDPOINT", endpoint);
    command.env("FLCNN_CACHE", directory.path("cache")).env("CUDA_VISIBLE_DEVICES", "");
    let output = run_to_completion(command.envs(environment.iter().copied()));
    assert_eq!(output.code, 1, "{}", output.stderr);
    output
}

fn build_not_found() -> String {
    build_response("404 Not Found", "")
}

#[test]
fn download_retries_and_resumes_within_and_across_processes() {
    let directory = TestDirectory::new();
    let server = MockServer::start([
        build_response("429 Too Many Requests\r\nRetry-After: 1", ""),
        build_truncated_response(RESNET18_SIZE, "12345") + STALL,
        build_not_found(),
        build_not_found(),
    ]);
    let output =
        download_weights(&directory, &server.get_url(), &[("HF_HUB_DOWNLOAD_TIMEOUT", "2")]);
    output.assert_exit_and_stderr(1, "429 Too Many Requests; retrying in 1s");
    download_weights(&directory, &server.get_url(), &[]).assert_exit_and_stderr(1, "404");
    assert_eq!(server.get_header_values("range"), ["", "", "bytes=5-", "bytes=5-"]);
}

#[test]
fn token_is_not_sent_across_a_redirect() {
    let storage = MockServer::start([build_not_found()]);
    let hub = MockServer::start([
        build_response("307 Temporary Redirect\r\nLocation: /cache", ""),
        build_response(&format!("302 Found\r\nLocation: {}/blob", storage.get_url()), ""),
    ]);
    let output =
        download_weights(&TestDirectory::new(), &hub.get_url(), &[("HF_TOKEN", "mock_token")]);
    assert_eq!(hub.get_header_values("authorization"), ["bearer mock_token", ""]);
    assert_eq!(storage.get_header_values("authorization"), [""]);
    assert!(!output.stderr.contains("mock_token"), "{}", output.stderr);
}

#[test]
fn token_is_not_sent_to_a_dataset_mirror() {
    let directory = TestDirectory::new();
    let mirror = MockServer::start([build_not_found()]);
    let mut command = directory.build_command("check cifar10");
    command
        .env("FLCNN_MIRROR", mirror.get_url())
        .env("no_proxy", "*")
        .env("HF_TOKEN", "mock_token");
    run_to_completion(&mut command).assert_exit_and_stderr(1, "404");
    assert_eq!(mirror.get_header_values("authorization"), [""]);
}

#[test]
fn rejected_token_is_dropped() {
    let hub = MockServer::start([build_response("401 Unauthorized", ""), build_not_found()]);
    download_weights(&TestDirectory::new(), &hub.get_url(), &[("HF_TOKEN", "expired")]);
    assert_eq!(hub.get_header_values("authorization"), ["bearer expired", ""]);
}

#[test]
fn token_sources_have_the_precedence_of_huggingface_hub() {
    let directory = TestDirectory::new();
    fs::create_dir_all(directory.path("home/.cache/huggingface")).unwrap();
    fs::write(directory.path("home/.cache/huggingface/token"), "stored\n").unwrap();
    fs::write(directory.path("home/other"), "other").unwrap();
    let variables = [
        ("HF_TOKEN_PATH", "~/other"),
        ("HUGGING_FACE_HUB_TOKEN", "legacy"),
        ("HF_TOKEN", " current\n"),
        ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1"),
    ];
    let hub = MockServer::start(vec![build_not_found(); variables.len() + 1]);
    for variable_count in 0..=variables.len() {
        download_weights(&directory, &hub.get_url(), &variables[..variable_count]);
    }
    let expected = ["bearer stored", "bearer other", "bearer legacy", "bearer current", ""];
    assert_eq!(hub.get_header_values("authorization"), expected);
}

#[test]
fn cache_variables_have_the_precedence_and_expansion_of_huggingface_hub() {
    let directory = TestDirectory::new();
    let hub = MockServer::start([]);
    let mut environment = vec![("TRANSFORMERS_OFFLINE", "1")];
    for (variable, expected_directory) in [
        (("XDG_CACHE_HOME", ""), "home/.cache/huggingface/hub"),
        (("XDG_CACHE_HOME", "~/xdg"), "home/xdg/huggingface/hub"),
        (("HF_HOME", "~/hf"), "home/hf/hub"),
        (("HUGGINGFACE_HUB_CACHE", "$HOME/legacy"), "home/legacy"),
        (("HF_HUB_CACHE", "${HOME}/current"), "home/current"),
    ] {
        environment.push(variable);
        let expected =
            format!("the file is not in {},", directory.path(expected_directory).display());
        download_weights(&directory, &hub.get_url(), &environment)
            .assert_exit_and_stderr(1, &expected);
    }
}

#[test]
fn proxy_is_selected_by_the_scheme_of_each_redirect() {
    let origin = MockServer::start([build_not_found()]);
    let socks_proxy = MockServer::start([]);
    let redirect = format!("302 Found\r\nLocation: https://{}/blob", origin.address);
    let http_proxy = MockServer::start([build_response(&redirect, "")]);
    let https_proxy = MockServer::start([build_response("403 Forbidden", "")]);
    let environment = [
        ("all_proxy", &*format!("socks5://{}", socks_proxy.address)),
        ("http_proxy", &http_proxy.get_url()),
        ("HTTPS_PROXY", &https_proxy.get_url()),
    ];
    download_weights(&TestDirectory::new(), &origin.get_url(), &environment)
        .assert_exit_and_stderr(1, "403");
    assert!(http_proxy.get_requests()[0].starts_with(&format!("get {}/timm/", origin.get_url())));
    assert!(https_proxy.get_requests()[0].starts_with(&format!("connect {} ", origin.address)));
    assert!(origin.get_requests().is_empty());
}

#[test]
fn socks_proxy_is_used() {
    let origin = MockServer::start([build_not_found()]);
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let proxy_url = format!("socks4://{}", listener.local_addr().unwrap());
    let proxy = std::thread::spawn(move || {
        let (mut client, _) = listener.accept().unwrap();
        // Version, command, port, IPv4 address and an empty user name.
        let mut request = [0; 9];
        client.read_exact(&mut request).unwrap();
        client.write_all(&[0, 0x5a, 0, 0, 0, 0, 0, 0]).unwrap();
        client.read_exact(&mut [0; 4]).unwrap();
        client.write_all(build_response("410 Gone", "").as_bytes()).unwrap();
        client.read_to_end(&mut Vec::new()).ok();
        u16::from_be_bytes([request[2], request[3]])
    });
    download_weights(&TestDirectory::new(), &origin.get_url(), &[("ALL_PROXY", &proxy_url)])
        .assert_exit_and_stderr(1, "410 Gone");
    assert_eq!(proxy.join().unwrap(), origin.address.port());
}

#[test]
fn unusable_proxy_is_an_error_unless_no_proxy_exempts_the_host() {
    let directory = TestDirectory::new();
    let origin = MockServer::start([build_not_found()]);
    let refusing_proxy =
        MockServer::start([build_response("407 Proxy Authentication Required", "")]);
    let invalid_url = format!("ftp://user:mock_password@{}", refusing_proxy.address);
    for (proxy_url, expected) in
        [(&invalid_url, "http_proxy is invalid"), (&refusing_proxy.get_url(), "407")]
    {
        let output = download_weights(&directory, &origin.get_url(), &[("http_proxy", proxy_url)]);
        output.assert_exit_and_stderr(1, expected);
        assert!(!output.stderr.contains("mock_password") && origin.get_requests().is_empty());
    }
    let environment = [("http_proxy", &*invalid_url), ("no_proxy", "example.test, localhost")];
    let endpoint = format!("http://localhost:{}", origin.address.port());
    download_weights(&directory, &endpoint, &environment).assert_exit_and_stderr(1, "404");
}
