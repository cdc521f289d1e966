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
    QueryDeflateOnOom,
    LocateTarget,
    ReadTarget { before_set: bool },
    SetBalloon,
    QueryBalloon,
    QueryStatistics,
    PowerButton,
    Quit,
}

impl Request {
    pub fn is_about_target(&self) -> bool {
        matches!(
            self,
            Self::LocateTarget | Self::ReadTarget { .. } | Self::SetBalloon
        )
    }
}

/// The request that a look at the memory devices follows. QEMU answers in order.
#[derive(Debug, PartialEq)]
pub enum After {
    QueryBaseMemory,
    QueryBalloon,
    SetBalloon,
}

pub type Qmp = super::qmp::Qmp<Request>;
