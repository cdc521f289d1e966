//! Another daemon's address, as people write it.

use std::fmt;
use std::net::Ipv6Addr;
use std::num::NonZeroU16;

use anyhow::{Context, Result, bail, ensure};

#[derive(Debug, PartialEq, Eq)]
pub struct Address {
    /// A name or an IP address, without brackets.
    pub host: String,
    pub port: u16,
    /// What its scheme says, if it has one.
    pub tls: Option<bool>,
}

impl Address {
    /// Takes `HOST`, `HOST:PORT`, and either as a URL. One with no port gets `usual_port`.
    pub fn parse(text: &str, usual_port: Option<u16>) -> Result<Self> {
        let text = text.trim().to_ascii_lowercase();
        // No message repeats the text, which may have a password in it.
        let (tls, rest) = match text.split_once("://") {
            None => (None, &*text),
            Some(("https", rest)) => (Some(true), rest),
            Some(("http", rest)) => (Some(false), rest),
            Some(_) => bail!("another daemon is reached by https, or on loopback by http"),
        };
        let rest = rest.trim_end_matches('/');
        let (host, port) = match rest.rsplit_once(':') {
            Some((host, port)) if rest.parse::<Ipv6Addr>().is_err() && !rest.ends_with(']') => {
                (host, Some(port))
            }
            _ => (rest, None),
        };
        let bare = host.strip_prefix('[').and_then(|it| it.strip_suffix(']'));
        let is_name = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        ensure!(
            bare.unwrap_or(host).parse::<Ipv6Addr>().is_ok()
                || (!host.is_empty() && host.chars().all(is_name)),
            "write the other daemon as HOST, HOST:PORT or https://HOST:PORT, with no user or path"
        );
        let port = match port {
            Some(port) => (port.parse::<NonZeroU16>().ok())
                .context("a port is 1 to 65535, and no path follows it")?
                .get(),
            None => (tls.map(|tls| if tls { 443 } else { 80 }).or(usual_port))
                .context("write HOST:PORT, since this daemon has no port of its own to go by")?,
        };
        let host = bare.unwrap_or(host).to_owned();
        Ok(Self { host, port, tls })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.contains(':') {
            true => write!(f, "[{}]:{}", self.host, self.port),
            false => write!(f, "{}:{}", self.host, self.port),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_spelling_is_understood() {
        for (text, printed, tls) in [
            ("b", "b:7700", None),
            (" Host-B.example:1\n", "host-b.example:1", None),
            ("HTTPS://192.0.2.1:8/", "192.0.2.1:8", Some(true)),
            ("https://b", "b:443", Some(true)),
            ("http://localhost:9", "localhost:9", Some(false)),
            ("::1", "[::1]:7700", None),
            ("[::1]", "[::1]:7700", None),
            ("[2001:db8::1]:5", "[2001:db8::1]:5", None),
        ] {
            let address = Address::parse(text, Some(7700)).unwrap();
            assert_eq!((&*address.to_string(), address.tls), (printed, tls));
        }
    }

    #[test]
    fn each_mistake_is_named_and_no_password_is_repeated() {
        for (text, words) in [
            ("", "HOST:PORT"),
            ("b", "no port of its own"),
            ("b:0", "1 to 65535"),
            ("b:1/v1", "no path"),
            ("[b]:1", "HOST:PORT"),
            ("ssh://b", "https"),
            ("https://me:secret@b:1", "no user"),
            ("https://me:secret@b", "port"),
        ] {
            let error = Address::parse(text, None).unwrap_err().to_string();
            assert!(
                error.contains(words) && !error.contains("secret"),
                "{text}: {error}"
            );
        }
    }
}
