//! The compressed store that holds a guest's cold pages.
