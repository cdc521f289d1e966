//! The order in which pages are visited.

use crate::rng::Rng;
use crate::{Corruption, Span, to_usize};

/// Edges of each vertex of the graph.
const EDGES: usize = 512;

worded_enum! {
    /// Which page comes next.
    Access {
        /// Every page in order.
        Sequential = "sequential",
        /// Any page with equal chance.
        Uniform = "uniform",
        /// Mostly a hot set, sometimes any other page.
        Skewed = "skewed",
        /// A hot set that is only read, while a scan streams past it.
        Scan = "scan",
        /// A random walk on a scale-free graph whose vertices are the pages.
        Graph = "graph",
    }
}

worded_enum! {
    /// How much of a page an access that does not write checks.
    Read {
        /// Every byte.
        Page = "page",
        /// One word, so that nearly all the cost is that of reaching the page. Each read waits for the
        /// last, as in following pointers.
        Word = "word",
    }
}

/// An access pattern and its parameters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pattern {
    /// Which page comes next.
    pub access: Access,
    /// The size of the hot set; 0 for patterns without one.
    pub hot_pages: usize,
    /// One access in this many goes outside the hot set.
    pub outside: usize,
    /// The share of accesses that also write.
    pub write_percent: usize,
    /// How much of a page is checked.
    pub read: Read,
    /// Whether each access is timed.
    pub timed: bool,
}

/// One thread's endless walk over its share of the pages.
pub struct Walk<'a> {
    pattern: Pattern,
    hot: Span<'a>,
    rest: Span<'a>,
    rng: Rng,
    hot_cursor: usize,
    rest_cursor: usize,
    since_outside: usize,
    /// Always zero. It makes each read of a word wait for the last.
    lag: usize,
}

impl<'a> Walk<'a> {
    /// Starts a walk over a share of the hot set and a share of the rest. Either may be empty.
    pub fn new(pattern: Pattern, seed: u64, hot: Span<'a>, rest: Span<'a>) -> Self {
        let rng = Rng::keyed(&[seed]);
        Self {
            pattern,
            hot,
            rest,
            rng,
            hot_cursor: 0,
            rest_cursor: 0,
            since_outside: 0,
            lag: 0,
        }
    }

    /// How many accesses make one pass.
    pub fn accesses_per_pass(&self) -> u64 {
        let (hot, rest) = (self.hot.pages() as u64, self.rest.pages() as u64);
        if self.pattern.access == Access::Scan && hot > 0 && rest > 0 {
            rest.saturating_mul(self.pattern.outside as u64)
        } else {
            hot + rest
        }
    }

    /// Checks the next page, and perhaps rewrites it.
    ///
    /// # Panics
    /// If the walk has no pages at all.
    pub fn access(&mut self) -> Result<(), Corruption> {
        let in_hot_set = self.next_is_hot();
        let (span, cursor) = if in_hot_set {
            (&mut self.hot, &mut self.hot_cursor)
        } else {
            (&mut self.rest, &mut self.rest_cursor)
        };
        let index = match self.pattern.access {
            Access::Uniform | Access::Skewed => self.rng.below(span.pages()),
            Access::Sequential | Access::Scan => advance(cursor, span.pages()),
            Access::Graph => {
                *cursor = neighbour(*cursor, self.rng.below(EDGES), span.pages());
                *cursor
            }
        };
        let read_only = in_hot_set && self.pattern.access == Access::Scan;
        if !read_only && self.rng.below(100) < self.pattern.write_percent {
            span.rewrite(index, None)
        } else if self.pattern.read == Read::Word {
            span.check_word(index + self.lag)?;
            self.lag = span.zero_after(index + self.lag);
            Ok(())
        } else {
            span.check(index)
        }
    }

    fn next_is_hot(&mut self) -> bool {
        match (self.hot.pages(), self.rest.pages()) {
            (0, _) => false,
            (_, 0) => true,
            _ => advance(&mut self.since_outside, self.pattern.outside) != 0,
        }
    }
}

/// Where an edge of a vertex leads. The share of edges that end beyond vertex `v` is about
/// `2 / sqrt(v)`, so the low numbers are the hubs.
fn neighbour(vertex: usize, edge: usize, vertices: usize) -> usize {
    let draw = Rng::keyed(&[vertex as u64, edge as u64]).next() >> 33;
    to_usize(u64::MAX / (draw + 1).pow(2) - 3) % vertices
}

/// Returns the cursor's position and moves it on, wrapping at `end`.
fn advance(cursor: &mut usize, end: usize) -> usize {
    let position = *cursor;
    *cursor = if position + 1 < end { position + 1 } else { 0 };
    position
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_graph_has_hubs_and_a_long_tail() {
        let ends = || (0..100).flat_map(|v| (0..EDGES).map(move |e| neighbour(v, e, usize::MAX)));
        let per_mille = |from| ends().filter(|&end| end >= from).count() * 1000 / (100 * EDGES);
        assert!((180..220).contains(&per_mille(100)));
        assert!((16..24).contains(&per_mille(10_000)));
    }
}
