//! What the steps of a pass report.

/// What came of a piece of work, most urgent last.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Progress {
    /// Nothing can be done until an event comes.
    Idle,
    /// The kernel said to try again, and no event will say when.
    Busy,
    /// Something changed, so there may be more to do.
    Made,
}

/// The error says what the pager should make of a fault or a window that was not served.
pub(super) type Served<T = ()> = Result<T, Progress>;
