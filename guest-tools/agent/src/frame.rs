//! Framing: `$BODY*CHECKSUM` and a line end.

use crate::{Identity, Message, Receipt};

/// The most bytes between the `$` and the line end.
const MAX_LINE: usize = 1024;

/// 32-bit FNV-1a. Without it, a line that lost a digit would still parse.
fn checksum(body: &str) -> String {
    let step = |hash: u32, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193);
    format!("{:08x}", body.bytes().fold(0x811c_9dc5, step))
}

fn seal(body: &str) -> String {
    format!("${body}*{}\n", checksum(body))
}

fn unseal(line: &[u8]) -> Option<&str> {
    let (body, sum) = str::from_utf8(line).ok()?.rsplit_once('*')?;
    (sum == checksum(body)).then_some(body)
}

impl Message {
    /// The whole line, with its end.
    pub fn encode(self) -> String {
        seal(&self.body())
    }
}

impl Identity {
    /// The whole line, with its end.
    pub fn encode(&self) -> String {
        seal(&self.body())
    }
}

impl Receipt {
    /// The whole line, with its end.
    pub fn encode(self) -> String {
        seal(&self.body())
    }
}

/// Any line of the protocol. [`Message`] is `Copy`, and so cannot hold them all.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Line {
    /// From either end, about memory.
    Message(Message),
    /// From the host.
    Identity(Identity),
    /// From the guest, in answer to an identity.
    Receipt(Receipt),
}

impl Line {
    fn parse(body: &str) -> Option<Self> {
        (Message::parse(body).map(Self::Message))
            .or_else(|| Identity::parse(body).map(Self::Identity))
            .or_else(|| Receipt::parse(body).map(Self::Receipt))
    }
}

/// Finds messages in a stream of any bytes, in bounded memory.
#[derive(Debug, Default)]
pub struct Decoder {
    line: Vec<u8>,
    in_line: bool,
}

impl Decoder {
    /// Takes the next byte, and returns the message that it completes.
    pub fn push(&mut self, byte: u8) -> Option<Message> {
        match self.push_any(byte)? {
            Line::Message(message) => Some(message),
            _ => None,
        }
    }

    /// Like [`Self::push`], for lines of every kind.
    pub fn push_any(&mut self, byte: u8) -> Option<Line> {
        match byte {
            b'$' => {
                self.line.clear();
                self.in_line = true;
            }
            b'\r' | b'\n' if self.in_line => {
                self.in_line = false;
                return unseal(&self.line).and_then(Line::parse);
            }
            _ if self.in_line && self.line.len() < MAX_LINE => self.line.push(byte),
            _ => self.in_line = false,
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::option;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::{Figures, Report};

    fn decode(bytes: &[u8]) -> Vec<Message> {
        let mut decoder = Decoder::default();
        let push = |&byte| {
            assert!(decoder.line.len() <= MAX_LINE);
            decoder.push(byte)
        };
        bytes.iter().filter_map(push).collect()
    }

    fn message() -> impl Strategy<Value = Message> {
        let report = (any::<u64>(), option::of(0..=100u8)).prop_map(|(bytes, stall)| Report {
            available_bytes: bytes,
            stall_percent: stall,
        });
        let figures = any::<[u64; 10]>().prop_map(|values| {
            let mut figures = Figures::default();
            for ((_, field), value) in figures.fields_mut().into_iter().zip(values) {
                *field = value;
            }
            figures
        });
        prop_oneof![
            report.prop_map(Message::Report),
            figures.prop_map(Message::Figures)
        ]
    }

    fn garbage() -> impl Strategy<Value = Vec<u8>> {
        let torn = (message(), any::<prop::sample::Index>()).prop_map(|(message, at)| {
            let mut line = message.encode().into_bytes();
            line.remove(at.index(line.len()));
            line
        });
        let endless = (0..3 * MAX_LINE).prop_map(|len| [vec![b'$'], vec![b'9'; len]].concat());
        prop_oneof![vec(any::<u8>(), 0..2000), torn, endless]
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn exactly_the_intact_messages_come_out(parts in vec((garbage(), message()), 1..8)) {
            let (mut stream, mut sent) = (Vec::new(), Vec::new());
            for (garbage, message) in parts {
                stream.extend(garbage);
                stream.extend(message.encode().bytes());
                sent.push(message);
            }
            prop_assert_eq!(decode(&stream), sent);
        }
    }

    #[test]
    fn unknown_keys_are_skipped_and_percentages_clamped() {
        let line = seal("bellows/1 report colour=red available_bytes=7 new stall_percent=900");
        let report = Report {
            available_bytes: 7,
            stall_percent: Some(100),
        };
        let line = line.replace('\n', "\r\n");
        assert_eq!(decode(line.as_bytes()), [Message::Report(report)]);
    }

    #[test]
    fn other_versions_kinds_and_bad_numbers_are_dropped() {
        for body in [
            "",
            "bellows/2 report available_bytes=1",
            "bellows/1 gossip available_bytes=1",
            "bellows/1 report stall_percent=1",
            "bellows/1 report available_bytes=-1",
            "bellows/1 report available_bytes=18446744073709551616",
            "bellows/1 figures used_bytes=many",
            &format!("bellows/1 report available_bytes=1{}", " ".repeat(MAX_LINE)),
        ] {
            assert_eq!(decode(seal(body).as_bytes()), [], "{body}");
        }
    }

    fn decode_any(text: &str) -> Vec<Line> {
        let mut decoder = Decoder::default();
        text.bytes().filter_map(|it| decoder.push_any(it)).collect()
    }

    #[test]
    fn the_largest_identity_follows_any_torn_line_and_is_no_message() {
        let (name, macs) = ("n".repeat(64), [([0xa1; 6], [0x0f; 6]); 25]);
        let identity = Identity::new(u64::MAX, &name, &macs[1..], [0xc3; 32]).unwrap();
        let receipt = Receipt {
            id: 1,
            name_errno: 2,
            mac_errno: 3,
            entropy_errno: 4,
        };
        let lines = identity.encode() + &receipt.encode();
        assert_eq!(decode(lines.as_bytes()), []);
        let expected = [Line::Identity(identity.clone()), Line::Receipt(receipt)];
        for cut in 0..identity.encode().len() {
            assert_eq!(decode_any(&[&lines[..cut], &lines].concat()), expected);
        }
        assert!(Identity::new(0, &name, &macs, [0; 32]).is_err());
        for name in ["a b", "a$", &(name + "n")] {
            assert!(Identity::new(0, name, &[], [0; 32]).is_err(), "{name}");
        }
    }

    #[test]
    fn an_identity_with_a_bad_part_is_dropped_whole() {
        let (macs, entropy) = ("020000000001:020000000002", "ab".repeat(32));
        let good = format!("bellows/1 identity id=1 name=a macs={macs} entropy={entropy} new=1");
        assert_eq!(decode_any(&seal(&good)).len(), 1);
        for (part, bad) in [
            ("id=1", "id=x"),
            ("name=a", "name=a/b"),
            ("01:", "0:"),
            ("01:", "01"),
            ("01:", "+1:"),
            ("entropy=ab", "entropy="),
            ("entropy=ab", "entropy=é"),
        ] {
            assert_eq!(decode_any(&seal(&good.replace(part, bad))), [], "{bad}");
        }
    }

    #[test]
    fn the_manual_shows_a_valid_line() {
        assert_eq!(decode(include_bytes!("../../../docs/agent.md")).len(), 1);
    }
}
