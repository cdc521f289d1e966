//! Sizes as people write them. Every unit is binary: `1M`, `1mb` and `1MiB` are all 2^20 bytes.

use std::fmt;
use std::str::FromStr;

/// One mebibyte.
pub const MIB: u64 = 1 << 20;

const UNITS: [&str; 5] = ["B", "KiB", "MiB", "GiB", "TiB"];

/// Fraction digits past this many are worth less than a byte in the largest unit.
const FRACTION_DIGITS: usize = 18;

/// A number of bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size(pub u64);

/// Why some text is not a size.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum SizeError {
    /// A number with no unit.
    #[error("{0} has no unit, which is ambiguous; write {0}M or {0}G")]
    Ambiguous(String),
    /// Not a number followed by a unit.
    #[error("not a size; write a number and a unit, such as 512M or 1.5G")]
    Unreadable,
    /// More bytes than 64 bits can count.
    #[error("the size is too large")]
    TooLarge,
}

impl FromStr for Size {
    type Err = SizeError;

    /// Parses a size, rounding down to a whole byte.
    fn from_str(text: &str) -> Result<Self, SizeError> {
        let text = text.trim();
        let unit = text.trim_start_matches(|c: char| c.is_ascii_digit() || c == '.');
        let number = &text[..text.len() - unit.len()];
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        if whole.len() + fraction.len() == 0 || fraction.contains('.') {
            return Err(SizeError::Unreadable);
        }
        let shift = match unit.trim_start().to_ascii_lowercase().as_bytes() {
            [] => return Err(SizeError::Ambiguous(number.to_owned())),
            b"b" => 0,
            [prefix] | [prefix, b'b' | b'i'] | [prefix, b'i', b'b'] => {
                let index = b"kmgt".iter().position(|known| known == prefix);
                10 * (1 + index.ok_or(SizeError::Unreadable)?)
            }
            _ => return Err(SizeError::Unreadable),
        };
        let fraction = &fraction[..fraction.len().min(FRACTION_DIGITS)];
        let scale: u128 = fraction.bytes().map(|_| 10).product();
        format!("{whole}{fraction}")
            .parse::<u128>()
            .ok()
            .and_then(|digits| digits.checked_mul(1 << shift))
            .and_then(|scaled| u64::try_from(scaled / scale).ok())
            .map(Size)
            .ok_or(SizeError::TooLarge)
    }
}

impl serde::Serialize for Size {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_u64(self.0)
    }
}

/// A number is bytes, and a string is as on the command line.
impl<'de> serde::Deserialize<'de> for Size {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Visitor;
        impl serde::de::Visitor<'_> for Visitor {
            type Value = Size;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a whole number of bytes, or a size such as \"512M\"")
            }

            fn visit_u64<E>(self, bytes: u64) -> Result<Size, E> {
                Ok(Size(bytes))
            }

            fn visit_i64<E: serde::de::Error>(self, bytes: i64) -> Result<Size, E> {
                bytes
                    .try_into()
                    .map(Size)
                    .map_err(|_| E::custom("a size cannot be negative"))
            }

            fn visit_str<E: serde::de::Error>(self, text: &str) -> Result<Size, E> {
                text.parse().map_err(E::custom)
            }
        }
        deserializer.deserialize_any(Visitor)
    }
}

impl fmt::Display for Size {
    /// Prints the largest unit that fits, with one decimal unless the size is whole.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let index = (self.0.max(1).ilog2() as usize / 10).min(UNITS.len() - 1);
        let unit = 1u64 << (10 * index);
        let decimals = usize::from(!self.0.is_multiple_of(unit));
        let value = self.0 as f64 / unit as f64;
        f.pad(&format!("{value:.decimals$} {}", UNITS[index]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_is_binary() {
        for text in [
            "512M", "512MiB", "512Mi", "512mb", " 512 m ", ".5G", "524288K",
        ] {
            assert_eq!(text.parse(), Ok(Size(512 * MIB)), "{text}");
        }
        assert_eq!("1.5G".parse(), Ok(Size(1536 * MIB)));
        assert_eq!("1 GiB".parse(), Ok(Size(1024 * MIB)));
        assert_eq!("2T".parse(), Ok(Size(2 << 40)));
        assert_eq!("4096B".parse(), Ok(Size(4096)));
        assert_eq!("0.3K".parse(), Ok(Size(307)));
    }

    #[test]
    fn a_bare_number_is_ambiguous() {
        assert_eq!(
            "512".parse::<Size>(),
            Err(SizeError::Ambiguous("512".into()))
        );
    }

    #[test]
    fn nonsense_is_refused() {
        for text in [
            "", "G", ".G", "-1G", "1.2.3G", "1,5G", "1e3M", "1X", "1GG", "1ib", "１G",
        ] {
            assert_eq!(text.parse::<Size>(), Err(SizeError::Unreadable), "{text}");
        }
        for text in ["16777216T".to_owned(), "9".repeat(60) + "G"] {
            assert_eq!(text.parse::<Size>(), Err(SizeError::TooLarge), "{text}");
        }
    }

    #[test]
    fn printed_sizes_parse_back() {
        for (bytes, text) in [(0, "0 B"), (256 * MIB, "256 MiB"), (1536 * MIB, "1.5 GiB")] {
            assert_eq!(Size(bytes).to_string(), text);
            assert_eq!(text.parse(), Ok(Size(bytes)));
        }
    }
}
