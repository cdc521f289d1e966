//! Guesses which pages a fault announces, so that one round trip installs many.

use std::ops::Range;

use crate::units::BATCH_PAGES;

/// Runs followed at once: several vCPUs, each with a source and a destination.
const STREAMS: usize = 16;
/// Resident pages raise no fault, so a run may step over four times its last window.
const GAP: i64 = 4;
const FULL: i64 = (BATCH_PAGES as u64).cast_signed();
const MAX_STRIDE: i64 = 512;
/// First touches, and pages that were evicted together, are looked for in aligned groups this big.
const GROUP_PAGES: u32 = 16;
/// How many windows a long run is filled ahead of its faults.
const MAX_LEAD: u8 = 6;
/// A window takes at most one part in this many of the uncompressed memory.
const MEMORY_SHARE: u64 = 64;
/// A kind of guess is made freely while at least this share of it, in 256ths, is used.
const TRUSTED: u16 = 96;

/// Why a window has more than the faulting page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Guess {
    /// The fault continues a run of neighbours.
    Sequence,
    /// The fault continues a run with a constant step.
    Stride,
    /// Neighbours that were evicted with the faulting page may be needed with it. Only those count.
    Together,
}

/// What the faulting page holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holds {
    /// Nothing yet, and the block has DRAM to spare.
    NothingWithRoom,
    /// Nothing yet.
    Nothing,
    /// Data that was evicted.
    Data,
}

/// Pages to install, a batch at most. They may reach past the end of memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Window {
    /// From the lowest page to past the highest.
    pub span: Range<u32>,
    /// The distance between its pages.
    pub step: u32,
    /// The guess behind it, if it can be wrong at a cost.
    pub guess: Option<Guess>,
}

impl Window {
    /// The faulting page alone.
    pub fn single(page: u32) -> Self {
        Self {
            span: page..page + 1,
            step: 1,
            guess: None,
        }
    }

    /// Its pages, from the lowest.
    pub fn pages(&self) -> impl ExactSizeIterator<Item = u32> + use<> {
        self.span.clone().step_by(self.step as usize)
    }

    /// The part of it inside `bounds`.
    pub fn within(mut self, bounds: &Range<u32>) -> Self {
        self.span.start += bounds
            .start
            .saturating_sub(self.span.start)
            .next_multiple_of(self.step);
        self.span.end = self.span.end.min(bounds.end).max(self.span.start);
        self
    }
}

/// A run of faults: `len` pages from `first` were installed last, `stride` apart.
#[derive(Clone, Copy, Default)]
struct Stream {
    first: i64,
    stride: i64,
    len: i64,
    /// How many windows each of its faults earns ahead, and how many of those are still to come.
    lead: u8,
    owed: u8,
}

impl Stream {
    fn at(first: i64, stride: i64, len: i64) -> Self {
        Self {
            first,
            stride,
            len,
            lead: 0,
            owed: 0,
        }
    }

    /// The stride with which a fault on `page` continues this run.
    fn continued_by(&self, page: i64) -> Option<i64> {
        if self.len == 0 {
            return None;
        }
        let steps_past = |end: i64, stride: i64| {
            (page - end) % stride == 0 && (1..=GAP * self.len).contains(&((page - end) / stride))
        };
        if steps_past(self.first + (self.len - 1) * self.stride, self.stride) {
            Some(self.stride)
        } else {
            (self.stride.abs() == 1 && steps_past(self.first, -self.stride)).then_some(-self.stride)
        }
    }

    fn window(&self, guess: Option<Guess>) -> Window {
        let step = self.stride.abs();
        let last = self.first + (self.len - 1) * self.stride;
        let (low, high) = (self.first.min(last), self.first.max(last));
        let page = |page: i64| u32::try_from(page.max(0)).unwrap_or(u32::MAX);
        Window {
            span: page(low.max(low.rem_euclid(step)))..page(high + 1),
            step: page(step),
            guess,
        }
    }

    fn guess(&self) -> Guess {
        if self.stride.abs() == 1 {
            Guess::Sequence
        } else {
            Guess::Stride
        }
    }
}

/// Predicts, for one VM, which pages to install along with a faulting one.
pub struct ReadAhead {
    /// Most recently continued first.
    streams: [Stream; STREAMS],
    /// For each kind of guess, the running share that was used, in 256ths.
    accuracy: [u16; 3],
    /// The most pages in a window.
    widest: i64,
}

impl Default for ReadAhead {
    fn default() -> Self {
        // Random faults are common and look just like the start of a group, so that must be earned.
        Self {
            streams: Default::default(),
            accuracy: [256, 256, 0],
            widest: FULL,
        }
    }
}

impl ReadAhead {
    /// Keeps guesses from pushing out the working set of a block that can hold only `pages`
    /// uncompressed. Runs that are narrowed are not filled ahead either.
    pub fn fit_within(&mut self, pages: u64) {
        self.widest = (pages / MEMORY_SHARE)
            .clamp(1, BATCH_PAGES as u64)
            .cast_signed();
    }

    /// The pages to install for a fault on `page`, which is one of them.
    ///
    /// With `probing`, the caller will report on the guess, so one that is distrusted gets a chance.
    pub fn window(&mut self, page: u32, holds: Holds, probing: bool) -> Window {
        let at = i64::from(page);
        let continuation = self.continuation(at);
        // A run that goes on past its last window has used it.
        if let Some((_, stream)) =
            continuation.filter(|(index, _)| self.streams[*index].len > 1 && holds == Holds::Data)
        {
            self.report(stream.guess(), true);
        }
        let allowed = |guess: Guess| {
            probing || holds != Holds::Data || self.accuracy[guess as usize] >= TRUSTED
        };
        let (index, stream, window) = match continuation {
            Some((index, stream)) if allowed(stream.guess()) => (
                index,
                stream,
                stream.window(Some(stream.guess()).filter(|_| holds == Holds::Data)),
            ),
            _ => {
                let start = page - page % GROUP_PAGES;
                let group = Stream::at(start.into(), 1, GROUP_PAGES.into());
                match holds {
                    Holds::NothingWithRoom => (STREAMS - 1, group, group.window(None)),
                    Holds::Data if self.widest == FULL && allowed(Guess::Together) => (
                        STREAMS - 1,
                        Stream::at(at, 1, 1),
                        group.window(Some(Guess::Together)),
                    ),
                    _ => (STREAMS - 1, Stream::at(at, 1, 1), Window::single(page)),
                }
            }
        };
        self.streams[..=index].rotate_right(1);
        // Zeros are filled ahead only while they cost nobody anything.
        let owed = if holds == Holds::Nothing {
            0
        } else {
            stream.lead
        };
        self.streams[0] = Stream { owed, ..stream };
        window
    }

    /// Which run a fault continues, and that run from there on.
    fn continuation(&self, page: i64) -> Option<(usize, Stream)> {
        let known = self.streams.iter().enumerate().find_map(|(index, stream)| {
            let stride = stream.continued_by(page)?;
            let full = stream.len == FULL;
            let len = (stream.len * 4).min(self.widest);
            Some((
                index,
                Stream {
                    lead: (stream.lead + u8::from(full)).min(MAX_LEAD * u8::from(len == FULL)),
                    ..Stream::at(page, stride, len)
                },
            ))
        });
        known.or_else(|| {
            // Three lone faults at equal distances, with few others between them.
            let lone = || {
                self.streams
                    .iter()
                    .take(4)
                    .enumerate()
                    .filter(|(_, stream)| stream.len == 1)
            };
            lone().find_map(|(index, last)| {
                let stride = page - last.first;
                let steady = (2..=MAX_STRIDE).contains(&stride.abs())
                    && lone().any(|(_, before)| before.first == last.first - stride);
                steady.then(|| (index, Stream::at(page, stride, self.widest.min(4))))
            })
        })
    }

    /// The next window of a long run, to install while the guest works through the last.
    pub fn next_ahead(&mut self) -> Option<Window> {
        let stream = self.streams.iter_mut().find(|stream| stream.owed > 0)?;
        stream.owed -= 1;
        stream.first += stream.len * stream.stride;
        Some(stream.window(None))
    }

    /// Drops the windows that runs are still owed.
    pub fn stop_leading(&mut self) {
        self.streams.iter_mut().for_each(|stream| stream.owed = 0);
    }

    /// Learns whether the guest went on to touch a page that was installed on a guess.
    pub fn report(&mut self, guess: Guess, used: bool) {
        let accuracy = &mut self.accuracy[guess as usize];
        *accuracy = (*accuracy * 7 + u16::from(used) * 256) / 8;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spans<const N: usize>(ahead: &mut ReadAhead, pages: [u32; N]) -> [Range<u32>; N] {
        pages.map(|page| ahead.window(page, Holds::Data, false).span)
    }

    #[test]
    fn a_run_widens_to_a_batch_in_either_direction_and_then_leads() {
        let mut ahead = ReadAhead::default();
        assert_eq!(
            spans(&mut ahead, [100, 101, 105, 121, 185]),
            [100..101, 101..105, 105..121, 121..185, 185..249]
        );
        assert_eq!(
            [(); 2].map(|()| ahead.next_ahead().map(|window| window.span)),
            [Some(249..313), None]
        );
        assert_eq!(spans(&mut ahead, [313])[0], 313..377);
        assert_eq!(
            spans(&mut ahead, [900, 899, 895]),
            [900..901, 896..900, 880..896]
        );
    }

    #[test]
    fn a_block_with_little_uncompressed_memory_gets_narrow_windows_and_no_lead() {
        let mut ahead = ReadAhead::default();
        ahead.fit_within(512);
        assert_eq!(
            spans(&mut ahead, [100, 101, 105, 113, 121]),
            [100..101, 101..105, 105..113, 113..121, 121..129]
        );
        assert_eq!(ahead.next_ahead(), None);
    }

    #[test]
    fn a_stride_is_followed_down_to_page_zero() {
        let mut ahead = ReadAhead::default();
        spans(&mut ahead, [73, 5000, 63]);
        assert!(
            ahead
                .window(53, Holds::Data, false)
                .pages()
                .eq([23, 33, 43, 53])
        );
        let last = ahead.window(13, Holds::Data, false);
        assert!(last.pages().eq([3, 13]) && last.within(&(4..99)).pages().eq([13]));
    }

    #[test]
    fn scattered_faults_install_one_page_and_do_not_end_a_run() {
        let mut ahead = ReadAhead::default();
        assert_eq!(
            spans(&mut ahead, [10, 5000, 70, 9000, 11]),
            [10..11, 5000..5001, 70..71, 9000..9001, 11..15]
        );
    }

    #[test]
    fn first_touches_are_grouped_only_while_there_is_room() {
        assert_eq!(
            ReadAhead::default()
                .window(37, Holds::NothingWithRoom, false)
                .span,
            32..48
        );
        assert_eq!(
            ReadAhead::default().window(37, Holds::Nothing, true).span,
            37..38
        );
    }

    #[test]
    fn a_guess_is_made_while_it_hits_and_only_probed_while_it_misses() {
        let mut ahead = ReadAhead::default();
        (0..4).for_each(|_| ahead.report(Guess::Together, true));
        assert_eq!(spans(&mut ahead, [37])[0], 32..48);
        for guess in [Guess::Together, Guess::Sequence] {
            (0..8).for_each(|_| ahead.report(guess, false));
        }
        assert_eq!(spans(&mut ahead, [700, 701]), [700..701, 701..702]);
        assert_eq!(ahead.window(702, Holds::Data, true).span, 702..706);
    }
}
