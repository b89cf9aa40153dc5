//! A scripted HTTP server on loopback, for tests.

use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, Mutex};

/// Ends a response after which the connection stays open and idle.
pub const STALL: &str = "<stall>";

pub struct MockServer {
    pub address: SocketAddr,
    requests: Arc<Mutex<Vec<String>>>,
}

impl MockServer {
    /// Answers one connection with each of `responses`, and refuses further connections.
    pub fn start(responses: impl Into<Vec<String>>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = Self { address: listener.local_addr().unwrap(), requests: Arc::default() };
        let requests = server.requests.clone();
        let responses = responses.into();
        std::thread::spawn(move || {
            for response in responses {
                let (mut client, _) = listener.accept().unwrap();
                let lines = BufReader::new(&client).lines().map_while(Result::ok);
                let head = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
                requests.lock().unwrap().push(head.join("\n").to_lowercase());
                client.write_all(response.trim_end_matches(STALL).as_bytes()).ok();
                if response.ends_with(STALL) {
                    std::thread::spawn(move || std::io::copy(&mut client, &mut std::io::sink()));
                }
            }
        });
        server
    }

    pub fn get_url(&self) -> String {
        format!("http://{}", self.address)
    }

    /// Returns the request line and headers of each request, in lowercase.
    pub fn get_requests(&self) -> Vec<String> {
        self.requests.lock().unwrap().clone()
    }

    /// Returns the value of the header `name` in each request, or an empty string.
    pub fn get_header_values(&self, name: &str) -> Vec<String> {
        let prefix = format!("{name}: ");
        let find_value = |request: &String| {
            request.lines().find_map(|line| line.strip_prefix(&prefix)).unwrap_or_default().into()
        };
        self.get_requests().iter().map(find_value).collect()
    }
}

/// `head` is the status and any headers. `Content-Length` is added.
pub fn build_response(head: &str, body: &str) -> String {
    format!("HTTP/1.1 {head}\r\nContent-Length: {}\r\n\r\n{body}", body.len())
}

/// A response that announces `size` bytes and ends after `body`.
pub fn build_truncated_response(size: u64, body: &str) -> String {
    format!("HTTP/1.1 200 OK\r\nContent-Length: {size}\r\n\r\n{body}")
}
