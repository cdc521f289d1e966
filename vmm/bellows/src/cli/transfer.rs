//! Shows on a terminal how far the daemon has come with a transfer.

use std::io::{self, IsTerminal, Write};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use bellows_api::{Name, Transfer};

use super::client::{Client, Route};
use super::output::{bar, printable, size};

const POLL: Duration = Duration::from_millis(200);

/// Which transfers a command waits for.
#[derive(Clone, Copy)]
pub(super) enum Subject<'a> {
    Vm(&'a Name),
    /// Those of these kinds, where the daemon chooses the names.
    Kinds(&'a [&'a str]),
}

/// Makes a request, with a line on standard error meanwhile if that is a terminal.
pub(super) fn follow<T>(client: &Client, subject: Subject, request: impl FnOnce() -> T) -> T {
    let is_dumb = std::env::var_os("TERM").is_some_and(|term| term == "dumb");
    if !io::stderr().is_terminal() || is_dumb {
        return request();
    }
    let (waiting, answered) = mpsc::channel::<()>();
    thread::scope(move |scope| {
        let _until_answered = waiting;
        scope.spawn(move || {
            let mut has_drawn = false;
            while answered.recv_timeout(POLL) == Err(RecvTimeoutError::Timeout) {
                let transfers = client.get(Route::Transfers).and_then(|it| it.parse());
                if let Some(transfer) = choose(transfers.unwrap_or_default(), subject) {
                    draw(&line(&transfer));
                    has_drawn = true;
                }
            }
            if has_drawn {
                draw("");
            }
        });
        request()
    })
}

/// Of many clones, the one that is being worked on.
fn choose(transfers: Vec<Transfer>, subject: Subject) -> Option<Transfer> {
    let ours = transfers.into_iter().filter(|it| match subject {
        Subject::Vm(name) => it.vm == name.as_str(),
        Subject::Kinds(kinds) => kinds.contains(&&*it.kind),
    });
    ours.max_by_key(|it| (it.step == "launching", it.done_bytes < it.total_bytes))
}

fn line(transfer: &Transfer) -> String {
    let Transfer { vm, step, .. } = transfer;
    match (transfer.done_bytes, transfer.total_bytes) {
        (_, 0) => format!("{vm}: {step}"),
        (done, total) => {
            let bar = bar(done as f64 / total as f64);
            format!("{vm}: {step} [{bar}] {} of {}", size(done), size(total))
        }
    }
}

fn draw(line: &str) {
    // Wrapping is off meanwhile, or a narrow terminal would scroll.
    let text = format!("\r\x1b[?7l{}\x1b[K\x1b[?7h", printable(line));
    let _ = io::stderr().write_all(text.as_bytes());
}
