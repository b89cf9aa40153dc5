//! One attempt at a download: the HTTP request, its redirects and its body. It touches no file.

use std::fmt::Display;
use std::io::{self, ErrorKind, Read};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::{Duration, SystemTime};

use iri_string::types::{UriReferenceStr, UriStr};
use ureq::Body;
use ureq::http::{HeaderMap, Response, StatusCode, Uri};
use ureq::tls::{RootCerts, TlsConfig};

use super::proxy::select_proxy;

/// A firewall may drop packets without a response, and `auto` then continues without the file.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REDIRECTS: usize = 10;

/// A request for the bytes from `offset` to `size` of the file at `url`.
pub struct Transfer {
    pub url: String,
    pub token: Option<String>,
    pub offset: u64,
    pub size: u64,
    pub read_timeout: Duration,
}

pub enum Event {
    /// `bytes` belong at `offset` in the file. A server that ignores `Range` starts at 0.
    Chunk {
        offset: u64,
        bytes: Vec<u8>,
    },
    Finished(Result<(), Failure>),
}

pub struct Failure {
    pub cause: String,
    pub recovery: Recovery,
}

/// How another attempt could succeed.
pub enum Recovery {
    Impossible,
    /// The failure is transient. The delay is the minimum that the server requested.
    RetryAfter(Duration),
    /// No server responded, which is transient only if one did before.
    RetryIfReachable,
    /// The server rejected the credentials.
    RetryAnonymously,
}

impl Failure {
    fn from_permanent(cause: impl Display) -> Self {
        Self { cause: cause.to_string(), recovery: Recovery::Impossible }
    }

    fn from_transient(cause: impl Display) -> Self {
        Self { cause: cause.to_string(), recovery: Recovery::RetryAfter(Duration::ZERO) }
    }

    fn from_request_error(error: ureq::Error) -> Self {
        use ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, UnexpectedEof};
        let is_disconnect = matches!(&error, ureq::Error::Io(error)
            if matches!(error.kind(), BrokenPipe | ConnectionAborted | ConnectionReset | UnexpectedEof));
        if is_disconnect {
            return Self::from_transient(error);
        }
        Self { cause: error.to_string(), recovery: Recovery::RetryIfReachable }
    }

    fn from_response(response: &Response<Body>) -> Self {
        let status = response.status();
        let recovery = match status.as_u16() {
            401 => Recovery::RetryAnonymously,
            408 | 429 | 500 | 502 | 503 | 504 => {
                let delay = parse_retry_delay(status, response.headers());
                Recovery::RetryAfter(delay.unwrap_or_default())
            }
            _ => Recovery::Impossible,
        };
        Self { cause: format!("HTTP status {status}"), recovery }
    }
}

impl Transfer {
    /// Runs on another thread, so that a stalled server cannot delay a cancel. The thread exits
    /// after [`Event::Finished`], or at its next event once the receiver is dropped.
    pub fn spawn(self) -> io::Result<Receiver<Event>> {
        let (sender, receiver) = mpsc::sync_channel(16);
        std::thread::Builder::new().name("download".into()).spawn(move || {
            let result = self.follow_redirects().and_then(|body| self.read_body(body, &sender));
            sender.send(Event::Finished(result)).ok();
        })?;
        Ok(receiver)
    }

    /// `ureq` would keep the first URL's proxy after a redirect to another scheme.
    fn follow_redirects(&self) -> Result<Response<Body>, Failure> {
        let mut url = self.url.clone();
        let mut token = self.token.as_deref();
        for _ in 0..=MAX_REDIRECTS {
            let response = self.send_request(&url, token.take())?;
            match get_header(response.headers(), "location") {
                Some(location) if response.status().is_redirection() => {
                    url = resolve_location(&url, location).ok_or_else(|| {
                        Failure::from_permanent(format!("invalid redirect to {location:?}"))
                    })?;
                }
                _ => return Ok(response),
            }
        }
        Err(Failure::from_permanent(format!("more than {MAX_REDIRECTS} redirects")))
    }

    fn send_request(&self, url: &str, token: Option<&str>) -> Result<Response<Body>, Failure> {
        let url: Uri = url.parse().map_err(Failure::from_permanent)?;
        let proxy = select_proxy(&url).map_err(Failure::from_permanent)?;
        // Unit tests reach their mock servers directly, whatever proxy the environment sets.
        let proxy = proxy.filter(|_| !cfg!(test));
        // The system's root certificates include those that a company has installed.
        let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build();
        let config = ureq::Agent::config_builder()
            .tls_config(tls)
            .proxy(proxy.as_ref().map(|(_, proxy)| proxy.clone()))
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(self.read_timeout))
            .http_status_as_error(false)
            .max_redirects(0);
        let mut request = config.build().new_agent().get(url);
        if let Some(token) = token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        if self.offset > 0 {
            request = request.header("Range", format!("bytes={}-", self.offset));
        }
        request.call().map_err(|error| {
            let mut failure = Failure::from_request_error(error);
            if let Some((name, proxy)) = proxy {
                failure.cause += &format!(" (proxy {}:{} from {name})", proxy.host(), proxy.port());
            }
            failure
        })
    }

    fn read_body(
        &self,
        response: Response<Body>,
        sender: &SyncSender<Event>,
    ) -> Result<(), Failure> {
        let mut offset = match response.status() {
            StatusCode::OK => 0,
            StatusCode::PARTIAL_CONTENT => {
                let start = parse_range_start(response.headers());
                start.filter(|&start| start <= self.offset).ok_or_else(|| {
                    let expected = self.offset;
                    Failure::from_permanent(format!(
                        "expected a Content-Range from byte {expected}"
                    ))
                })?
            }
            // The server's file is shorter than `size`, which the checksum then reports.
            StatusCode::RANGE_NOT_SATISFIABLE => return Ok(()),
            _ => return Err(Failure::from_response(&response)),
        };
        let is_entire_file =
            response.status() == StatusCode::OK && response.body().content_length().is_some();
        let mut body = response.into_body().into_reader().take(self.size - offset);
        let mut buffer = vec![0; 1 << 16];
        while let byte_count @ 1.. = body.read(&mut buffer).map_err(Failure::from_transient)? {
            let chunk = Event::Chunk { offset, bytes: buffer[..byte_count].to_vec() };
            sender.send(chunk).map_err(Failure::from_permanent)?;
            offset += byte_count as u64;
        }
        if offset < self.size && !is_entire_file {
            let cause = format!("the response ended at byte {offset} of {}", self.size);
            return Err(Failure::from_transient(cause));
        }
        Ok(())
    }
}

fn get_header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

fn resolve_location(base_url: &str, location: &str) -> Option<String> {
    let base_url = UriStr::new(base_url).ok()?.to_absolute();
    Some(UriReferenceStr::new(location).ok()?.resolve_against(base_url).to_string())
}

/// Parses `Content-Range: bytes START-END/SIZE`.
fn parse_range_start(headers: &HeaderMap) -> Option<u64> {
    get_header(headers, "content-range")?.strip_prefix("bytes ")?.split_once('-')?.0.parse().ok()
}

/// Parses `Retry-After`, in seconds or as a date. Hugging Face instead sends the seconds until the
/// quota resets as the parameter `t` of `RateLimit`, which is relevant only to status 429.
fn parse_retry_delay(status: StatusCode, headers: &HeaderMap) -> Option<Duration> {
    let parse_seconds = |text: &str| text.parse().ok().map(Duration::from_secs);
    let parse_date = |text| httpdate::parse_http_date(text).ok();
    if let Some(value) = get_header(headers, "retry-after") {
        // Relative to the server's clock, since the local clock may differ.
        let now = get_header(headers, "date").and_then(parse_date).unwrap_or_else(SystemTime::now);
        return parse_seconds(value).or_else(|| parse_date(value)?.duration_since(now).ok());
    }
    let quota =
        get_header(headers, "ratelimit").filter(|_| status == StatusCode::TOO_MANY_REQUESTS)?;
    parse_seconds(quota.split([';', ',']).find_map(|item| item.trim().strip_prefix("t="))?)
}
