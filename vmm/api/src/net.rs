//! A VM's network cards.

use std::fmt;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::num::NonZeroU16;
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};

use crate::name::Name;

/// A network card, written `tap=NAME` or `user`, and then any options.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Net {
    /// The host's end.
    pub link: Link,
    /// With none, the card gets one that follows from its VM's name.
    pub mac: Option<Mac>,
}

/// What a card is connected to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Link {
    /// The tap device of this name.
    Tap(String),
    /// A network inside QEMU, which reaches out as the host does.
    User(Vec<Forward>),
}

/// A port of the host that leads to one of the guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Forward {
    protocol: &'static str,
    host: SocketAddrV4,
    guest_port: u16,
}

/// A card's Ethernet address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mac(pub [u8; 6]);

impl Net {
    /// The tap device's name, if it is on one.
    pub fn tap(&self) -> Option<&str> {
        match &self.link {
            Link::Tap(name) => Some(name),
            Link::User(_) => None,
        }
    }

    /// The ports that lead to it.
    pub fn forwards(&self) -> &[Forward] {
        match &self.link {
            Link::Tap(_) => &[],
            Link::User(forwards) => forwards,
        }
    }
}

impl FromStr for Net {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (mut links, mut mac, mut forwards) = (Vec::new(), None, Vec::new());
        for part in text.split(',').map(str::trim).filter(|it| !it.is_empty()) {
            match part.split_once('=').unwrap_or((part, "")) {
                ("user", "") => links.push(None),
                ("tap", name) => {
                    ensure!(
                        name.len() < libc::IFNAMSIZ && name.parse::<Name>().is_ok(),
                        "write tap=NAME, with up to 15 ASCII letters, digits, '-', '_' and '.'"
                    );
                    links.push(Some(name.to_owned()));
                }
                ("mac", value) => ensure!(mac.replace(value.parse()?).is_none(), "give one mac="),
                ("forward" | "hostfwd", value) => forwards.push(value.parse()?),
                ("vfio" | "vdpa" | "vhost-vdpa" | "vhost-user" | "vhost_user", _) => bail!(
                    "VFIO, vDPA and vhost-user are refused because they write guest memory past \
                     write protection; write tap=NAME"
                ),
                _ => bail!(
                    "{part:?} is unknown; write tap=NAME or user, and then any of mac=ADDRESS and \
                     forward=HOST_PORT:GUEST_PORT"
                ),
            }
        }
        let link = match &links[..] {
            [None] => Link::User(forwards),
            [Some(name)] if forwards.is_empty() => Link::Tap(name.clone()),
            [Some(_)] => bail!("only user networking forwards ports; a tap needs none"),
            _ => bail!("a card is on one of tap=NAME and user"),
        };
        Ok(Self { link, mac })
    }
}

impl fmt::Display for Net {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.tap() {
            Some(name) => write!(f, "tap={name}")?,
            None => write!(f, "user")?,
        }
        (self.forwards().iter()).try_for_each(|it| write!(f, ",hostfwd={it}"))?;
        self.mac.map_or(Ok(()), |mac| write!(f, ",mac={mac}"))
    }
}

/// `[tcp:|udp:][ADDRESS:]HOST_PORT:GUEST_PORT`, which takes QEMU's `tcp::2222-:22` too. With no
/// address, only the host itself can connect.
impl FromStr for Forward {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let mut parts = text.rsplit(':');
            let mut port = || {
                parts
                    .next()?
                    .trim_end_matches('-')
                    .parse::<NonZeroU16>()
                    .ok()
            };
            let (guest_port, host_port) = (port()?.get(), port()?.get());
            let (mut protocol, mut address) = ("tcp", Ipv4Addr::LOCALHOST);
            for part in parts {
                match part {
                    "" | "tcp" | "localhost" => {}
                    "udp" => protocol = "udp",
                    _ => address = part.parse().ok()?,
                }
            }
            Some(Self {
                protocol,
                host: SocketAddrV4::new(address, host_port),
                guest_port,
            })
        };
        parse().with_context(|| {
            format!(
                "cannot forward {text:?}; write [udp:][IPV4_ADDRESS:]HOST_PORT:GUEST_PORT with \
                 ports from 1 to 65535, such as 2222:22"
            )
        })
    }
}

/// As QEMU spells it.
impl fmt::Display for Forward {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}-:{}", self.protocol, self.host, self.guest_port)
    }
}

impl Mac {
    /// A locally administered address that is different for each VM and card.
    pub(crate) fn derived(vm: &Name, card: &str) -> Self {
        // FNV-1a, because a guest must keep its address whichever compiler built Bellows.
        let text = vm.as_str().bytes().chain([0]).chain(card.bytes());
        let hash = text.fold(0xcbf2_9ce4_8422_2325_u64, |hash, byte| {
            (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
        });
        let [a, b, c, d, e, ..] = hash.to_le_bytes();
        Self([0x02, a, b, c, d, e])
    }
}

impl FromStr for Mac {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut bytes = [0; 6];
        hex::decode_to_slice(text.replace([':', '-', '.'], ""), &mut bytes)
            .ok()
            .with_context(|| format!("mac={text} is no address such as 52:54:00:12:34:56"))?;
        ensure!(
            bytes[0] & 1 == 0 && bytes != [0; 6],
            "mac={text} is a multicast address, or all zeros, and no card can have that"
        );
        Ok(Self(bytes))
    }
}

impl fmt::Display for Mac {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.map(|byte| format!("{byte:02x}")).join(":"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_spelling_gives_the_same_card_and_survives_printing() {
        const SSH: &str = "user,hostfwd=tcp:127.0.0.1:2222-:22";
        const TAP: &str = "tap=tap0,mac=52:54:00:ab:cd:ef";
        for (text, printed) in [
            ("tap=tap0", "tap=tap0"),
            ("mac=52-54-00-AB-CD-EF, tap=tap0,", TAP),
            ("tap=tap0,mac=5254.00ab.cdef", TAP),
            ("user", "user"),
            ("user,forward=2222:22", SSH),
            ("user,forward=localhost:2222:22", SSH),
            ("user,hostfwd=tcp::2222-:22", SSH),
            (
                "user,forward=udp:0.0.0.0:53:53",
                "user,hostfwd=udp:0.0.0.0:53-:53",
            ),
        ] {
            let net: Net = text.parse().unwrap();
            assert_eq!(net.to_string(), printed);
            assert_eq!(printed.parse::<Net>().unwrap(), net);
        }
    }

    #[test]
    fn each_mistake_is_named() {
        for (text, words) in [
            ("tap0", "write tap=NAME or user"),
            ("tap=", "up to 15"),
            ("tap=0123456789abcdef", "up to 15"),
            ("tap=a,script=x", "\"script=x\" is unknown"),
            ("vdpa=x", "write protection"),
            ("mac=52:54:00:12:34:56", "one of tap=NAME and user"),
            ("user,tap=a", "one of tap=NAME and user"),
            ("user,mac=52:54:00", "no address"),
            ("user,mac=01:00:5e:00:00:01", "multicast"),
            ("tap=a,forward=1:1", "only user networking"),
            ("user,forward=22", "such as 2222:22"),
            ("user,forward=0:22", "1 to 65535"),
        ] {
            let error = format!("{:#}", text.parse::<Net>().unwrap_err());
            assert!(error.contains(words), "{text}: {error}");
        }
    }
}
