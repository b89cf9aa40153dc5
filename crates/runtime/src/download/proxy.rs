//! Selects the proxy for a URL from the environment. `ureq`'s own selection ignores the URL's
//! scheme, and connects directly if a variable is invalid.

use proxyvars::NoProxy;
use ureq::Proxy;
use ureq::http::Uri;

/// Returns the proxy for `url`, and the name of the variable that configures it.
pub fn select_proxy(url: &Uri) -> Result<Option<(String, Proxy)>, String> {
    let no_proxy = read_variable("no_proxy").map(|(_, hosts)| NoProxy::from(hosts.to_lowercase()));
    if no_proxy.is_some_and(|no_proxy| no_proxy.matches(&url.to_string().to_lowercase())) {
        return Ok(None);
    }
    let scheme_variable = format!("{}_proxy", url.scheme_str().unwrap_or_default());
    let Some((name, value)) =
        read_variable(&scheme_variable).or_else(|| read_variable("all_proxy"))
    else {
        return Ok(None);
    };
    // The message omits `value`, which may contain a password.
    let proxy = Proxy::new(value.trim()).map_err(|_| {
        format!(
            "{name} is invalid: expected an http, https, socks4, socks4a, socks5 or socks5h URL"
        )
    })?;
    Ok(Some((name, proxy)))
}

/// Returns the name and value of the non-empty variable `lowercase_name`, or of its uppercase form.
fn read_variable(lowercase_name: &str) -> Option<(String, String)> {
    [lowercase_name.into(), lowercase_name.to_uppercase()].into_iter().find_map(|name| {
        let value = std::env::var_os(&name).filter(|value| !value.is_empty())?;
        Some((name, value.to_string_lossy().into_owned()))
    })
}
