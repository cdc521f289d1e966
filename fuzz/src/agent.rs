//! The agent's port: any stream, then the same bytes as a line whose checksum is right.

use bellows_guest::{Decoder, Message, Report};

fn decode(decoder: &mut Decoder, bytes: &[u8]) -> Vec<Message> {
    let push = |&byte| decoder.push(byte);
    bytes.iter().filter_map(push).collect()
}

/// The framing that `docs/agent.md` gives.
fn seal(body: &[u8]) -> Vec<u8> {
    let step = |hash: u32, &byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193);
    let end = format!("*{:08x}\n", body.iter().fold(0x811c_9dc5, step));
    [b"$", body, end.as_bytes()].concat()
}

pub fn run(input: &[u8]) {
    let mut decoder = Decoder::default();
    let mut messages = decode(&mut decoder, input);
    for start in [
        "",
        "bellows/1 report available_bytes=",
        "bellows/1 figures ",
    ] {
        let line = seal(&[start.as_bytes(), input].concat());
        messages.extend(decode(&mut decoder, &line));
    }
    // Whatever came before, the next whole message gets through.
    messages.push(Message::Report(Report::default()));
    for message in messages {
        if let Message::Report(report) = message {
            assert!(report.stall_percent <= Some(100));
        }
        assert_eq!(decode(&mut decoder, message.encode().as_bytes()), [message]);
    }
}
