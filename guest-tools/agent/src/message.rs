//! The messages, as `bellows/VERSION KIND key=value...`.

/// Changes only when an old reader would misunderstand a line. New keys and kinds need no change.
pub(crate) const VERSION: &str = "bellows/1";

/// What the guest says about its memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Report {
    /// The kernel's `MemAvailable`.
    pub available_bytes: u64,
    /// The share of recent time that all tasks waited for memory, if the kernel measures it.
    pub stall_percent: Option<u8>,
}

/// What the host says about this VM.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Figures {
    /// The memory that the guest sees.
    pub memory_bytes: u64,
    /// The DRAM that was bought, or 0 if none was.
    pub dram_bytes: u64,
    /// The DRAM that the VM holds.
    pub used_bytes: u64,
    /// Uncompressed pages.
    pub resident_bytes: u64,
    /// Compressed pages, as stored.
    pub compressed_bytes: u64,
    /// Compressed pages, at their full size.
    pub compressed_original_bytes: u64,
    /// What is on the host's disk.
    pub spilled_bytes: u64,
    /// What the balloon has taken.
    pub balloon_bytes: u64,
    /// Page faults that the host has answered.
    pub faults: u64,
    /// The time that the host took to answer them.
    pub stalled_ns: u64,
}

impl Figures {
    /// Each figure with its key.
    pub fn fields(mut self) -> impl Iterator<Item = (&'static str, u64)> {
        self.fields_mut().map(|(key, at)| (key, *at)).into_iter()
    }

    pub(crate) fn fields_mut(&mut self) -> [(&'static str, &mut u64); 10] {
        [
            ("memory_bytes", &mut self.memory_bytes),
            ("dram_bytes", &mut self.dram_bytes),
            ("used_bytes", &mut self.used_bytes),
            ("resident_bytes", &mut self.resident_bytes),
            ("compressed_bytes", &mut self.compressed_bytes),
            (
                "compressed_original_bytes",
                &mut self.compressed_original_bytes,
            ),
            ("spilled_bytes", &mut self.spilled_bytes),
            ("balloon_bytes", &mut self.balloon_bytes),
            ("faults", &mut self.faults),
            ("stalled_ns", &mut self.stalled_ns),
        ]
    }
}

/// One line of the protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Message {
    /// From the guest.
    Report(Report),
    /// From the host, in answer to a report.
    Figures(Figures),
    /// From the host, with its figures: the bytes to keep free by dropping clean page cache.
    KeepFree(u64),
}

impl Message {
    pub(crate) fn body(self) -> String {
        let pair = |(key, value): (&str, u64)| format!(" {key}={value}");
        let (kind, pairs): (_, String) = match self {
            Self::Report(report) => {
                let stall = report.stall_percent.map(|n| ("stall_percent", n.into()));
                let fields = [Some(("available_bytes", report.available_bytes)), stall];
                ("report", fields.into_iter().flatten().map(pair).collect())
            }
            Self::Figures(figures) => ("figures", figures.fields().map(pair).collect()),
            Self::KeepFree(bytes) => ("keep_free", pair(("bytes", bytes))),
        };
        format!("{VERSION} {kind}{pairs}")
    }

    pub(crate) fn parse(body: &str) -> Option<Self> {
        let (kind, value) = words_of(body)?;
        let number = |key| value(key).map(str::parse::<u64>).transpose();
        match kind {
            "report" => Some(Self::Report(Report {
                available_bytes: number("available_bytes").ok()??,
                stall_percent: number("stall_percent").ok()?.map(|n| n.min(100) as u8),
            })),
            "figures" => {
                let mut figures = Figures::default();
                for (key, field) in figures.fields_mut() {
                    *field = number(key).ok()?.unwrap_or(0);
                }
                Some(Self::Figures(figures))
            }
            "keep_free" => Some(Self::KeepFree(number("bytes").ok()??)),
            _ => None,
        }
    }
}

/// The kind of a body of this version, and a way to find the value of a key.
pub(crate) fn words_of<'a>(body: &'a str) -> Option<(&'a str, impl Fn(&str) -> Option<&'a str>)> {
    let mut words = body.split(' ');
    words.next().filter(|&version| version == VERSION)?;
    let kind = words.next()?;
    let value =
        move |key: &str| (words.clone()).find_map(|word| word.strip_prefix(key)?.strip_prefix('='));
    Some((kind, value))
}
