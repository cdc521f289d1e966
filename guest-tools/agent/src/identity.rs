//! What makes a copy of a VM a machine of its own, and the agent's answer to it.

use std::fmt;
use std::io::{self, ErrorKind};

use crate::message::{VERSION, words_of};

/// Linux's limit on a host name.
const MAX_NAME_BYTES: usize = 64;
/// So many fit in a line.
const MAX_CARDS: usize = 24;

/// A card's address.
type Mac = [u8; 6];

/// From the host: who the guest is from now on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    id: u64,
    name: String,
    macs: Vec<(Mac, Mac)>,
    entropy: [u8; 32],
}

impl Identity {
    /// `macs` pairs each old address with its new one. The agent does not act again on the `id` that
    /// it last saw, and a copy remembers its original's, so pick it at random.
    ///
    /// A name has up to 64 ASCII letters, digits, `-`, `_` and `.`, and with none the guest keeps its own.
    /// There are at most 24 pairs.
    pub fn new(id: u64, name: &str, macs: &[(Mac, Mac)], entropy: [u8; 32]) -> io::Result<Self> {
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
        let problem = if name.len() > MAX_NAME_BYTES || !name.bytes().all(is_plain) {
            format!("{name:?} cannot be a host name")
        } else if macs.len() > MAX_CARDS {
            format!(
                "an identity has up to {MAX_CARDS} cards, not {}",
                macs.len()
            )
        } else {
            let (name, macs) = (name.to_owned(), macs.to_vec());
            return Ok(Self {
                id,
                name,
                macs,
                entropy,
            });
        };
        Err(io::Error::new(ErrorKind::InvalidInput, problem))
    }

    /// What its [`Receipt`] repeats.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// The new host name, or nothing.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Each old address with its new one.
    pub fn macs(&self) -> &[(Mac, Mac)] {
        &self.macs
    }

    /// Random bytes that no other guest gets.
    pub fn entropy(&self) -> &[u8; 32] {
        &self.entropy
    }

    pub(crate) fn body(&self) -> String {
        let pair = |(old, new): &(Mac, Mac)| format!("{}:{}", to_hex(old), to_hex(new));
        let macs = self.macs.iter().map(pair).collect::<Vec<_>>().join(",");
        let (id, name, entropy) = (self.id, &self.name, to_hex(&self.entropy));
        format!("{VERSION} identity id={id} name={name} macs={macs} entropy={entropy}")
    }

    pub(crate) fn parse(body: &str) -> Option<Self> {
        let (_, value) = words_of(body).filter(|(kind, _)| *kind == "identity")?;
        let pair = |pair: &str| {
            let (old, new) = pair.split_once(':')?;
            from_hex(old).zip(from_hex(new))
        };
        let macs = value("macs").unwrap_or_default().split_terminator(',');
        let macs: Vec<_> = macs.map(pair).collect::<Option<_>>()?;
        let (id, entropy) = (value("id")?.parse().ok()?, from_hex(value("entropy")?)?);
        Self::new(id, value("name")?, &macs, entropy).ok()
    }
}

/// From the guest: how taking an [`Identity`] went. Each part has Linux's error number, or 0.
///
/// It displays as what failed, in words that the guest does not choose.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Receipt {
    /// The identity's.
    pub id: u64,
    /// Of setting the host name.
    pub name_errno: u16,
    /// Of the first card that could not be changed.
    pub mac_errno: u16,
    /// Of reseeding the kernel's random numbers.
    pub entropy_errno: u16,
}

impl Receipt {
    /// Whether nothing failed.
    pub fn is_success(&self) -> bool {
        [self.name_errno, self.mac_errno, self.entropy_errno] == [0; 3]
    }

    pub(crate) fn body(self) -> String {
        let Self {
            id,
            name_errno,
            mac_errno,
            entropy_errno,
        } = self;
        format!(
            "{VERSION} receipt id={id} name_errno={name_errno} mac_errno={mac_errno} \
             entropy_errno={entropy_errno}"
        )
    }

    pub(crate) fn parse(body: &str) -> Option<Self> {
        let (_, value) = words_of(body).filter(|(kind, _)| *kind == "receipt")?;
        Some(Self {
            id: value("id")?.parse().ok()?,
            name_errno: value("name_errno")?.parse().ok()?,
            mac_errno: value("mac_errno")?.parse().ok()?,
            entropy_errno: value("entropy_errno")?.parse().ok()?,
        })
    }
}

impl fmt::Display for Receipt {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_success() {
            return out.write_str("nothing failed");
        }
        let parts = [
            ("set the host name", self.name_errno),
            ("change a card's address", self.mac_errno),
            ("reseed the random numbers", self.entropy_errno),
        ];
        let failures = (parts.into_iter().filter(|&(_, errno)| errno != 0)).map(|(what, errno)| {
            format!(
                "cannot {what}: {}",
                io::Error::from_raw_os_error(errno.into())
            )
        });
        out.write_str(&failures.collect::<Vec<_>>().join("; "))
    }
}

fn to_hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn from_hex<const N: usize>(text: &str) -> Option<[u8; N]> {
    let digit = |byte: u8| u8::try_from(char::from(byte).to_digit(16)?).ok();
    let (pairs, []) = text.as_bytes().as_chunks() else {
        return None;
    };
    let bytes = pairs
        .iter()
        .map(|&[high, low]| Some(digit(high)? << 4 | digit(low)?));
    bytes.collect::<Option<Vec<u8>>>()?.try_into().ok()
}
