//! The environment variables of `huggingface_hub`, with its precedence and its path expansion.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use flcnn_runtime::DEFAULT_READ_TIMEOUT;

pub fn get_endpoint() -> String {
    let endpoint = read_text("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
    endpoint.trim_end_matches('/').into()
}

pub fn get_cache_directory() -> Option<PathBuf> {
    read_path("HF_HUB_CACHE")
        .or_else(|| read_path("HUGGINGFACE_HUB_CACHE"))
        .or_else(|| Some(get_home_directory()?.join("hub")))
}

/// Returns the name of the variable that forbids downloads, if one does.
pub fn find_offline_variable() -> Option<&'static str> {
    let names = ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"];
    names.into_iter().find(|name| read_variable(name).is_some()).filter(|name| is_enabled(name))
}

pub fn get_read_timeout() -> Duration {
    let seconds = read_text("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|text| text.parse::<u32>().ok());
    let seconds = seconds.filter(|&seconds| seconds > 0);
    seconds.map_or(DEFAULT_READ_TIMEOUT, |seconds| Duration::from_secs(seconds.into()))
}

/// Returns the token from the environment, or else the one that `hf auth login` stored.
pub fn read_token() -> Option<String> {
    if is_enabled("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
        return None;
    }
    let read_token_file = || {
        let path = read_path("HF_TOKEN_PATH").or_else(|| Some(get_home_directory()?.join("token")));
        std::fs::read_to_string(path?).ok()
    };
    let token = read_text("HF_TOKEN")
        .or_else(|| read_text("HUGGING_FACE_HUB_TOKEN"))
        .or_else(read_token_file)?;
    Some(token.trim().replace(['\r', '\n'], "")).filter(|token| !token.is_empty())
}

fn get_home_directory() -> Option<PathBuf> {
    read_path("HF_HOME")
        .or_else(|| Some(read_path("XDG_CACHE_HOME")?.join("huggingface")))
        .or_else(|| Some(dirs::home_dir()?.join(".cache/huggingface")))
}

fn is_enabled(name: &str) -> bool {
    read_text(name)
        .is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
}

/// Expands `~`, `$NAME` and `${NAME}`, because no shell expands them in a Dockerfile or a systemd unit.
fn read_path(name: &str) -> Option<PathBuf> {
    let value = read_variable(name)?;
    let Some(text) = value.to_str() else { return Some(value.into()) };
    let get_user_home = || dirs::home_dir()?.into_os_string().into_string().ok();
    let expanded = shellexpand::full_with_context_no_errors(text, get_user_home, read_text);
    Some(expanded.into_owned().into())
}

fn read_text(name: &str) -> Option<String> {
    read_variable(name)?.into_string().ok()
}

fn read_variable(name: &str) -> Option<OsString> {
    std::env::var_os(name).filter(|value| !value.is_empty())
}
