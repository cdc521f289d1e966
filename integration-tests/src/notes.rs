//! A test's figures, kept until it ends so that two tests' lines do not mix.

use std::cell::RefCell;

thread_local! {
    static NOTES: RefCell<String> = const { RefCell::new(String::new()) };
}

/// Adds a line, given as to `format!`, to the output of the test that runs on this thread.
#[macro_export]
macro_rules! note {
    ($($argument:tt)*) => { $crate::add_note(&format!($($argument)*)) };
}

#[doc(hidden)]
pub fn add_note(line: &str) {
    if crate::lab::swap_device().is_some() {
        // The lab runs one test, and may crash before it ends.
        println!("    {line}");
    } else {
        NOTES.with_borrow_mut(|notes| *notes += &format!("    {line}\n"));
    }
}

/// Removes and returns this thread's notes.
pub fn take_notes() -> String {
    NOTES.take()
}
