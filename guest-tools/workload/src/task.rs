//! What a step does to the pages that are held, divided among threads.

use crate::{Corruption, Data, Length, Span, Step, Walk, to_usize};

/// One thread's share of a step.
pub struct Task<'a>(Work<'a>);

enum Work<'a> {
    Fill(Span<'a>),
    Verify(Span<'a>),
    Rewrite(Span<'a>, Data),
    Walk(Walk<'a>, Length),
}

impl<'a> Task<'a> {
    /// Divides the step at position `index` among `threads`. For a fill, `held` already ends with
    /// the new pages. Steps other than `fill`, `verify`, `rewrite` and `run` have no tasks.
    pub fn divide(
        step: Step<'_>,
        index: usize,
        mut held: Span<'a>,
        threads: usize,
    ) -> impl Iterator<Item = Self> {
        let seed = held.seed() ^ (index as u64) << 48;
        let front = held.take_front(match step {
            Step::Fill(pages, _) => held.pages() - pages,
            Step::Run(pattern, _) => pattern.hot_pages,
            _ => 0,
        });
        let shares = front.shares(threads).zip(held.shares(threads));
        shares.zip(0..).filter_map(move |((hot, rest), thread)| {
            Some(Self(match step {
                Step::Fill(..) => Work::Fill(rest),
                Step::Verify => Work::Verify(rest),
                Step::Rewrite(data) => Work::Rewrite(rest, data),
                Step::Run(pattern, length) => {
                    Work::Walk(Walk::new(pattern, seed ^ thread << 32, hot, rest), length)
                }
                _ => return None,
            }))
        })
    }

    /// How long the task goes on.
    pub fn length(&self) -> Length {
        match self.0 {
            Work::Walk(_, length) => length,
            _ => Length::Passes(1),
        }
    }

    /// How many visits make one pass.
    pub fn visits_per_pass(&self) -> u64 {
        match &self.0 {
            Work::Fill(span) | Work::Verify(span) | Work::Rewrite(span, _) => span.pages() as u64,
            Work::Walk(walk, _) => walk.accesses_per_pass(),
        }
    }

    /// Handles one page. `count` is the number of visits before this one.
    #[inline]
    pub fn visit(&mut self, count: u64) -> Result<(), Corruption> {
        match &mut self.0 {
            Work::Fill(span) => {
                span.fill(to_usize(count));
                Ok(())
            }
            Work::Verify(span) => span.check(to_usize(count)),
            Work::Rewrite(span, data) => span.rewrite(to_usize(count), Some(*data)),
            Work::Walk(walk, _) => walk.access(),
        }
    }
}
