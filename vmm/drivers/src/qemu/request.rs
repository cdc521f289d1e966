//! What the monitor asks of QEMU.

/// At most one of each is in flight.
#[derive(Debug, PartialEq)]
pub enum Request {
    Handshake,
    Rejoin,
    RunState,
    QueryRunState,
    QueryBaseMemory,
    QueryMemoryDevices(After),
    ListDevices(&'static str),
    ListNetworks,
    Unplug(String),
    StartStatistics,
    SetBalloon,
    QueryBalloon,
    QueryStatistics,
    Quit,
}

/// The request that a look at the memory devices follows. QEMU answers in order.
#[derive(Debug, PartialEq)]
pub enum After {
    QueryBaseMemory,
    QueryBalloon,
    SetBalloon,
}

pub type Qmp = super::qmp::Qmp<Request>;
