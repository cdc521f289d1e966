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
    Survey(Question),
    Migration(Step),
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

/// What is asked or set before the first migration.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Question {
    Capabilities,
    Bandwidth,
    Machine,
    GenerationId,
    Kvm,
    Cpu,
}

/// A request about one migration.
#[derive(Debug, PartialEq)]
pub enum Step {
    /// About the one that an earlier daemon began.
    Inquire,
    Pass,
    Start,
    Query,
}

pub type Qmp = super::qmp::Qmp<Request>;
