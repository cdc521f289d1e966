//! When a copy of a running guest's memory has caught up with it, and when the guest must wait for that.

/// A guest is paused for this many pages at most.
const FINAL_PAGES: u32 = 1024;
/// Pages that devices hold can keep a copy from ever getting that far.
const LAST_PASS: u32 = 32;

/// Which of the pages that are still owed a pass takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pass {
    /// Those that are not in RAM, and so are the least likely to change.
    Away,
    /// All but the hot ones.
    Cool,
    /// All.
    All,
}

/// Counts the passes of one copy. A page that changes after it was copied is owed again.
#[derive(Default)]
pub struct Convergence {
    passes: u32,
    /// Pages that this pass has dealt with, and how many were owed when it began.
    tried: u32,
    owed_before: u32,
}

impl Convergence {
    /// The pass that is under way.
    pub fn pass(&self) -> Pass {
        match self.passes {
            0 => Pass::Away,
            1 => Pass::Cool,
            _ => Pass::All,
        }
    }

    /// Counts pages that were copied, or that a device held.
    pub fn note_tried(&mut self, pages: u32) {
        self.tried = self.tried.saturating_add(pages);
    }

    /// Begins the next pass. Says whether the guest should now be paused for the pages that are `owed`.
    pub fn end_pass(&mut self, owed: u32) -> bool {
        (self.passes, self.tried, self.owed_before) = (self.passes.saturating_add(1), 0, owed);
        self.pass() == Pass::All && owed <= FINAL_PAGES || self.passes > LAST_PASS
    }

    /// Whether another pass is worth making while the guest is being paused.
    pub fn is_behind(owed: u32) -> bool {
        owed > FINAL_PAGES / 2
    }

    /// Whether the guest has to wait before it changes another page. It may change one for every two
    /// that are copied, so each pass leaves at most half of what it found.
    pub fn holds_guest(&self, owed: u32) -> bool {
        let changed = owed
            .saturating_add(self.tried)
            .saturating_sub(self.owed_before);
        self.pass() == Pass::All && Self::is_behind(owed) && changed > self.tried / 2
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guest_that_changes_all_it_can_is_caught_up_with_and_keeps_running() {
        let (mut copy, mut owed, mut changed) = (Convergence::default(), 1 << 20, 0);
        let mut passes = 0;
        while !copy.end_pass(owed) {
            passes += 1;
            let in_this_pass = owed;
            for _ in 0..in_this_pass {
                owed -= 1;
                copy.note_tried(1);
                if !copy.holds_guest(owed) {
                    (owed, changed) = (owed + 1, changed + 1);
                }
            }
        }
        assert!(owed <= FINAL_PAGES && passes <= 13, "{owed} after {passes}");
        assert!(changed > 1 << 20);
    }
}
